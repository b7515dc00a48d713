"""What `out` and `pad_slot_id` accept, and what a call on a pool tells autograd.

The case table has their results.
"""

from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from support.calls import POOL_NAMES
from support.fusions import UNFUSED, Gated, Residual, Split
from support.graphs import compiled_if
from support.memory import freed
from support.oracle import assert_same

pytestmark = pytest.mark.parametrize("name", POOL_NAMES)

SPLIT = Split((4, 4))
each_way = pytest.mark.parametrize("way", ["eager", "op"], indirect=True)


@pytest.fixture
def with_out(valid, name):
    def make(fusion=UNFUSED):
        call = valid(name, fusion)
        sizes = getattr(fusion, "sizes", [8])
        outs = tuple(call.memory.randn((len(call["x"]), size, 12), layout="cl") for size in sizes)
        call["out"] = outs if fusion == SPLIT else outs[0]
        return call

    return make


@pytest.mark.parametrize("fusion", [UNFUSED, Gated(), Residual()], ids=str)
@pytest.mark.no_launch
def test_a_wrong_out(with_out, name, fusion):
    out = (call := with_out(fusion))["out"]
    call.refuses(r"^out .*8, 12\).*8, 11\)", ValueError, out=out[..., :11])
    call.refuses(r"^out .*8, 12\)", ValueError, out=out[..., 0])
    call.refuses("^out .*bfloat16.*float32", ValueError, out=out.float())
    call.refuses("^out .*meta", ValueError, out=out.to("meta"))
    call.refuses("^out .*overlap", ValueError, out=out[..., :1].expand_as(out))
    call.refuses("^out .*freed", ValueError, out=freed(out))
    call.refuses("^out .*tensor.*tuple", TypeError, out=(out,))
    call.refuses("^out .*overlap x", ValueError, out=call["x"].as_strided(out.shape, (96, 12, 1)))
    if name == "prefill" or fusion == Gated():  # These can't run in place.
        call.refuses("^out .*overlap x", ValueError, out=call["x"][:, :8])


@pytest.mark.no_launch
def test_a_wrong_out_for_a_split(with_out):
    q, k = (call := with_out(SPLIT))["out"]
    call.refuses("^out .*tuple", TypeError, out=torch.cat([q, k], 1))
    call.refuses("^out .*tensor.*None", TypeError, out=(q, None))
    for parts in ((), (q,), (q, k, k.clone())):
        call.refuses("^out .*each", ValueError, out=parts)
    call.refuses(r"^out .*4, 12\).*3, 12\)", ValueError, out=(q, k[:, :3]))
    call.refuses("^out .*overlap x", ValueError, out=(call["x"][:, :4], k))
    call.refuses("^out .*overlap another of its parts", ValueError, out=(q, q))


def test_out_may_be_another_view_of_x_or_interleave_with_it(valid, name):
    x, beside = torch.cat([valid(name)["x"].mT] * 2, 2).mT.chunk(2, 1)
    for out in [beside] if name == "prefill" else [beside, x[:]]:
        assert valid(name)(x=x, out=out) is out
        assert_same(out, valid(name)())


@pytest.mark.parametrize("learned", ["x", "weight", "bias", "out"])
def test_out_is_refused_where_a_gradient_is_wanted(with_out, learned):
    (call := with_out())[learned].requires_grad_()
    call.refuses("^out .*requires grad", ValueError)
    with torch.no_grad():
        assert call() is call["out"]


@pytest.mark.parametrize("written", ["out", "conv_state"])
def test_an_inference_tensor_is_written_in_any_mode(with_out, written):
    call, plain = with_out(), with_out()
    with torch.inference_mode():
        call[written] = call[written].clone()
    assert_same((call(), call["conv_state"]), (plain(), plain["conv_state"]))


@pytest.mark.no_launch
@pytest.mark.parametrize("how", ["plain", "fused", "compiled"])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_may_advance_only_its_own_pool(kernel, valid, name, use_reentrant, how):
    """A frozen convolution before a trained layer. Its second run would see the advanced pool."""
    call = valid(name, Residual() if how == "fused" else UNFUSED)
    pool, function, arguments = call.pop("conv_state"), call.function, dict(call)

    def gradient(pool_to_advance):
        def step(scale):
            return function(**arguments, conv_state=pool_to_advance()) * scale

        step = compiled_if(how == "compiled", step)
        scale = torch.ones_like(call["x"], requires_grad=True)
        checkpoint(step, scale, use_reentrant=use_reentrant).sum().backward()
        return scale.grad

    assert_same(gradient(lambda: pool.clone()), call(conv_state=pool.clone()))
    with pytest.raises(kernel.ArgumentError, match="that a checkpoint now needs"):
        gradient(lambda: pool)


@pytest.mark.no_launch
def test_a_failed_launch_is_raised_and_not_run_again(kernel, target, with_out, monkeypatch):
    """It may have written part of its results."""
    if target.backend != "native":
        pytest.skip("only a native op's errors are caught")
    call, fail = with_out(), mock.Mock(side_effect=RuntimeError("the launch failed"))
    backend = kernel._backends.BACKENDS[call["x"].device]
    monkeypatch.setattr(backend, "_ops", dict.fromkeys(backend._ops, fail))
    call.refuses("the launch failed", RuntimeError)


@each_way
@pytest.mark.parametrize("fusion", [UNFUSED, SPLIT], ids=str)
def test_the_version_of_each_written_tensor_advances(with_out, fusion, way):
    call = with_out(fusion)
    states = [call[key] for key in ("conv_state", "windows") if key in call]
    tensors = call["x"], *fusion.outputs(call["out"]), *states
    versions = [tensor._version for tensor in tensors]
    call()
    is_x_written, *others = (tensor._version > old for tensor, old in zip(tensors, versions))
    assert all(others) and not is_x_written


@each_way
def test_pad_slot_id_is_any_integer(with_out, way):
    def run(**changes):
        return (call := with_out())(**changes), call["conv_state"]

    call = with_out()
    wanted = run(conv_state_indices=call["conv_state_indices"].new_tensor([3, -1]))
    for pad in (1, np.uint8(1), torch.tensor(1)):
        assert_same(run(pad_slot_id=pad), wanted)
    for wrong in (1.0, "1", torch.tensor([1, 1])):
        call.refuses("^pad_slot_id must be an integer", pad_slot_id=wrong)
    for wrong in (2**70, -(2**70)):
        call.refuses("^pad_slot_id .*64 bits", ValueError, pad_slot_id=wrong)
