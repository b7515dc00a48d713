"""The pip package's plug-ins, on stand-ins for the engines. engines/ has the real ones."""

import functools
import importlib.util
import inspect
import logging
import operator
import os
import re
import subprocess
import sys
from inspect import Parameter
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch

from support import engine_calls
from support.engine_calls import PREFILL, SGLANG_STEPS, STEPS, UPDATE, VLLM_STEPS, check

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "torch-ext/pip/causal_conv1d_plugin.py"
MODULES = {
    "vllm": "vllm.model_executor.layers.mamba.ops.causal_conv1d",
    "sglang": "sglang.kernels.ops.mamba.causal_conv1d_triton",
    "_sglang_dispatch": "sglang.srt.layers.attention.mamba.causal_conv1d",
}
PINS = (ROOT / "scripts/requirements/engines.txt").read_text() if SOURCE.exists() else ""
ORIGINALS_RESULT = -1
DECODE, DRAFTS, CHAIN, TREE = *VLLM_STEPS[1:], *SGLANG_STEPS[3:]

pytestmark = pytest.mark.skipif(not SOURCE.exists(), reason="the hub has no such module")
each_engine = pytest.mark.parametrize("engine", ["vllm", "sglang"])


def bound_functions():
    return [vars(sys.modules[m]).get(name) for m in MODULES.values() for name in (PREFILL, UPDATE)]


def through_engine(call):
    return getattr(sys.modules[MODULES[call.adapter]], call.function)


def is_served(call, *by_position, **changes):
    """Whether we take the call, and then get it right. Positions hold the names of arguments."""
    arguments = call.arguments("cpu", torch.bfloat16)
    keywords = {name: value for name, value in arguments.items() if name not in by_position}
    result = through_engine(call)(*map(arguments.get, by_position), **keywords | changes)
    if result is not ORIGINALS_RESULT:
        check(call, result, arguments, torch.bfloat16)
    return result is not ORIGINALS_RESULT


def change_parameters(call, **defaults):
    """Gives the engine's function these parameters, after its others. `...` removes one."""
    function = through_engine(call)
    old = dict(function.__signature__.parameters)
    new = {
        name: Parameter(name, Parameter.KEYWORD_ONLY, default=default)
        for name, default in defaults.items()
    }
    kept = [each for each in (old | new).values() if each.default is not ...]
    function.__signature__ = inspect.Signature(sorted(kept, key=lambda each: each.kind))


@pytest.fixture
def plugin(kernel, install, monkeypatch, caplog):
    """The module, newly loaded and turned on, beside engines that have only their functions.

    Their releases are those that CI installs.
    """

    def add_module(name, **attributes):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        vars(sys.modules[name]).update(attributes)

    def register(target, hook, kind):
        path, _, name = target.rpartition(".")
        setattr(sys.modules[path], name, functools.partial(hook, getattr(sys.modules[path], name)))

    def original_like(adapter):
        def original(*arguments, **keywords):
            return original.body(*arguments, **keywords)

        original.__name__, original.__signature__ = adapter.__name__, inspect.signature(adapter)
        original.body = lambda *_, **__: ORIGINALS_RESULT
        return original

    for engine, version in re.findall(r"(?m)^(vllm|sglang)==(.*)", PINS):
        add_module(engine, __version__=version)
    for adapter, path in MODULES.items():
        ours = getattr(kernel.engines, adapter)
        add_module(path, **{name: original_like(getattr(ours, name)) for name in ours.__all__})
    add_module("a_layer", renamed=sys.modules[MODULES["vllm"]].causal_conv1d_update)
    add_module("sglang.srt.utils", is_cuda=lambda: True)
    add_module(
        "sglang.srt.plugins.hook_registry",
        HookRegistry=SimpleNamespace(register=register),
        HookType=SimpleNamespace(AROUND="around"),
    )
    install()
    monkeypatch.setenv("CAUSAL_CONV1D_PLUGIN", "1")
    caplog.set_level(logging.INFO)
    spec = importlib.util.spec_from_file_location(SOURCE.stem, SOURCE)
    monkeypatch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))
    spec.loader.exec_module(sys.modules[spec.name])
    return sys.modules[spec.name]


