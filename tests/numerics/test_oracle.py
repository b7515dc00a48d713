"""The oracle against values worked out on paper, beyond those of the manual's examples."""

import pytest
import torch

from support import oracle
from support.memory import Memory, poisoned_allocations

DIGITS = torch.tensor([[100.0, 10.0, 1.0]])  # so that an output spells its window
FOUR_DIGITS = torch.tensor([[1000.0, 100.0, 10.0, 1.0]])


def row(*values):
    return torch.tensor([[values]], dtype=torch.float32)


def test_sequence_ids():
    seq_idx = torch.tensor([[7, 7, 0, 7, -1, 7]])
    out, final = oracle.conv(row(3, 4, 5, 6, 7, 8), DIGITS, None, seq_idx, row(1, 2))
    assert torch.equal(out, row(123, 234, 5, 406, 0, 608))
    assert torch.equal(final, row(0, 8))


@pytest.mark.parametrize(
    ("counts", "before", "tokens", "want_out", "after"),
    [
        ({"cache_seqlens": None}, (1, 2, 3, 4), (5, 6), (345, 456), (3, 4, 5, 6)),
        ({"cache_seqlens": [7]}, (1, 2, 3, 4), (5, 6), (235, 356), (6, 2, 3, 5)),
        ({"cache_seqlens": [-3]}, (1, 2, 3, 4), (5, 6), (415, 156), (1, 5, 6, 4)),
        ({"num_rejected": 0}, (9, 9, 1, 2, 3), (4, 5, 6), (1234, 2345, 3456), (2, 3, 4, 5, 6)),
        ({"num_rejected": 1}, (2, 3, 4, 5, 6), (7, 8), (3457, 4578), (3, 4, 5, 7, 8)),
        ({"num_rejected": 2}, (3, 4, 5, 7, 8), (9,), (3459,), (3, 3, 4, 5, 9)),
        ({"num_accepted": [1]}, (1, 2, 3, 0, 0), (4, 5, 6), (1234, 2345, 3456), (2, 3, 4, 5, 6)),
        ({"num_accepted": [2]}, (2, 3, 4, 5, 6), (7, 8), (3457, 4578), (4, 5, 7, 8, 6)),
        ({"num_accepted": [1]}, (4, 5, 7, 8, 6), (9,), (4579,), (5, 7, 9, 8, 6)),
    ],
)
def test_updates_and_drafts(counts, before, tokens, want_out, after):
    is_update = "cache_seqlens" in counts
    function, weight = (oracle.update, DIGITS) if is_update else (oracle.draft, FOUR_DIGITS)
    out, pool = function(row(*tokens), row(*before), weight, **counts)
    assert torch.equal(out, row(*want_out))
    assert torch.equal(pool, row(*after))


def test_a_tree_of_drafts():
    parents = oracle.linked_parents([1, 3, -1, -1], [-1, 2, -1, -1])
    assert parents == [0, 0, 0, 1]
    tree = {"parents": torch.tensor([parents]), "windows": torch.zeros(1, 5, 1, 3)}
    out, pool = oracle.draft(row(4, 5, 6, 7), row(1, 2, 3, 9), FOUR_DIGITS, **tree)
    assert torch.equal(out, row(1234, 2345, 2346, 3457))
    assert torch.equal(pool, row(5, 6, 7, 9))
    windows = tree["windows"][0, :, 0].tolist()
    assert windows == [[2, 3, 4], [3, 4, 5], [3, 4, 6], [4, 5, 7], [0, 0, 0]]


@pytest.mark.parametrize("got", [1.0001, torch.nan, torch.inf])
def test_the_tolerance_refuses(got):
    with pytest.raises(AssertionError, match="1 of 2 elements"):
        oracle.assert_close(row(1, got), row(1, 1))


def test_new_memory_is_poisoned(device):
    with poisoned_allocations(device):
        assert torch.empty_strided((64,), (1,), device=device).isnan().all()


def test_a_stray_write_is_seen(device):
    memory = Memory(device)
    tensor = memory.randn((2, 3, 4), layout="cl_slice")
    tensor.zero_()
    memory.assert_unchanged(but=tensor)
    tensor.as_strided((4,), (1,)).zero_()
    with pytest.raises(AssertionError, match="stray write"):
        memory.assert_unchanged(but=tensor)
