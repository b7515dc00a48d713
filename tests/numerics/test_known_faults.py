"""Inputs that have broken other implementations of this operator."""

import pytest
import torch
import torch.nn.functional as F

from support import oracle
from support.cases import Conv, Update
from support.memory import Strides
from support.oracle import assert_close, assert_same, exact
from support.table import TILES

PITCH_514 = Strides(64 * 514, 1, 514, 128)
CASES = [
    Conv((2, 64, 1025), "cf"),
    *(Conv((1, 128, length), ids="packed") for length in (63, 65, 129, 4099)),
    Conv((2, 12, 16)),
    Conv((2, 16, 40), "cl", dout_layout="cf"),
    Conv((1, 8, 0), initial=True, final="new"),
    Conv((0, 8, 4), "cf"),
    Conv((1, 8, 8), lengths=(4, 0, 4), initial=True, final="new"),
    Update((2, 8), "cf", spare_columns=5),
    Update((2, 8), "cf", spare_columns=5, ring=(1, 7)),
    Update((2, 8, 11), "cf", spare_columns=5),
    Update((2, 8, 11), "cf", spare_columns=5, ring=(1, 7)),
    Update((2, 8), "cf", state_dtype=torch.float32),
    Conv((2, 8, 16), ids="packed", index_dtype=torch.int64),
    # Misaligned slices, with the `dout` that autograd makes for a sum, a product and a `cat`.
    *(
        Conv(shape, strides, dout_layout=layout)
        for shape, strides in (((2, 384, 64), PITCH_514), ((2, 8, 16), Strides(192, 24, 1, 1)))
        for layout in ("constant", "cf", "cl_odd")
    ),
]


@pytest.mark.kernels_ci
@pytest.mark.parametrize("case", CASES, ids=str)
def test_case(kernel, target, case):
    case.check(kernel, target.device)


@pytest.mark.parametrize(
    ("ids", "state"),
    [
        ((0, 0, 0, -1, -1), [2, 3]),
        ((0, -1, 0, -1, -1), [0, 3]),
        ((0, 0, 1, -1, -2), [0, 3]),
        ((0, -1, -1, -1, -1), [7, 1]),
        ((-1, 0, -1, -1, -1), [0, 2]),
        ((-1, -2, -1, -1, -1), [6, 7]),
    ],
    ids=str,
)
def test_the_final_state_follows_the_last_real_token(kernel, target, ids, state):
    """Each value is there once, so the state also says which inputs get its gradient."""
    inputs = torch.tensor([[[6.0, 7, 1, 2, 3, 4, 5]]], device=target.device, requires_grad=True)
    initial, x = inputs.split([2, 5], 2)
    arguments = {"seq_idx": torch.tensor([ids], device=target.device), "initial_states": initial}
    for function in (kernel.causal_conv1d_fn, kernel.causal_conv1d_interface.causal_conv1d_ref):
        _, final = function(x, x.new_ones(1, 3), **arguments, return_final_states=True)
        assert final.tolist() == [[state]]
        (gradient,) = torch.autograd.grad(final.sum(), inputs, retain_graph=True)
        assert gradient.tolist() == [[[value in state for value in inputs.flatten().tolist()]]]


@pytest.mark.parametrize("tile", TILES)
def test_every_length_near_a_tile_edge(kernel, native, tile, layout):
    for length in range(max(tile - 8, 1), tile + 9):
        Conv((1, 4, length), f"{layout}_slice").check(kernel, native.device)


def test_products_are_not_rounded_early(kernel, memory, layout):
    x = memory.place([[[1 + 2**-7, 1 + 2**-6]] * 8], torch.bfloat16, layout)
    weight = memory.place([[1 + 2**-7, -1]] * 8, torch.bfloat16)
    assert (kernel.causal_conv1d_fn(x, weight)[..., 1] == 2**-14).all()
    assert (kernel.causal_conv1d_update(x[..., 1], x[..., :1].clone(), weight) == 2**-14).all()


def test_silu_is_accurate_and_finite_over_its_range(kernel, memory, layout):
    for limit in (0.01, 1, 20, 200, 1e30):
        values = torch.linspace(-limit, limit, 512).view(1, 8, 64)
        x = memory.place(values, torch.float32, layout).requires_grad_()
        wanted = exact(x).requires_grad_()
        weight = memory.place([[0, 1]] * 8, torch.float32)
        out, want = kernel.causal_conv1d_fn(x, weight, activation="silu"), F.silu(wanted)
        assert_close(out, want)
        (out.sum() + want.sum().to(out.device)).backward()
        assert_close(x.grad, wanted.grad, "dx")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_results_round_to_the_nearest_even(kernel, memory, dtype):
    x = memory.place(torch.arange(-256, 256).view(1, 8, 64) / 4, dtype, "cl")
    weight = memory.place([[1, 1 + 2**-7]] * 8, dtype)
    want, _ = oracle.conv(exact(x), exact(weight))  # exact in float32 too
    assert_same(kernel.causal_conv1d_fn(x, weight), want)