@pytest.fixture
def registered(plugin, caplog):
    plugin.register_vllm()
    plugin.register_sglang()
    caplog.clear()


@pytest.mark.parametrize("value", ["", "0"])
def test_it_imports_nothing_until_it_is_turned_on(value):
    script = """
import sys, causal_conv1d_plugin as plugin
plugin.register_vllm(), plugin.register_sglang()
print(*{name.partition(".")[0] for name in set(sys.modules) - before})
"""
    output = subprocess.run(
        [sys.executable, "-B", "-c", f"import sys; before = set(sys.modules){script}"],
        env=os.environ | {"PYTHONPATH": str(SOURCE.parent), "CAUSAL_CONV1D_PLUGIN": value},
        capture_output=True,
        text=True,
    )
    assert output.stderr == ""
    assert set(output.stdout.split()) - sys.stdlib_module_names == {SOURCE.stem}


@each_engine
def test_it_registers_once_logs_one_line_and_leaves_cuda_alone(plugin, engine, caplog, monkeypatch):
    for name in ("_lazy_init", "is_available", "device_count"):
        monkeypatch.setattr(torch.cuda, name, lambda: pytest.fail("it touched CUDA"))
    before, register = bound_functions(), getattr(plugin, f"register_{engine}")
    register()
    after = bound_functions()
    register()
    assert after == bound_functions()
    assert sum(map(operator.is_not, before, after)) == {"vllm": 2, "sglang": 3}[engine]
    (record,) = caplog.records
    assert record.name.startswith(f"{engine}.") and " is on: " in record.message


def test_the_line_shows_before_an_engine_has_set_up_logging(plugin, caplog):
    caplog.set_level(logging.WARNING)
    plugin.register_sglang()
    assert " is on: " in caplog.text


def test_vllms_earlier_importers_are_rebound(registered):
    assert sys.modules["a_layer"].renamed is through_engine(DECODE)
    assert sys.modules["a_layer"].renamed.__wrapped__() == ORIGINALS_RESULT


def test_off_nvidia_sglangs_other_update_is_left_to_forward(plugin):
    sys.modules["sglang.srt.utils"].is_cuda = lambda: False
    plugin.register_sglang()
    is_hooked = [isinstance(function, functools.partial) for function in bound_functions()]
    assert is_hooked == [False, False, True, True, False, False]


@pytest.mark.parametrize("call", [DECODE, STEPS[-1]], ids=str)
@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda call: change_parameters(call, new=Parameter.empty), "parameter new is new"),
        (lambda call: change_parameters(call, weight=...), "parameter weight is gone"),
        (lambda call: change_parameters(call, activation="silu"), "activation has another default"),
        (lambda call: setattr(through_engine(call), "__name__", "on_cpu"), "stands for on_cpu"),
        (lambda call: delattr(sys.modules[MODULES[call.adapter]], UPDATE), "has no attribute"),
    ],
    ids=["required", "gone", "default", "replaced", "moved"],
)
def test_a_release_that_does_not_fit_keeps_all_its_functions(plugin, call, change, reason, caplog):
    change(call)
    before, engine = bound_functions(), MODULES[call.adapter].partition(".")[0]
    getattr(plugin, f"register_{engine}")()
    assert bound_functions() == before
    (record,) = caplog.records
    assert record.levelname == "WARNING" and reason in record.message
    assert f"is off: {MODULES[call.adapter]}.{UPDATE} in {engine} " in record.message
    assert sys.modules[engine].__version__ in record.message


