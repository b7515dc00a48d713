"""Bad input raises before anything is written, and says which argument, what it got and needs."""

import pytest
import torch

from support.calls import NAMES, POOL_NAMES
from support.memory import freed

pytestmark = [pytest.mark.kernels_ci, pytest.mark.no_launch]


def zeros(*shape):
    return lambda old: old.new_zeros(shape)


# The call, the argument, its wrong value or how to make it, and what else the message must hold.
FAULTS = [
    ("fn", "x", zeros(8, 12), ["(8, 12)"]),
    ("fn", "x", lambda x: x.int(), ["int32", "float32"]),
    ("fn", "weight", zeros(7, 4), ["(7, 4)", "(8, ", "channels are axis 1"]),
    ("fn", "weight", zeros(8, 1, 4), ["(8, 1, 4)", "weight.squeeze(1)"]),
    ("update", "weight", zeros(8, 1, 4), ["(8, 1, 4)", "weight.squeeze(1)"]),
    ("fn", "weight", zeros(8, 0), ["0", "1 to 256"]),
    ("fn", "weight", zeros(8, 257), ["257", "1 to 256"]),
    ("fn", "weight", None, ["None", "tensor"]),
    ("fn", "bias", zeros(9), ["(9,)", "(8,)"]),
    ("fn", "seq_idx", zeros(2, 11), ["(2, 11)", "(2, 12)"]),
    ("fn", "seq_idx", lambda ids: ids.float(), ["float32", "int32", "int64"]),
    ("fn", "initial_states", zeros(2, 8, 4), ["(2, 8, 4)", "(2, 8, 3)"]),
    ("fn", "final_states_out", zeros(1, 8, 3), ["(1, 8, 3)", "(2, 8, 3)"]),
    ("fn", "final_states_out", lambda old: old[:1].expand(2, 8, 3), ["overlap"]),
    ("fn", "dilation", 0, ["0", "at least 1"]),
    ("fn", "dilation", 342, ["342", "1024"]),
    ("fn", "dilation", 2**70, ["1024"]),
    ("fn", "dilation", 1.5, ["float", "integer"]),
    ("fn", "dilation", torch.tensor(2.5), ["float32", "integer"]),
    ("prefill", "dilation", torch.tensor([1, 1]), ["(2,)", "integer"]),
    ("ragged", "x", zeros(2, 8, 12), ["cu_seqlens", "2", "1"]),
    ("ragged", "cu_seqlens", zeros(0), ["at least one"]),
    ("ragged", "initial_states", zeros(1, 8, 3), ["(1, 8, 3)", "(2, 8, 3)"]),
    ("backward", "dout", zeros(2, 8, 11), ["(2, 8, 11)", "(2, 8, 12)"]),
    ("backward", "dx", lambda dx: dx.float(), ["float32", "bfloat16"]),
    ("update", "x", zeros(2, 8, 1, 1), ["(2, 8, 1, 1)"]),
    ("update", "conv_state", zeros(5, 8, 2), ["2", "3"]),
    ("update", "conv_state", lambda old: old[:1].expand(5, 8, 4), ["overlap"]),
    ("update", "cache_seqlens", zeros(3), ["(3,)", "(2,)"]),
    ("update", "conv_state_indices", zeros(1), ["(1,)", "(2,)"]),
    ("prefill", "cu_seqlens", None, ["None", "tensor"]),
    ("prefill", "has_initial_state", zeros(3), ["(3,)", "(2,)"]),
    ("draft", "x", zeros(2, 8), ["(2, 8)"]),
    ("draft", "x", lambda x: x[..., :1].expand(2, 8, 2**24 + 1), [str(2**24)]),
    ("draft", "x", lambda x: x[:1].expand(2**24 + 1, 8, 12), [str(2**24), "sequences"]),
    ("draft", "conv_state", zeros(5, 8, 2), ["2", "3"]),
    ("draft", "num_rejected", zeros(3), ["(3,)", "(2,)"]),
    ("draft", "num_rejected", lambda _: None, ["end of the slot"]),
    ("draft", "num_rejected", lambda _: 12, ["12", "0 to 11"]),
    ("draft", "num_rejected", lambda _: -1, ["-1", "0 to 11"]),
    ("draft", "parents", zeros(2, 11), ["(2, 11)", "(2, 12)"]),
    ("draft", "windows", zeros(5, 12, 8, 4), ["(5, 12, 8, 4)", "8, 3)"]),
    ("draft", "windows", zeros(5, 11, 8, 3), ["11", "12"]),
    ("draft", "windows", lambda old: old[:, :1].expand(5, 12, 8, 3), ["overlap"]),
    ("draft", "windows", lambda old: old.as_strided(old.shape, (112, 1, 14, 1)), ["tree"]),
    ("draft", "windows", None, ["window_indices"]),
    ("draft", "window_indices", zeros(1), ["(1,)", "(2,)"]),
    ("varlen_states", "state_len", -1, ["-1", "at least 0"]),
    ("varlen_states", "state_len", 2**70, [str(2**70), "64 bits"]),
]


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize(
    ("name", "argument", "wrong", "words"), FAULTS, ids=[f"{a}-{b}" for a, b, *_ in FAULTS]
)
def test_message(valid, name, argument, wrong, words, training):
    call = valid(name)
    call.get("bias", call["x"]).requires_grad_(training)
    call[argument] = wrong(call[argument]) if callable(wrong) else wrong
    message = call.refuses(rf"\b{argument}\b")
    assert all(word in message for word in words), message


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", NAMES)
def test_any_spoiled_tensor_is_named(valid, name, training):
    call = valid(name)
    call.get("bias", call["x"]).requires_grad_(training)
    for argument, tensor in call.tensors.items():
        call.refuses(f"^{argument} must be .*list", **{argument: tensor.tolist()})
        for offset in (0, 8):
            call.refuses(f"^{argument} .*freed", **{argument: freed(tensor, offset)})
        wrong = [tensor[None, None], tensor.flatten()[0], tensor.cfloat(), tensor.short()]
        wrong += [tensor.cpu().to_sparse().to(tensor.device)]
        if argument not in ("x", "cu_seqlens"):  # These set the sizes that the others must have.
            wrong.append(torch.cat([tensor, tensor], -2 if tensor.dim() > 2 else 0))
        for value in wrong + [tensor.to("meta")] * (argument != "x"):
            call.refuses(rf"\b{argument}\b", **{argument: value})


