"""The pip package's plug-ins, on stand-ins for the engines. engines/ has the real ones."""

import functools
import importlib.util
import inspect
import logging
import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
from test_engine_adapters import DISPATCH_STEPS, SGLANG_STEPS, VLLM_STEPS, call_of, check

from support import engine_calls
from support.engine_calls import PREFILL, UPDATE

SOURCE = Path(__file__).parents[2] / "torch-ext/pip/causal_conv1d_plugin.py"
MODULES = {
    "vllm": "vllm.model_executor.layers.mamba.ops.causal_conv1d",
    "sglang": "sglang.kernels.ops.mamba.causal_conv1d_triton",
    "_sglang_dispatch": "sglang.srt.layers.attention.mamba.causal_conv1d",
}
ORIGINALS_RESULT = -1

pytestmark = pytest.mark.skipif(not SOURCE.exists(), reason="the hub has no such module")
each_engine = pytest.mark.parametrize("engine", ["vllm", "sglang"])


def original_like(adapter):
    def original(*arguments, **keywords):
        return ORIGINALS_RESULT

    original.__signature__ = inspect.signature(adapter)
    return original


def bound_functions():
    return [getattr(sys.modules[m], name) for m in MODULES.values() for name in (PREFILL, UPDATE)]


def through_engine(call):
    return getattr(sys.modules[MODULES[call.adapter]], call.function)


@pytest.fixture
def plugin(kernel, install, monkeypatch, caplog):
    """The module, newly loaded and turned on, beside engines that have only their functions."""

    def add_module(name, **attributes):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        vars(sys.modules[name]).update(attributes)

    def register(target, hook, kind):
        path, _, name = target.rpartition(".")
        setattr(sys.modules[path], name, functools.partial(hook, getattr(sys.modules[path], name)))

    for adapter, path in MODULES.items():
        ours = vars(getattr(kernel.engines, adapter))
        add_module(path, **{name: original_like(ours[name]) for name in (PREFILL, UPDATE)})
    add_module("a_layer", renamed=sys.modules[MODULES["vllm"]].causal_conv1d_update)
    add_module("sglang.srt.utils", is_cuda=lambda: True)
    add_module(
        "sglang.srt.plugins.hook_registry",
        HookRegistry=SimpleNamespace(register=register),
        HookType=SimpleNamespace(AROUND="around"),
    )
    monkeypatch.setattr(kernel, "engines", kernel.engines)  # The alias will import it again.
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
    assert (
        sum(old is not new for old, new in zip(before, after)) == {"vllm": 2, "sglang": 4}[engine]
    )
    (record,) = caplog.records
    assert record.name.startswith(f"{engine}.") and " is on: " in record.message


def test_the_line_shows_before_an_engine_has_set_up_logging(plugin, caplog):
    caplog.set_level(logging.WARNING)
    plugin.register_sglang()
    assert " is on: " in caplog.text


def test_vllms_earlier_importers_are_rebound(registered):
    assert sys.modules["a_layer"].renamed is through_engine(VLLM_STEPS[1])
    assert sys.modules["a_layer"].renamed.__wrapped__() == ORIGINALS_RESULT


def test_off_nvidia_sglangs_dispatching_pair_is_left_to_forward(plugin):
    sys.modules["sglang.srt.utils"].is_cuda = lambda: False
    plugin.register_sglang()
    is_hooked = [isinstance(function, functools.partial) for function in bound_functions()]
    assert is_hooked == [False, False, True, True, False, False]


@each_engine
@pytest.mark.parametrize("change", ["keyword", "default", "moved"])
def test_another_version_keeps_all_its_functions(plugin, engine, change, caplog):
    module = sys.modules[MODULES["_sglang_dispatch" if engine == "sglang" else "vllm"]]
    *others, last = module.causal_conv1d_update.__signature__.parameters.values()
    ending = [last.replace(default=7)] if change == "default" else [last, last.replace(name="new")]
    module.causal_conv1d_update.__signature__ = inspect.Signature([*others, *ending])
    before = bound_functions()
    with pytest.MonkeyPatch.context() as patch:
        if change == "moved":
            patch.setitem(sys.modules, module.__name__, None)
        getattr(plugin, f"register_{engine}")()
    assert bound_functions() == before
    (record,) = caplog.records
    assert record.levelname == "WARNING" and f"is off: {module.__name__}." in record.message


FORWARDED = call_of(engine_calls.dispatch_prefill, x="channel_last", lengths=True)


@pytest.mark.parametrize("call", [*VLLM_STEPS, *SGLANG_STEPS, *DISPATCH_STEPS, FORWARDED], ids=str)
def test_a_known_call_is_served(registered, call, caplog):
    arguments = call.arguments("cpu", torch.float32)
    check(call, through_engine(call)(**arguments, unset_option=None), arguments, torch.float32)
    assert not caplog.records


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"new_option": 0}, "keyword new_option"),
        ({"bias": torch.ones(3)}, "bias must"),
        ({"weight": [[1.0]]}, "weight must be a tensor"),
        ({"activation": "gelu"}, "activation must"),
    ],
    ids=["keyword", "shape", "type", "activation"],
)
@pytest.mark.parametrize("call", [*VLLM_STEPS[:2], *SGLANG_STEPS[::2], *DISPATCH_STEPS], ids=str)
def test_another_call_goes_to_the_original_with_one_warning(
    registered, call, changes, reason, caplog
):
    arguments, function = call.arguments("cpu", torch.float32), through_engine(call)
    assert [function(**arguments | changes) for _ in range(2)] == [ORIGINALS_RESULT] * 2
    (record,) = caplog.records
    assert record.levelname == "WARNING" and reason in record.message
    check(call, function(**arguments), arguments, torch.float32)


@pytest.mark.parametrize(
    "changes", [{"new_option": 0}, {"bias": torch.ones(3)}, {"activation": "gelu"}], ids=str
)
@pytest.mark.parametrize("call", [SGLANG_STEPS[0], SGLANG_STEPS[-1], DISPATCH_STEPS[1]], ids=str)
def test_sglangs_hooks_compile_whole(registered, call, changes, caplog):
    torch.compiler.reset()
    function = through_engine(call)
    compiled = torch.compile(lambda given: function(**given), fullgraph=True, backend="aot_eager")
    arguments = call.arguments("cpu", torch.float32)
    assert compiled(arguments | changes) == ORIGINALS_RESULT
    check(call, compiled(arguments), arguments, torch.float32)
    assert caplog.text.count("leaves some calls") == 1