def test_arguments_are_bound_by_the_engines_names(plugin):
    """In this release `bias` is keyword-only, and there are two new options."""
    change_parameters(DECODE, bias=None, tuned=False, scale=None)
    plugin.register_vllm()
    by_position = "x", "conv_state", "weight", "activation"
    assert is_served(DECODE, *by_position) and is_served(DECODE, tuned=False, enable_pdl=True)
    assert not is_served(DECODE, tuned=True) and not is_served(DECODE, scale=torch.ones(2))
    assert not is_served(DECODE, misspelt=None)
    assert not is_served(DECODE, "x", x=DECODE.arguments("cpu", torch.bfloat16)["x"])
    arguments = DECODE.arguments("cpu", torch.bfloat16)
    surplus = *map(arguments.get, (*by_position, "conv_state_indices")), *[None] * 8
    assert through_engine(DECODE)(*surplus) == ORIGINALS_RESULT


def test_an_option_that_an_older_release_swallows_is_not_applied(plugin):
    plain, split = SGLANG_STEPS[:2]
    change_parameters(split, output_split_size=...)
    plugin.register_sglang()
    assert is_served(plain, output_split_size=None) and not is_served(split)


@pytest.mark.parametrize(
    ("call", "wins"),
    [
        *((call, call is not CHAIN) for call in STEPS),
        (engine_calls.vllm_prefill(pool="channel_first", spare=2), True),
        (engine_calls.vllm_decode(pool="channel_first"), True),
        (engine_calls.vllm_decode(pool="channel_first", spare=2), False),
        (engine_calls.vllm_drafts(pool="channel_first"), False),
        (engine_calls.vllm_decode(pool_dtype=torch.float32), True),
        (engine_calls.vllm_drafts(pool_dtype=torch.float32), False),
        (engine_calls.vllm_drafts(pool_dtype=torch.float16), False),
        (engine_calls.sglang_prefill(pool_dtype=torch.float16), True),
        (engine_calls.sglang_decode(pool_dtype=torch.float16), False),
        (engine_calls.sglang_decode(accepted=True), False),
        (engine_calls.sglang_verify(windows="cl"), False),
        (engine_calls.sglang_verify(tree=True, pool_dtype=torch.float16), False),
    ],
    ids=str,
)
def test_only_a_call_that_would_lose_stays_with_the_engine(registered, call, wins, caplog):
    assert is_served(call) == wins and not caplog.records


@pytest.mark.parametrize("call", [DRAFTS, TREE], ids=str)
def test_float32_drafts_stay_with_the_engine(registered, call):
    assert through_engine(call)(**call.arguments("cpu", torch.float32)) == ORIGINALS_RESULT


@pytest.mark.parametrize(
    ("card", "aiter"), [("gfx950:xnack-", "1"), ("gfx950", "0"), ("gfx942", "1")]
)
def test_amds_own_prefill_stays(registered, card, aiter, monkeypatch):
    monkeypatch.setenv("SGLANG_USE_AITER", aiter)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    properties = SimpleNamespace(gcnArchName=card)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    assert is_served(SGLANG_STEPS[0]) == (aiter == "0" or card == "gfx942")


REFUSED = {
    "argument new_option": {"new_option": 0},
    "bias must have": {"bias": torch.ones(3)},
    "bias must be a tensor": {"bias": [1.0]},
    "activation must": {"activation": "gelu"},
    "no native library": {"x": torch.ones(2, 2, device="meta")},
}


@pytest.mark.parametrize("reason", REFUSED)
@pytest.mark.parametrize("call", [*VLLM_STEPS[:2], *SGLANG_STEPS[::2], STEPS[-1]], ids=str)
def test_a_refused_call_goes_to_the_original_with_one_warning(registered, call, reason, caplog):
    assert not any(is_served(call, **REFUSED[reason]) for _ in range(2)) and is_served(call)
    (record,) = caplog.records
    assert record.levelname == "WARNING" and reason in record.message


