"""A NaN or an infinity reaches the results whose window holds it, and no others.

The case table covers padding, unused slots and the gaps in a layout, all of which hold NaN there.
"""

import pytest
import torch

from support.cases import assert_does, beside_the_oracle, on_the_oracle
from support.fusions import MODELS, on_fused_kernels
from support.memory import Memory
from support.oracle import assert_close, assert_same

CHANNELS, LENGTH = 16, 144
OFFSETS = [0, 1, 17, 19, 48, 64, LENGTH]

each_filter = pytest.mark.parametrize(
    ("width", "dilation"), [(1, 1), (2, 1), (3, 1), (4, 1), (5, 1), (7, 1), (4, 3), (7, 2), (11, 2)]
)


def spoiled(memory, shape, layout, channels, times):
    """Each of `channels` holds one non-finite value, at its own time."""
    values = memory.values(*shape)
    for index, (channel, time) in enumerate(zip(channels, times)):
        if shape[2]:
            values[:, channel, time % shape[2]] = (torch.nan, torch.inf, -torch.inf)[index % 3]
    return memory.place(values, torch.bfloat16, layout)


@pytest.mark.parametrize("activation", [None, "silu", "relu"])
@pytest.mark.parametrize("cut_by", ["rows", "seq_idx", "cu_seqlens"])
@each_filter
def test_forward_and_backward(kernel, memory, layout, width, dilation, cut_by, activation):
    rows, sequences = (1, len(OFFSETS) - 1) if cut_by == "cu_seqlens" else (2, 2)
    # Sequences that are long on average have kernels of their own.
    length = LENGTH * (sequences if cut_by == "cu_seqlens" and dilation == 2 else 1)
    shape, state_shape = (rows, CHANNELS, length), (sequences, CHANNELS, (width - 1) * dilation)
    arguments = {
        "x": spoiled(memory, shape, layout, range(6), (16, 0, 17, 63, -1, 30)),
        "initial_states": spoiled(memory, state_shape, "cl", (6, 7), (0, -1)),
        "weight": memory.randn((CHANNELS, width)),
        "activation": activation,
        "dilation": dilation,
    }
    if cut_by == "seq_idx":
        ids = torch.bucketize(torch.arange(LENGTH), torch.tensor(OFFSETS), right=True)
        arguments["seq_idx"] = memory.place(ids.expand(rows, -1), torch.int32)
    if cut_by == "cu_seqlens":
        arguments["cu_seqlens"] = memory.place([*OFFSETS[:-1], length], torch.int32)
    dout = spoiled(memory, shape, layout, range(8, 13), (17, 0, 48, 47, -1))
    dfinal = spoiled(memory, state_shape, "cl", (7, 8), (0, -1))
    got, wanted = beside_the_oracle(kernel.causal_conv1d_fn, arguments, [dout, dfinal])
    assert_same(got["final_states"], wanted["final_states"], "final_states")
    for results in (got, wanted):
        results["dweight"] = results["dweight"][13:]  # the clean channels
    assert_close(got, wanted)


@pytest.mark.parametrize("width", [9, 13, 19, 31, 40, 130])
def test_a_wide_filter(kernel, native, layout, width):
    """It is padded up to a window or a matrix. The last input reaches only one tap's gradient."""
    memory, shape = Memory(native.device), (1, 8, 1000)
    x = spoiled(memory, shape, layout, range(3), (-1, -3, 300))
    dout = spoiled(memory, shape, layout, range(3, 6), (-1, 170, 300))
    arguments = {"x": x, "weight": memory.randn((8, width))}
    assert_close(*beside_the_oracle(kernel.causal_conv1d_fn, arguments, [dout]))


@pytest.mark.parametrize(("tokens", "token_layout"), [(1, "cl"), (6, "cl"), (6, "cf")])
@pytest.mark.parametrize("ring", [False, True])
@each_filter
def test_update(kernel, memory, layout, width, dilation, ring, tokens, token_layout):
    columns = (width - 1) * dilation + 1
    arguments = {
        "x": spoiled(memory, (2, CHANNELS, tokens), token_layout, (0, 1), (0, -1)),
        "conv_state": spoiled(memory, (2, CHANNELS, columns), layout, range(2, 14), range(12)),
        "weight": memory.randn((CHANNELS, width)),
        "cache_seqlens": memory.place([1, 6], torch.int32) if ring else None,
        "dilation": dilation,
    }
    wanted = on_the_oracle("update", arguments)
    assert_does(wanted, kernel.causal_conv1d_update(**arguments), arguments)


@pytest.mark.parametrize("name", ["weight", "bias"])
@each_filter
def test_a_filter_spoils_its_own_channel_only(kernel, memory, layout, width, dilation, name):
    shape = 2, CHANNELS, LENGTH
    arguments = {
        "x": memory.randn(shape, layout=layout),
        "weight": memory.randn((CHANNELS, width)),
        "bias": memory.randn((CHANNELS,)),
    }
    arguments[name][3], arguments[name][8] = torch.nan, torch.inf
    clean = [channel for channel in range(CHANNELS) if channel not in (3, 8)]
    ids = memory.place([[0] * 17 + [1] * (LENGTH - 30) + [-1] * 13] * 2, torch.int32)
    arguments |= {"seq_idx": ids, "activation": "silu", "dilation": dilation}
    dout = memory.randn(shape, layout=layout)
    assert_close(*beside_the_oracle(kernel.causal_conv1d_fn, arguments, [dout], clean))


@pytest.mark.parametrize(("fusion", "channels", "width"), MODELS, ids=str)
@pytest.mark.parametrize("cut_by", ["seq_idx", "cu_seqlens"])
def test_a_nan_crosses_no_boundary_of_a_fused_call(kernel, native, fusion, channels, width, cut_by):
    memory, tokens = Memory(native.device), torch.arange(40)
    x = memory.randn((1, fusion.streams * channels, 40), layout="cl").requires_grad_()
    weight = memory.randn((channels, width), layout="cl").requires_grad_()
    ids = torch.where(tokens < 33, (tokens >= 11).int() + (tokens >= 20), -1)[None]
    cuts = {cut_by: memory.place(ids if cut_by == "seq_idx" else [0, 11, 20, 33], torch.int32)}
    is_spoiled = ((ids[0] == 1) | (ids[0] < 0)).to(native.device)

    def run(junk):
        def spoil(tensor):
            return tensor.clone().masked_fill_(is_spoiled, junk)

        options = {"activation": fusion.activation, "fuse": fusion.of(kernel), **cuts}
        with on_fused_kernels(kernel, native):
            outs = fusion.outputs(kernel.causal_conv1d_fn(spoil(x), weight, **options))
            (dx,) = torch.autograd.grad(outs, x, [spoil(torch.ones_like(out)) for out in outs])
        return [result[..., ~is_spoiled] for result in (*outs, dx)]

    for got, want in zip(run(torch.nan), run(1.0), strict=True):
        assert want.isfinite().all()
        assert_same(got, want)
