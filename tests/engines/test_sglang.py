"""SGLang's loader, kernels and layers."""

import contextlib
import functools
import importlib
import inspect
import sys
from types import SimpleNamespace
from unittest import mock

import comparisons
import engine_setup
import pytest
import torch

from support import engine_calls
from support.engine_calls import DISPATCH, PREFILL, SGLANG, SGLANG_STEPS, TREES

engine_setup.prepare()

TRITON = "sglang.kernels.ops.mamba.causal_conv1d_triton"
ATTENTION = "sglang.srt.layers.attention"
DISPATCHING = f"{ATTENTION}.mamba.causal_conv1d"
HIDDEN, SLOTS, STEPS = 32, 6, 5

indices = functools.partial(torch.tensor, dtype=torch.int32)
on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="sets the engine up for the CPU")


class AbsentPackage:
    """An import hook that gives an empty stand-in for each module of a package."""

    def __init__(self, package):
        self.package = package

    def find_spec(self, name, *_):
        if name.partition(".")[0] == self.package:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


@pytest.fixture(scope="module", autouse=True)
def log(kernel):
    from transformers.utils import is_torchvision_available

    sys.modules["vllm"] = None  # SGLang would import it.
    if not is_torchvision_available():  # transformers remembers the answer, and SGLang doesn't ask.
        sys.meta_path.append(AbsentPackage("torchvision"))
    importlib.import_module("sglang.srt.models.lfm2")  # before the plug-in; the other layers after
    from sglang.srt.plugins import load_plugins

    with comparisons.as_a_tested_release("sglang") as messages:
        with as_on_nvidia(), mock.patch.dict(kernel.engines._handed_back.RULES, clear=True):
            load_plugins()  # Its hooks then take float32 trees too.
        yield messages


def as_on_nvidia():
    """Where the plug-in hooks the CUDA update too, and the Mamba layer imports both pairs."""
    return mock.patch("sglang.srt.utils.is_cuda", lambda: True)


@pytest.fixture(scope="module")
def mamba():
    module = importlib.import_module(f"{ATTENTION}.mamba.mamba")
    with as_on_nvidia():
        return importlib.reload(module)


def test_the_loader_turns_it_on(log):
    assert [" is on: " in message for message in log] == [True]


def test_the_layers_hold_hooked_functions(mamba):
    names = ["sglang.srt.models.lfm2", f"{ATTENTION}.linear.gdn_backend", mamba.__name__]
    for module in map(importlib.import_module, names):
        held = [
            function
            for function in vars(module).values()
            if inspect.isfunction(function)
            and function.__module__ in (TRITON, DISPATCHING)
            and (function.__module__, function.__name__) != (DISPATCHING, PREFILL)
        ]
        assert len(held) >= 2
        for function in held:
            hook = inspect.getclosurevars(function).nonlocals["hook"]
            assert hook.__module__ == "causal_conv1d_plugin"


@comparisons.each_device_and_dtype
@pytest.mark.parametrize("call", SGLANG, ids=str)
def test_a_call_matches_sglangs_triton_kernel(kernel, call, device, dtype):
    has_mixed_types = dtype not in (torch.float32, call.options.get("pool_dtype", dtype))
    if device == "cuda" and call.function == PREFILL and has_mixed_types:
        pytest.skip("SGLang's prefill doesn't compile for a 16-bit x and a pool of another dtype")
    comparisons.compare_with_original(kernel, TRITON, call, device, dtype)


@comparisons.each_device_and_dtype
@pytest.mark.parametrize("call", SGLANG_STEPS[1:3], ids=str)
def test_the_plugins_own_comparison_passes(kernel, call, device, dtype):
    comparisons.compare_as_the_plugin_does(kernel, TRITON, call, device, dtype)


@pytest.mark.gpu
@pytest.mark.skipif(bool(torch.version.hip), reason="the kernel is for NVIDIA GPUs")
@pytest.mark.parametrize("call", DISPATCH, ids=str)
def test_a_call_matches_sglangs_cuda_kernel(kernel, call):
    comparisons.compare_with_original(kernel, DISPATCHING, call, "cuda", torch.bfloat16)
    comparisons.compare_as_the_plugin_does(kernel, DISPATCHING, call, "cuda", torch.bfloat16)


@on_the_cpu
@pytest.mark.parametrize("call", [SGLANG[0], SGLANG[-2], DISPATCH[-1]], ids=str)
def test_a_hooked_function_compiles_whole(call):
    module = importlib.import_module(TRITON if call.adapter == "sglang" else DISPATCHING)
    function, arguments = getattr(module, call.function), call.arguments("cpu", torch.float32)
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    torch.compiler.reset()
    result = torch.compile(lambda: function(**arguments), fullgraph=True, backend=backend)()
    engine_calls.check(call, result, arguments, torch.float32)
    assert ["torch.ops._causal_conv1d" in code for code in graphs] == [True]


@pytest.fixture
def calls(kernel, monkeypatch):
    """A call may go to SGLang's own kernels, so the layers' tests count those that reach ours."""
    return engine_calls.count_operators(kernel, monkeypatch)


