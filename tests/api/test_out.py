"""What `out` and `pad_slot_id` accept, and what a call on a pool tells autograd.

The case table has their results.
"""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from support.calls import ERRORS, POOL_NAMES, valid_call
from support.fusions import UNFUSED, Gated, Residual, Split
from support.memory import Memory, freed
from support.oracle import assert_same

pytestmark = pytest.mark.parametrize("name", POOL_NAMES)

SPLIT = Split((4, 4))
each_way = pytest.mark.parametrize(
    "mode", [torch.enable_grad, lambda: FlopCounterMode(display=False)], ids=["eager", "op"]
)


def states_in(arguments):
    return [arguments[key] for key in ("conv_state", "windows") if key in arguments]


@pytest.fixture
def call(kernel, target, name):
    """A function that makes a valid call, and a check that a change to it is refused."""

    def make(fusion=UNFUSED):
        memory = Memory(target.device)
        function, arguments = valid_call(kernel, memory, name, length=12, fusion=fusion)
        shape = len(arguments["x"]), 8, 12
        if fusion == SPLIT:
            arguments["out"] = tuple(memory.randn((shape[0], 4, 12), layout="cl") for _ in "qk")
        else:
            arguments["out"] = memory.randn(shape, layout="cl")

        def refuses(message, error=ValueError, **changes):
            with pytest.raises(error, match=message):
                function(**arguments | changes)
            memory.assert_unchanged()

        return function, arguments, refuses

    return make


@pytest.mark.parametrize("fusion", [UNFUSED, Gated(), Residual()], ids=str)
@pytest.mark.no_launch
def test_a_wrong_out(call, fusion):
    _, arguments, refuses = call(fusion)
    out = arguments["out"]
    refuses(r"^out .*8, 12\).*8, 11\)", out=out[..., :11])
    refuses(r"^out .*8, 12\)", out=out[..., 0])
    refuses("^out .*bfloat16.*float32", out=out.float())
    refuses("^out .*meta", out=out.to("meta"))
    refuses("^out .*overlap", out=out[..., :1].expand_as(out))
    refuses("^out .*freed", out=freed(out))
    refuses("^out .*tensor.*tuple", TypeError, out=(out,))


@pytest.mark.no_launch
def test_a_wrong_out_for_a_split(call):
    _, arguments, refuses = call(SPLIT)
    q, k = arguments["out"]
    refuses("^out .*tuple", TypeError, out=torch.cat([q, k], 1))
    refuses("^out .*tensor.*None", TypeError, out=(q, None))
    for parts in ((), (q,), (q, k, k.clone())):
        refuses("^out .*each", out=parts)
    refuses(r"^out .*4, 12\).*3, 12\)", out=(q, k[:, :3]))
    refuses("^out .*overlap x", out=(arguments["x"][:, :4], k))
    refuses("^out .*overlap another of its parts", out=(q, q))


@pytest.mark.parametrize("fusion", [UNFUSED, Gated(), Residual()], ids=str)
@pytest.mark.no_launch
def test_an_out_in_the_place_of_an_input(call, name, fusion):
    _, arguments, refuses = call(fusion)
    x, out = arguments["x"], arguments["out"]
    refuses("^out .*overlap x", out=x.as_strided(out.shape, (96, 12, 1)))
    if name == "prefill" or fusion == Gated():
        refuses("^out .*overlap x", out=x[:, :8])
    pool = arguments["conv_state"].new_zeros(5, 8, 14)
    refuses("^out .*overlap conv_state", conv_state=pool, out=pool[: len(x), :, :12])


def test_out_may_be_another_view_of_x_or_interleave_with_it(call, name):
    function, arguments, _ = call()
    x, pool = arguments["x"], arguments["conv_state"]
    want = function(**arguments | {"conv_state": pool.clone(), "out": None})
    x, beside = torch.cat([x.mT, x.mT], 2).mT.chunk(2, 1)
    for out in [beside] if name == "prefill" else [beside, x[:]]:
        assert function(**arguments | {"x": x, "conv_state": pool.clone(), "out": out}) is out
        assert_same(out, want)


