"""`causal_conv1d.engines`, with no engine installed. engines/ compares it with the real ones."""

import functools

import pytest
import torch

from support import engine_calls
from support.engine_calls import SGLANG_STEPS, STEPS, VLLM_STEPS, Call, check
from support.memory import bytes_allocated


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("call", engine_calls.CALLS, ids=str)
def test_a_call_does_what_the_engine_does(kernel, target, call, dtype):
    with torch.inference_mode():
        arguments = call.arguments(target.device, dtype)
        result = call.ours(kernel)(**arguments)
    check(call, result, arguments, dtype)


@pytest.mark.parametrize("call", STEPS, ids=str)
def test_parameters_need_no_no_grad(kernel, device, call):
    arguments = call.arguments(device, torch.float32)
    result = call.ours(kernel)(**arguments | {"weight": torch.nn.Parameter(arguments["weight"])})
    assert torch.is_grad_enabled() and not result.requires_grad
    check(call, result, arguments, torch.float32)


@pytest.mark.parametrize("call", VLLM_STEPS + SGLANG_STEPS, ids=str)
def test_a_call_is_one_launch_and_allocates_only_its_result(kernel, gpu, call):
    arguments = call.arguments(gpu, torch.bfloat16)
    step = functools.partial(call.ours(kernel), **arguments)
    with kernel.routes.record(gpu) as launches:
        result = step()
    assert len(launches) == 1
    assert bytes_allocated(gpu, step) <= (0 if result is arguments["x"] else result.nbytes)


@pytest.mark.gpu
@pytest.mark.parametrize("call", STEPS, ids=str)
def test_a_cuda_graph_captures_it(kernel, call):
    function = call.ours(kernel)
    function(**call.arguments("cuda", torch.bfloat16))  # A first call may load code.
    arguments, graph = call.arguments("cuda", torch.bfloat16), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function(**arguments)
    graph.replay()
    check(call, result, arguments, torch.bfloat16)


@pytest.mark.parametrize("call", [*SGLANG_STEPS, STEPS[-1]], ids=str)
def test_sglangs_functions_compile_whole(kernel, device, call):
    torch.compiler.reset()
    compiled = torch.compile(call.ours(kernel), fullgraph=True, dynamic=True, backend="aot_eager")
    arguments = call.arguments(device, torch.bfloat16)
    check(call, compiled(**arguments), arguments, torch.bfloat16)


@pytest.mark.parametrize("kind", ["prefill", "decode", "decode_into_out", "drafts"])
def test_vllm_rounds_the_largest_float16_to_a_finite_bfloat16(kernel, device, kind):
    x = torch.full((1, 1), 65504, dtype=torch.float16, device=device)
    pool = torch.zeros(2, 1, 1, dtype=torch.bfloat16, device=device)
    weight, one = x.new_tensor([[1, 0.5]]), torch.tensor([1], device=device)
    vllm, offsets = kernel.engines.vllm, one.new_tensor([0, 1])
    if kind == "prefill":
        result = vllm.causal_conv1d_fn(x, weight, None, pool, offsets, one, one, None)
    else:
        out = torch.empty_like(x) if kind == "decode_into_out" else None
        drafts = (one, offsets) if kind == "drafts" else ()
        result = vllm.causal_conv1d_update(x, pool, weight, None, None, one, *drafts, out=out)
        assert out is None or result is out
    assert (result.dtype, result.item(), pool[1].item()) == (x.dtype, 32768, 65536)


@pytest.mark.parametrize("call", STEPS, ids=str)
def test_a_list_or_a_wrong_rank_gets_an_error_that_names_it(kernel, call):
    arguments = call.arguments("cpu", torch.float32)
    for name, tensor in arguments.items():
        if isinstance(tensor, torch.Tensor) and name != "cache_seqlens":
            with pytest.raises(TypeError, match=f"^{name} must be a tensor, got list"):
                call.ours(kernel)(**arguments | {name: tensor.tolist()})
            for wrong in (tensor.flatten()[0], tensor[None, None]):
                with pytest.raises(kernel.ArgumentError, match=f"^{name} must be .*-D, got"):
                    call.ours(kernel)(**arguments | {name: wrong})


@pytest.mark.parametrize(
    ("call", "changes", "error", "message"),
    [
        (VLLM_STEPS[0], {"weight": torch.ones(48, 8)}, ValueError, "widths 2 to 7"),
        (VLLM_STEPS[1], {"weight": torch.ones(48, 1)}, ValueError, "widths 2 to 7"),
        (VLLM_STEPS[0], {"cache_indices": None}, ValueError, "cache_indices"),
        (VLLM_STEPS[0], {"has_initial_state": None}, ValueError, "has_initial_state"),
        (VLLM_STEPS[0], {"cache_indices": torch.tensor([1])}, ValueError, "conv_state_indices"),
        (VLLM_STEPS[1], {"conv_state_indices": None}, ValueError, "conv_state_indices"),
        (VLLM_STEPS[1], {"out": torch.ones(5, 48).half()}, ValueError, "out"),
        (VLLM_STEPS[2], {"out": torch.ones(48)}, ValueError, "out"),
        (VLLM_STEPS[0], {"pad_slot_id": 1}, ValueError, "pad_slot_id"),
        (SGLANG_STEPS[1], {"conv_states": torch.ones(8, 32, 3)}, ValueError, "conv_states"),
        (SGLANG_STEPS[1], {"weight": torch.ones(32, 4)}, ValueError, "weight"),
        (SGLANG_STEPS[1], {"bias": torch.ones(64)}, ValueError, "bias"),
        (SGLANG_STEPS[0], {"output_split_size": 5}, ValueError, "output_split_size"),
        (SGLANG_STEPS[4], {"retrieve_parent_token": None}, TypeError, "parents_out"),
        *((call, {"activation": "relu"}, NotImplementedError, "activation") for call in STEPS),
    ],
    ids=lambda value: str(value) if isinstance(value, (Call, str)) else "",
)
def test_a_refused_call_writes_nothing(kernel, call, changes, error, message):
    """The plug-ins rely on this, as they then hand the call to the engine."""
    arguments = call.arguments("cpu", torch.float32)
    with pytest.raises(error, match=message):
        call.ours(kernel)(**arguments | changes)
    for name, before in call.arguments("cpu", torch.float32).items():
        if isinstance(before, torch.Tensor):
            assert torch.equal(arguments[name], before), name
