"""The values of `fuse`. Elsewhere it is a parameter of the tests of each subject."""

import dataclasses
import pickle

import pytest
import torch


def test_they_are_frozen_and_hashable(kernel):
    split = kernel.Split([4, torch.tensor(2)], l2norm=[2, None], eps=1)
    assert (split.sizes, split.l2norm, split.eps) == ((4, 2), (2, None), 1.0)
    values = [kernel.Gated(), kernel.Residual(), kernel.Split((4, 2)), split]
    assert len({*values, *pickle.loads(pickle.dumps(values))}) == len(values)
    for value in values:
        with pytest.raises(dataclasses.FrozenInstanceError):
            value.eps = 2.0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ([8], TypeError, "sizes must be a tuple or a list, got int"),
        ([(4, 2.0)], TypeError, "sizes must be an integer, got float"),
        ([()], ValueError, r"sizes must be .* got \(\)"),
        ([(8, 0)], ValueError, r"sizes must be .*positive.* got \(8, 0\)"),
        ([(4, 4), 2], TypeError, "l2norm must be a tuple or a list, got int"),
        ([(4, 4), (2, "2")], TypeError, "l2norm must be an integer, got str"),
        ([(4, 4), (True, False)], TypeError, "l2norm .* head size.* got bool"),
        ([(4, 4), (2,)], ValueError, r"l2norm .*\(4, 4\), got \(2,\)"),
        ([(4, 4), (3, None)], ValueError, r"l2norm .*divides.* got \(3, None\)"),
        ([(4, 4), (0, None)], ValueError, r"l2norm .* got \(0, None\)"),
        ([(4,), (2,), "1e-6"], TypeError, "eps must be a number, got str"),
        ([(4,), (2,), -1.0], ValueError, "eps .* got -1"),
        ([(4,), (2,), float("nan")], ValueError, "eps .* got nan"),
    ],
)
def test_a_wrong_split(kernel, arguments, error, message):
    with pytest.raises(error, match=message):
        kernel.Split(*arguments)