@pytest.mark.parametrize("learned", ["x", "weight", "bias", "out"])
def test_out_is_refused_where_a_gradient_is_wanted(call, learned):
    function, arguments, refuses = call()
    arguments[learned].requires_grad_()
    refuses("^out .*requires grad")
    with torch.no_grad():
        assert function(**arguments) is arguments["out"]


@pytest.mark.parametrize("written", ["out", "conv_state"])
def test_an_inference_tensor_is_written_in_any_mode(call, written):
    function, arguments, _ = call()
    with torch.inference_mode():
        others = {key: arguments[key].clone() for key in ("out", "conv_state")}
    others = {key: each if key == written else each.clone() for key, each in others.items()}
    assert_same(function(**arguments | others), function(**arguments))
    assert_same(others["conv_state"], arguments["conv_state"])


@pytest.mark.no_launch
@pytest.mark.parametrize("how", ["plain", "fused", "compiled"])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_may_advance_only_its_own_pool(kernel, call, use_reentrant, how):
    """A frozen convolution before a trained layer. Its second run would see the advanced pool."""
    function, arguments, _ = call(Residual() if how == "fused" else UNFUSED)
    pool, _ = arguments.pop("conv_state"), arguments.pop("out")

    def gradient(pool_to_advance):
        def step(scale):
            return function(**arguments, conv_state=pool_to_advance()) * scale

        if how == "compiled":
            torch.compiler.reset()
            step = torch.compile(step, fullgraph=True, backend="aot_eager")
        scale = torch.ones_like(arguments["x"], requires_grad=True)
        checkpoint(step, scale, use_reentrant=use_reentrant).sum().backward()
        return scale.grad

    assert_same(gradient(lambda: pool.clone()), function(**arguments, conv_state=pool.clone()))
    with pytest.raises(kernel.ArgumentError, match="that a checkpoint now needs"):
        gradient(lambda: pool)


@pytest.mark.no_launch
def test_a_failed_launch_is_raised_and_not_run_again(kernel, target, call, name, monkeypatch):
    """It may have written part of its results."""
    if target.backend != "native":
        pytest.skip("only a native op's errors are caught")

    def fail(*_):
        raise RuntimeError("the launch failed")

    _, arguments, refuses = call()
    backend = kernel._backends.BACKENDS[arguments["x"].device]
    monkeypatch.setattr(backend, "_ops", dict.fromkeys(backend._ops, fail))
    refuses("the launch failed", RuntimeError)


@each_way
@pytest.mark.parametrize("fusion", [UNFUSED, SPLIT], ids=str)
def test_the_version_of_each_written_tensor_advances(call, fusion, mode):
    function, arguments, _ = call(fusion)
    outs = fusion.outputs(arguments["out"])
    written = [*outs, *states_in(arguments)]
    versions, x_version = [tensor._version for tensor in written], arguments["x"]._version
    with mode():
        function(**arguments)
    assert all(tensor._version > old for tensor, old in zip(written, versions))
    assert arguments["x"]._version == x_version


@each_way
def test_pad_slot_id_is_any_integer(call, mode):
    def run(**changes):
        function, arguments, _ = call()
        with mode():
            return function(**arguments | changes), arguments["conv_state"]

    _, arguments, refuses = call()
    wanted = run(conv_state_indices=arguments["conv_state_indices"].new_tensor([3, -1]))
    for pad in (1, np.uint8(1), torch.tensor(1)):
        assert_same(run(pad_slot_id=pad), wanted)
    with mode():
        for wrong in (1.0, "1", torch.tensor([1, 1])):
            refuses("^pad_slot_id must be an integer", ERRORS, pad_slot_id=wrong)
        refuses("^pad_slot_id .*64 bits", pad_slot_id=2**70)
        refuses("^pad_slot_id .*64 bits", pad_slot_id=-(2**70))
