"""A written tensor may interleave with the other arguments, but shares no element with any."""

import random
from itertools import permutations, product

import pytest
import torch

from support.calls import POOL_NAMES
from support.fusions import UNFUSED, Gated, Residual
from support.oracle import assert_same

WRITTEN = ("final_states_out", "dx", "conv_state", "windows", "out")
CALLS = [("backward", UNFUSED), *product(("fn", *POOL_NAMES), (UNFUSED, Gated(), Residual()))]


@pytest.mark.parametrize(("name", "fusion"), CALLS, ids=str)
def test_each_written_tensor_against_each_other_argument(kernel, target, valid, name, fusion):
    call = valid(name, fusion)
    if name in POOL_NAMES:
        call["out"] = torch.zeros_like(call["x"][:, :8])
    for written, other in (pair for pair in permutations(call.tensors, 2) if pair[0] in WRITTEN):
        # They share only the last bytes of the first.
        first, second = call[written], call[other]
        memory = torch.zeros(2**14, dtype=torch.uint8, device=target.device)
        shared = {
            written: memory[2**13 - first.nbytes : 2**13].view(first.dtype).view(first.shape),
            other: memory[2**13 - 8 :][: second.nbytes].view(second.dtype).view(second.shape),
        }
        shared[other].copy_(second)
        if second.nbytes < 8:
            shared[other] = memory[2**13 - 2 :][: second.nbytes].view(second.dtype).copy_(second)
        before = memory.clone()
        assert written in call.refuses("must not overlap", kernel.ArgumentError, **shared)
        assert torch.equal(memory, before)


def test_a_dx_may_interleave_with_an_input(valid):
    call = valid("backward")
    dout, dx = torch.cat((call["dout"], call["dx"]), 1).chunk(2, 1)
    call(dout=dout, dx=dx)
    assert torch.equal(dx, call()[0])


def test_any_strides_are_judged_exactly(kernel, target):
    draw, verdicts = random.Random(0), set()
    for _ in range(300):
        shape = [draw.randint(1, 3) for _ in range(3)]
        x_layout, out_layout = (
            ([draw.choice([0, 1, 2, 3, 4, 6, 9, 18]) for _ in shape], draw.randint(0, 6))
            for _ in range(2)
        )
        if draw.random() < 0.3:
            out_layout = x_layout[0], out_layout[1]
        read, written = (
            torch.arange(128).as_strided(shape, *layout).flatten().tolist()
            for layout in (x_layout, out_layout)
        )
        is_legal = len(set(written)) == len(written) and (
            read == written or not set(read) & set(written)
        )
        verdicts.add(is_legal)

        memory = torch.arange(128.0, device=target.device)
        x, out = (memory.as_strided(shape, *layout) for layout in (x_layout, out_layout))
        weight, pool = memory.new_ones(shape[1], 2), memory.new_zeros(*shape[:2], 1)
        want = kernel.causal_conv1d_update(x, pool.clone(), weight)
        if is_legal:
            assert_same(kernel.causal_conv1d_update(x, pool, weight, out=out), want)
        else:
            with pytest.raises(kernel.ArgumentError, match=r"^out .*overlap"):
                kernel.causal_conv1d_update(x, pool, weight, out=out)
    assert verdicts == {False, True}
