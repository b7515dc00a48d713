"""However a sequence is cut, its results are the same: bit for bit on a native backend."""

from functools import partial
from itertools import pairwise

import pytest
import torch

from support.fusions import MODELS, UNFUSED, on_fused_kernels
from support.memory import Memory
from support.oracle import assert_close, assert_same
from support.table import MAIN_LAYOUTS

CUTS = [0, 1, 3, 3, 4, 8, 21, 37, 40, 104, 240]
CHANNELS, LENGTH = 24, CUTS[-1]

each_layout = pytest.mark.parametrize("layout", MAIN_LAYOUTS)
each_filter = pytest.mark.parametrize(
    ("width", "dilation"), [(3, 1), (4, 1), (7, 1), (4, 3), (7, 2), (12, 1), (31, 1)]
)


def ways_to_run(kernel, target, fusion, channels, width, dilation, dtype, layout, pool_layout):
    """Functions that each give the outputs of the same two sequences, joined along the channels."""
    # Triton's interpreter is slow for each token of an update.
    chunks = CUTS[:-2] if target.is_interpreted_triton else CUTS
    memory, length = Memory(target.device), chunks[-1]
    x = memory.randn((2, fusion.streams * channels, length), dtype, layout)
    options = {
        "weight": memory.randn((channels, width), dtype),
        "bias": memory.randn((channels,), dtype),
        "activation": fusion.activation,
        "dilation": dilation,
        "fuse": fusion.of(kernel),
    }
    indices = partial(memory.place, dtype=torch.int32)

    def call(name, *arguments, **others):
        result = getattr(kernel, f"causal_conv1d_{name}")(*arguments, **options, **others)
        return torch.cat(fusion.outputs(result[0] if "initial_states" in others else result), 1)

    def packed(name, chunk, *state, **cuts):
        joined = memory.place(torch.cat(tuple(chunk.cpu()), 1)[None], dtype, layout)
        cuts = cuts or {"cu_seqlens": indices([0, chunk.shape[2], 2 * chunk.shape[2]])}
        return torch.cat(call(name, joined, *state, **cuts).tensor_split(2, dim=2))

    def by_states(chunk, state, _):
        states = {"initial_states": state, "final_states_out": state}
        return call("fn", chunk, return_final_states=True, **states)

    def by_prefill(chunk, state, _):
        return packed("prefill", chunk, state)

    def by_shifting(chunk, state, _):
        return call("update", chunk, state)

    def by_ring(chunk, state, begin):
        return call("update", chunk, state, cache_seqlens=indices([begin, begin + 5]))

    def stream(step, cuts, spare_columns):
        zeros = torch.zeros(2, channels, (width - 1) * dilation + spare_columns)
        state = memory.place(zeros, dtype, pool_layout)
        return torch.cat([step(x[..., a:b], state, a) for a, b in pairwise(cuts)], dim=2)

    tokens = [*range(24), length]
    ids = indices(torch.arange(2 * length)[None] // length)
    return {
        "whole": partial(call, "fn", x),
        "states": partial(stream, by_states, chunks, 0),
        "prefill": partial(stream, by_prefill, chunks, 1),
        "shifting": partial(stream, by_shifting, chunks, 0),
        "ring": partial(stream, by_ring, chunks, 2),
        "shifting tokens": partial(stream, by_shifting, tokens, 1),
        "ring tokens": partial(stream, by_ring, tokens, 0),
        "seq_idx": partial(packed, "fn", x, seq_idx=ids),
        "cu_seqlens": partial(packed, "fn", x),
        "another layout": partial(call, "fn", memory.place(x.cpu(), dtype, "stepped")),
    }


# float32 shows a different order of additions, which rounding to 16 bits would mostly hide.
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@each_layout
@each_filter
def test_outputs(kernel, target, layout, width, dilation, dtype):
    ways = ways_to_run(kernel, target, UNFUSED, CHANNELS, width, dilation, dtype, layout, layout)
    compare = assert_same if target.backend == "native" else assert_close
    whole = ways.pop("whole")()
    for way, run in ways.items():
        compare(run(), whole, way)


@pytest.mark.parametrize("width", [4, 7, 15])
def test_paired_channels_get_the_bits_of_single_ones(kernel, gpu, width):
    """CDNA, Blackwell and the emulator take two channels an instruction where `x` is aligned."""
    memory = Memory(gpu)
    (values, dout), weight, results = memory.values(2, 2, 8, 80), memory.randn((8, width)), []
    for layout in ("cl", "cl_odd"):
        x = memory.place(values, torch.float32, layout).requires_grad_()
        out = kernel.causal_conv1d_fn(x, weight, activation="silu")
        results.append([out, *torch.autograd.grad(out, x, memory.place(dout, x.dtype, layout))])
    assert_same(*results)


@pytest.mark.parametrize(("fusion", "channels", "width"), MODELS, ids=str)
@each_layout
def test_outputs_of_fused_kernels(kernel, native, fusion, channels, width, layout):
    ways = ways_to_run(kernel, native, fusion, channels, width, 1, torch.bfloat16, "cl", layout)
    parts = {}
    for way in ("whole", "states", "prefill", "shifting", "shifting tokens"):
        with on_fused_kernels(kernel, native):
            parts[way] = ways[way]().chunk(len(fusion.normalised), dim=1)
        for got, want, normalised in zip(parts[way], parts["whole"], fusion.normalised):
            # The CPU's composition sums a head in any order.
            compare = assert_close if normalised and native.checks_index_values else assert_same
            compare(got, want, way)
