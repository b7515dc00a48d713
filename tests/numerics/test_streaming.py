"""However a sequence is cut, its results are the same: bit for bit on a native backend."""

from functools import partial
from itertools import pairwise

import pytest
import torch

from support import oracle
from support.memory import Memory
from support.oracle import assert_close, assert_same, exact
from support.table import MAIN_LAYOUTS

CUTS = [0, 1, 3, 3, 4, 21, 37, 40, 104, 240]
CHANNELS, LENGTH = 24, CUTS[-1]

pytestmark = [
    pytest.mark.parametrize("layout", MAIN_LAYOUTS),
    pytest.mark.parametrize(
        ("width", "dilation"), [(3, 1), (4, 1), (7, 1), (4, 3), (7, 2), (12, 1)]
    ),
]


# float32 shows a different order of additions, which rounding to 16 bits would mostly hide.
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_outputs(kernel, target, layout, width, dilation, dtype):
    memory, history = Memory(target.device), (width - 1) * dilation
    x = memory.randn((2, CHANNELS, LENGTH), dtype, layout)
    options = {
        "weight": memory.randn((CHANNELS, width), dtype),
        "bias": memory.randn((CHANNELS,), dtype),
        "activation": "silu",
        "dilation": dilation,
    }
    conv = partial(kernel.causal_conv1d_fn, **options)
    update = partial(kernel.causal_conv1d_update, **options)
    prefill = partial(kernel.causal_conv1d_prefill, **options)
    indices = partial(memory.place, dtype=torch.int32)

    def side_by_side(chunk):
        return memory.place(torch.cat(tuple(chunk.cpu()), 1)[None], dtype, layout)

    def stacked(out):
        return torch.cat(out.tensor_split(2, dim=2))

    def by_states(chunk, state, _):
        return conv(chunk, initial_states=state, return_final_states=True, final_states_out=state)[
            0
        ]

    def by_prefill(chunk, state, _):
        offsets = indices([0, chunk.shape[2], 2 * chunk.shape[2]])
        return stacked(prefill(side_by_side(chunk), state, cu_seqlens=offsets))

    def by_shifting(chunk, state, _):
        return update(chunk, state)

    def by_ring(chunk, state, begin):
        return update(chunk, state, cache_seqlens=indices([begin, begin + 5]))

    def stream(step, cuts, spare_columns):
        state = memory.place(torch.zeros(2, CHANNELS, history + spare_columns), dtype, layout)
        return torch.cat([step(x[..., a:b], state, a) for a, b in pairwise(cuts)], dim=2)

    tokens = [*range(24), LENGTH]
    ids = indices(torch.arange(2 * LENGTH)[None] // LENGTH)
    ways = {
        "states": stream(by_states, CUTS, 0),
        "prefill": stream(by_prefill, CUTS, 1),
        "shifting": stream(by_shifting, CUTS, 0),
        "ring": stream(by_ring, CUTS, 2),
        "shifting tokens": stream(by_shifting, tokens, 1),
        "ring tokens": stream(by_ring, tokens, 0),
        "seq_idx": stacked(conv(side_by_side(x), seq_idx=ids)),
        "cu_seqlens": stacked(conv(side_by_side(x), cu_seqlens=indices([0, LENGTH, 2 * LENGTH]))),
        "another layout": conv(memory.place(x.cpu(), dtype, "stepped")),
    }
    compare, whole = assert_same if target.backend == "native" else assert_close, conv(x)
    for way, out in ways.items():
        compare(out, whole, way)


def test_gradients(kernel, target, layout, width, dilation):
    memory, history = Memory(target.device), (width - 1) * dilation
    shapes = (2, CHANNELS, LENGTH), (CHANNELS, width), (CHANNELS,), (2, CHANNELS, history)
    leaves = [memory.randn(shape, torch.float32, layout).requires_grad_() for shape in shapes]
    upstream = [memory.randn(shapes[index], torch.float32, layout) for index in (0, 3)]
    x, weight, bias, state = leaves
    outs = []
    for begin, end in pairwise([*CUTS[:-1], LENGTH - 3, LENGTH - 1, LENGTH]):
        out, state = kernel.causal_conv1d_fn(
            x[..., begin:end], weight, bias, None, state, True, None, "silu", dilation=dilation
        )
        outs.append(out)
    gradients = torch.autograd.grad((torch.cat(outs, dim=2), state), leaves, upstream)

    leaves = [exact(leaf).requires_grad_() for leaf in leaves]
    whole = oracle.conv(*leaves[:3], None, leaves[3], "silu", dilation=dilation)
    for got, want in zip(gradients, oracle.gradients(whole, leaves, map(exact, upstream))):
        assert_close(got, want)