def compiled(call):
    torch.compiler.reset()
    function = through_engine(call)
    return torch.compile(lambda given: function(**given), fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("reason", [each for each in REFUSED if each != "bias must be a tensor"])
@pytest.mark.parametrize("call", [SGLANG_STEPS[0], TREE, STEPS[-1]], ids=str)
def test_sglangs_hooks_compile_whole(registered, call, reason, caplog):
    function, arguments = compiled(call), call.arguments("cpu", torch.bfloat16)
    assert function(arguments | REFUSED[reason]) == ORIGINALS_RESULT
    check(call, function(arguments), arguments, torch.bfloat16)
    assert caplog.text.count("leaves some calls") == 1


@pytest.fixture
def untested(plugin, kernel):
    """Registers in a later release, whose function for `call` edits its arguments by `meaning`.

    An original does our work for the comparison, which alone has 64 channels.
    """

    def register(call, **meaning):
        def body(adapter, edits, **given):
            if given["weight"].shape[0] != 64:
                return ORIGINALS_RESULT
            return adapter(**given | {n: edits[n](given[n]) for n in edits if n in given})

        for each in STEPS:
            edits = meaning if each[:2] == call[:2] else {}
            through_engine(each).body = functools.partial(body, each.ours(kernel), edits)
        engine = MODULES[call.adapter].partition(".")[0]
        sys.modules[engine].__version__ = "99.0"
        getattr(plugin, f"register_{engine}")()

    return register


@pytest.mark.parametrize("call", [DECODE, TREE], ids=str)
def test_an_untested_release_is_served_after_one_comparison(untested, call, caplog):
    change_parameters(call, harmless=None)
    untested(call)
    seed = torch.get_rng_state()
    assert is_served(call) and is_served(call) and torch.equal(seed, torch.get_rng_state())
    waiting, on = caplog.messages
    assert "is untested with" in waiting and " is on: " in on and "99.0" in on


@pytest.mark.parametrize(
    ("call", "name", "edit"),
    [
        (VLLM_STEPS[0], "has_initial_state", torch.ones_like),
        (VLLM_STEPS[0], "cache_indices", lambda slots: slots.where(slots > 0, 7)),
        (DECODE, "x", torch.clone),
        (DECODE, "activation", lambda _: None),
        (DRAFTS, "num_accepted_tokens", lambda counts: counts + 1),
        (DRAFTS, "query_start_loc", lambda _: 1 / 0),
        (SGLANG_STEPS[0], "has_initial_state", torch.zeros_like),
        (TREE, "retrieve_next_sibling", lambda links: links.clamp(max=-1)),
        (TREE, "intermediate_state_indices", lambda rows: rows + 1),
        (STEPS[-1], "weight", lambda weight: weight.flip(1)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_changed_meaning_leaves_every_call_to_the_engine(untested, call, name, edit, caplog):
    untested(call, **{name: edit})
    steps = VLLM_STEPS if call.adapter == "vllm" else STEPS[len(VLLM_STEPS) :]
    assert not any(map(is_served, steps))
    _, off = caplog.messages
    assert f"is off: {MODULES[call.adapter]}.{call.function} in " in off


def test_a_traced_call_does_not_start_the_comparison(untested, caplog):
    untested(TREE)
    function, arguments = compiled(TREE), TREE.arguments("cpu", torch.bfloat16)
    assert function(arguments) == ORIGINALS_RESULT and len(caplog.records) == 1
    assert is_served(TREE)
    check(TREE, function(arguments), arguments, torch.bfloat16)


@pytest.mark.gpu
def test_a_captured_call_does_not_start_the_comparison(untested, caplog):
    untested(DECODE)
    function, arguments = through_engine(DECODE), DECODE.arguments("cuda", torch.bfloat16)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        assert function(**arguments) == ORIGINALS_RESULT and len(caplog.records) == 1
    check(DECODE, function(**arguments), arguments, torch.bfloat16)
