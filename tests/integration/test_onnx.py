"""`torch.onnx.export` gives standard ops, which onnxruntime runs at other sizes too."""

import pytest
import torch

from support.oracle import assert_close

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

CHANNELS, WIDTH, DILATION, HISTORY = 4, 3, 2, 4


class Model(torch.nn.Module):
    def __init__(self, kernel, call):
        super().__init__()
        self.conv = torch.nn.Conv1d(CHANNELS, CHANNELS, WIDTH, groups=CHANNELS)
        self.kernel, self.call = kernel, call

    def forward(self, x, other):
        conv = {"weight": self.conv.weight.squeeze(1), "bias": self.conv.bias, "dilation": DILATION}
        return self.call(self.kernel, x.transpose(1, 2), other, conv)


def with_states(kernel, x, states, conv):
    options = {"initial_states": states, "return_final_states": True, "activation": "silu"}
    return kernel.causal_conv1d_fn(x, **conv, **options)


def in_a_buffer(kernel, x, states, conv):
    buffer = states.clone()
    options = {"initial_states": buffer, "return_final_states": True, "final_states_out": buffer}
    return kernel.causal_conv1d_fn(x, **conv, **options)[0], buffer


def gated_then_split(kernel, x, states, conv):
    gated = kernel.causal_conv1d_fn(torch.cat([x, x + 1, x - 1], 1), **conv, fuse=kernel.Gated())
    split = kernel.Split((2, 2), l2norm=(2, None))
    return kernel.causal_conv1d_fn(gated, **conv, initial_states=states, fuse=split)


def with_ids(kernel, x, seq_idx, conv):
    return kernel.causal_conv1d_fn(x, **conv, seq_idx=seq_idx, return_final_states=True)


def varlen_with_states(kernel, x, cu_seqlens, conv):
    options = {"cu_seqlens": cu_seqlens, "return_final_states": True, "activation": "relu"}
    results = kernel.causal_conv1d_fn(x, **conv, **options)
    return *results, kernel.causal_conv1d_varlen_states(x[0].t(), cu_seqlens, 3)


def prompt_then_update(kernel, x, states, conv):
    _, states = with_states(kernel, x, states, conv)
    return kernel.causal_conv1d_update(x, states, **conv, activation="silu"), states


def prefill(kernel, x, cu_seqlens, conv):
    pool = x.new_ones(3, CHANNELS, HISTORY)
    return kernel.causal_conv1d_prefill(x, pool, **conv, cu_seqlens=cu_seqlens), pool


BATCHED = [with_states, in_a_buffer, with_ids, prompt_then_update, gated_then_split]
VARLEN = [varlen_with_states, prefill]


def inputs_for(call, batch_size, length):
    if call in VARLEN:
        return torch.randn(1, length, CHANNELS), torch.tensor([0, length // 3, length])
    x = torch.randn(batch_size, length, CHANNELS)
    states = torch.randn(batch_size, CHANNELS, HISTORY)
    return x, torch.randint(-1, 2, x.shape[:2]) if call is with_ids else states


@pytest.mark.parametrize("call", BATCHED + VARLEN)
def test_export(kernel, export, call):
    batch, length = {} if call in VARLEN else {0: "batch"}, {1: "length"}
    axes = {"x": batch | length, "other": batch | (length if call is with_ids else {})}
    kinds, run = export(model := Model(kernel, call), inputs_for(call, 2, 9), axes)
    if call is with_states:
        assert kinds.count("Conv") == 1 and "Add" not in kinds
    for sizes in [(2, 9), (1, 1), (3, 2), (2, 40)]:
        inputs = inputs_for(call, *sizes)
        assert_close(run(*inputs), model(*inputs))


@pytest.mark.parametrize("fuse", [None, "Gated"])
def test_the_module_streams(kernel, export, fuse):
    def step(kernel, x, state, conv):
        return model.step(x.transpose(1, 2), state := state.clone()), state

    model = Model(kernel, step)
    model.step = kernel.CausalConv1d(CHANNELS, fuse=fuse and getattr(kernel, fuse)())
    x, state = torch.randn(2, 9, CHANNELS * (3 if fuse else 1)), model.step.new_state(2)
    _, run = export(model, (x, state), {"x": {1: "length"}, "other": {}})
    for chunk, want in zip(x.split([5, 1, 3], 1), model.step(x).split([5, 1, 3], 1)):
        out, state = run(chunk, state)
        assert_close(out, want)


WRITES = {
    "state": lambda kernel, x, to, conv: kernel.CausalConv1d(CHANNELS, HISTORY + 1)(x.mT, to),
    "conv_state": lambda kernel, x, to, conv: kernel.causal_conv1d_update(x, to, **conv),
    "final_states_out": lambda kernel, x, to, conv: kernel.causal_conv1d_fn(
        x, **conv, return_final_states=True, final_states_out=to, fuse=kernel.Residual()
    ),
    "out": lambda kernel, x, to, conv: kernel.causal_conv1d_update(x, to.clone(), **conv, out=to),
}


@pytest.mark.parametrize("name", WRITES)
def test_the_old_exporter_refuses_the_write_that_it_would_lose(kernel, tmp_path, name):
    def call(kernel, x, states, conv):
        cache = torch.stack([states, states])
        return WRITES[name](kernel, x, cache[1], conv), cache

    inputs, message = inputs_for(call, 2, HISTORY), f"^{name}.* must not be a slice"
    with torch.no_grad(), pytest.raises(kernel.ArgumentError, match=message):
        torch.onnx.export(Model(kernel, call), inputs, tmp_path / "model.onnx", dynamo=False)