@pytest.mark.parametrize("name", ["fn", *POOL_NAMES])
@pytest.mark.parametrize("activation", ["gelu", "SiLU", True, ["silu"]], ids=str)
def test_an_unknown_activation(valid, name, activation):
    valid(name).refuses("activation.*relu", NotImplementedError, activation=activation)


def test_without_indices_each_sequence_needs_a_row(valid):
    update, draft = valid("update"), valid("draft")
    update.refuses("conv_state.*2.*1", conv_state=update["conv_state"][:1], conv_state_indices=None)
    draft.refuses("windows.*2.*1", windows=draft["windows"][:1], window_indices=None)


def test_tensors_on_different_devices(target, valid):
    call, other = valid("update"), "meta" if target.device == "cpu" else "cpu"
    for moved in (["conv_state"], call.tensors.keys() - {"conv_state"}):
        message = call.refuses("conv_state", **{name: call[name].to(other) for name in moved})
        assert all(word in message for word in ("x ", target.device, other))


@pytest.mark.parametrize(
    ("way", "training"), [("eager", False), ("eager", True), ("op", False)], indirect=["way"]
)
@pytest.mark.parametrize("name", ["fn", "ragged", *POOL_NAMES])
class TestInEachMode:
    def test_a_fuse_that_does_not_suit_the_call(self, kernel, valid, way, name, training):
        (call := valid(name))["bias"].requires_grad_(training)
        call.refuses("^fuse must be .* got str", fuse="gated")
        call.refuses("^fuse must be .* got the class Gated", fuse=kernel.Gated)
        message = r"^x must have 3 channels .*fuse=Gated\(\), so 24, .*, 8, 12\)"
        call.refuses(message, fuse=kernel.Gated())
        call.refuses(r"sizes of fuse .* 8 channels of x, got \(4, 3\)", fuse=kernel.Split((4, 3)))
        call.refuses("sizes of fuse .* 8 channels of x", fuse=kernel.Split((4, 2**70)))

    def test_another_wrong_argument(self, valid, way, name, training, fusion):
        call = valid(name, fusion)
        x, bias = call["x"], call["bias"].requires_grad_(training)
        states = "conv_state" if name in POOL_NAMES else "final_states_out"
        for argument, values in {
            "x": (x.tolist(), x.int(), x.flatten(), freed(x)),
            "weight": (call["weight"][:, None], None),
            "bias": [bias.repeat(3)],
            states: [call[states].repeat(1, 3, 1)],
        }.items():
            for wrong in values:
                call.refuses(f"^{argument} must", **{argument: wrong})


@pytest.mark.parametrize("states", ["initial_states", "return_final_states"])
def test_two_kinds_of_boundaries_are_refused_with_states(kernel, device, states):
    x = torch.arange(1.0, 6, device=device)[None, None]
    weight = torch.tensor([[100.0, 10, 1]], device=device)
    ids, offsets = (torch.tensor(each, device=device) for each in ([[0, 0, 1, 1, 1]], [0, 2, 5]))
    both = {"seq_idx": ids, "cu_seqlens": offsets}
    assert kernel.causal_conv1d_fn(x, weight, **both).tolist() == [[[1, 12, 3, 34, 345]]]
    value = x[..., :2] if states == "initial_states" else True
    for fuse in (None, kernel.Residual()):
        with pytest.raises(kernel.ArgumentError, match=r"^seq_idx and cu_seqlens"):
            kernel.causal_conv1d_fn(x, weight, **both, **{states: value}, fuse=fuse)
    with pytest.raises(kernel.ArgumentError, match=r"^seq_idx and cu_seqlens"):
        kernel.CausalConv1d(1, 3, device=device)(x.mT, x.new_zeros(2, 1, 2), **both)