@pytest.fixture
def one_rank():
    from sglang.srt.runtime_context import get_context, get_parallel

    group = SimpleNamespace(world_size=1, rank_in_group=0)
    with (
        get_context().override_server_args(),
        get_parallel().override(tp_size=1, tp_rank=0, tp_group=group),
    ):
        yield


def randomized(layer):
    for parameter in layer.parameters():
        parameter.normal_(std=0.3)
    return layer


def compare_layer(run, modules, calls, exact, close=()):
    """Runs a layer with the plug-in, and then without it in `modules`. Returns the calls counted.

    The caches in `exact` are the convolution's, and those in `close` depend on its output.
    """
    caches = [*exact, *close]
    before = [cache.clone() for cache in caches]
    result, counted = run(), dict(calls)
    after = [cache.clone() for cache in caches]
    for cache, values in zip(caches, before):
        cache.copy_(values)
    with pytest.MonkeyPatch.context() as patch:
        for module in modules:
            for name, value in list(vars(module).items()):
                if "causal_conv1d" in name and hasattr(value, "__wrapped__"):
                    patch.setattr(module, name, value.__wrapped__)
        wanted = run()
    assert calls == counted and wanted.abs().max() > 0.01
    torch.testing.assert_close([result, *after], [wanted, *caches], atol=1e-4, rtol=1e-4)
    for old, ours, theirs in zip(before, after, exact):
        assert torch.equal(ours, theirs) and not torch.equal(ours, old)
    return counted


def layer_cache(pool, **others):
    from sglang.srt.mem_cache.memory_pool import MambaPool

    cache = object.__new__(MambaPool.SpeculativeState)
    vars(cache).update(conv=[pool], **others)
    return cache


@on_the_cpu
@pytest.mark.parametrize(
    ("mode", "tokens", "operator"), [("EXTEND", 14, "prefill"), ("DECODE", 2, "update")]
)
def test_lfm2(one_rank, mode, tokens, operator, calls):
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
    from sglang.srt.model_executor.forward_mode import ForwardMode
    from sglang.srt.models import lfm2

    options = SimpleNamespace(conv_L_cache=3, conv_bias=True, hidden_size=HIDDEN)
    layer, x = randomized(lfm2.Lfm2ShortConv(options, 0)), torch.randn(tokens, HIDDEN)
    pool = torch.randn(SLOTS, HIDDEN, 2)
    metadata = SimpleNamespace(
        layer_cache=layer_cache(pool),
        cache_indices=indices([4, 0]),
        query_start_loc=indices([0, 11, 14]),
        has_initial_state=torch.tensor([True, False]),
    )
    backend = SimpleNamespace(conv_state_metadata=lambda *_: metadata)
    batch = SimpleNamespace(forward_mode=ForwardMode[mode])

    def run():
        with forward_context(ForwardContext(backend)):
            return layer(x, batch)

    assert compare_layer(run, [lfm2, sys.modules[DISPATCHING]], calls, [pool]) == {operator: 1}


@on_the_cpu
@pytest.mark.parametrize("operator", ["update", "tree"])
def test_mamba2(one_rank, mamba, operator, calls, monkeypatch):
    """The recurrence that follows a tree reads the parents that the convolution writes."""
    from sglang.kernels.ops.mamba.triton_ops import ssu_dispatch

    monkeypatch.setattr(ssu_dispatch, "_mamba_ssu_backend", ssu_dispatch.TritonSSUBackend())
    monkeypatch.setattr(torch.cpu, "device", contextlib.nullcontext, raising=False)
    shape = SimpleNamespace(
        num_heads=4,
        head_dim=16,
        ssm_state_size=16,
        conv_kernel=4,
        intermediate_size=64,
        conv_dim=96,
    )
    layer = mamba.MambaMixer2(SimpleNamespace(shape=shape), HIDDEN, True, False)
    randomized(layer).A.abs_().neg_()
    pool, states = torch.randn(SLOTS, 96, 3), torch.randn(SLOTS, 4, 16, 16)
    drafted_states, is_tree = torch.zeros(2, STEPS, 4, 16, 16), operator == "tree"
    windows, parents = torch.zeros(2, STEPS, 96, 3), indices([[9] * STEPS] * 2)
    drafted = {"intermediate_conv_window": [windows], "intermediate_ssm": drafted_states}
    cache = layer_cache(pool, temporal=states, replayssm_cursor=None, **drafted)
    metadata = SimpleNamespace(
        mamba_cache_indices=indices([4, 0]),
        query_start_loc=None,
        num_prefills=0,
        num_prefill_tokens=0,
        num_decodes=2,
        is_target_verify=is_tree,
        draft_token_num=STEPS,
        retrieve_next_token=indices(TREES[0][:2]) if is_tree else None,
        retrieve_next_sibling=indices(TREES[1][:2]) if is_tree else None,
        retrieve_parent_token=parents if is_tree else None,
    )
    x = torch.randn(2 * STEPS if is_tree else 2, HIDDEN)

    def run():
        options = {"layer_cache": cache, "metadata": metadata, "use_triton_causal_conv": True}
        return layer(hidden_states=x, **options)[0]

    written = [pool, windows, parents] if is_tree else [pool]
    assert compare_layer(run, [mamba], calls, written, [states, drafted_states]) == {operator: 1}
