"""`causal_conv1d_cuda`, the pip package's stand-in for the Dao-AILab extension, in each form."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from support import oracle
from support.memory import Memory
from support.oracle import assert_close, assert_same, exact

SOURCE = Path(__file__).parents[2] / "torch-ext/pip/causal_conv1d_cuda.py"
SHAPE, STATES = (2, 8, 20), (2, 8, 3)


@pytest.fixture
def extension(install):
    if not SOURCE.exists():
        pytest.skip("the hub has no such module")
    install()
    return SimpleNamespace(**runpy.run_path(SOURCE))


@pytest.fixture
def memory(device):
    return Memory(device)


def arguments_for(form, memory):
    """Parameters require grad, as they do inside a caller's autograd function."""
    everything = {
        **{name: memory.randn(SHAPE, layout="cl_slice") for name in ("x", "out", "dout", "dx")},
        **{name: memory.randn(STATES) for name in ("initial_states", "final_states_out")},
        **{name: memory.randn(STATES) for name in ("dfinal_states", "dinitial_states")},
        "weight": memory.randn((8, 4)).requires_grad_(),
        "bias": memory.randn((8,)).requires_grad_(),
        "dweight": memory.place(torch.zeros(8, 4), torch.float32),
        "dbias": memory.place(torch.zeros(8), torch.float32),
        "seq_idx": memory.place(torch.arange(40).view(2, 20) // 7, torch.int32),
        "conv_state": memory.randn((3, 8, 5)),
        "cache_seqlens": memory.place([4, 7], torch.int32),
        "conv_state_indices": memory.place([2, 0], torch.int32),
        "return_dinitial_states": True,
        "silu": True,
    }
    return {name: everything[name] for name in form.split()}


def inputs_of(given):
    names = [name for name in ("x", "weight", "bias", "initial_states") if name in given]
    return {name: exact(given[name]).requires_grad_() for name in names}


FWD = [
    "x weight bias silu",
    "x weight bias seq_idx silu",
    "x weight bias seq_idx initial_states final_states_out silu",
    "x weight bias seq_idx initial_states out final_states_out silu",
]
BWD = [
    "x weight bias dout dx silu",
    "x weight bias dout seq_idx dx silu",
    "x weight bias dout seq_idx initial_states dfinal_states dx return_dinitial_states silu",
    "x weight bias dout seq_idx initial_states dfinal_states dx dweight dbias dinitial_states silu",
]
UPDATE = [
    "x conv_state weight bias silu",
    "x conv_state weight bias silu cache_seqlens",
    "x conv_state weight bias silu cache_seqlens conv_state_indices",
    "x conv_state weight bias out silu cache_seqlens conv_state_indices",
]


def each(forms):
    return pytest.mark.parametrize("form", forms, ids=lambda form: len(form.split()))


@each(FWD)
def test_fwd(extension, memory, form):
    given = arguments_for(form, memory)
    want, final = oracle.conv(**inputs_of(given), seq_idx=given.get("seq_idx"), activation="silu")
    out = extension.causal_conv1d_fwd(*given.values())
    assert not out.requires_grad
    assert_close(given.get("out", out), want)
    if "final_states_out" in given:
        assert_same(given["final_states_out"], final)


@each(BWD)
def test_bwd(extension, memory, form):
    given = arguments_for(form, memory)
    inputs = inputs_of(given)
    outputs = oracle.conv(**inputs, seq_idx=given.get("seq_idx"), activation="silu")
    upstream = [exact(given[name]) for name in ("dout", "dfinal_states") if name in given]
    wanted = oracle.gradients(outputs[: len(upstream)], list(inputs.values()), upstream)
    results = extension.causal_conv1d_bwd(*given.values())
    for name, got, want in zip(inputs, results, wanted, strict=True):
        assert got.dtype == given.get(f"d{name}", given[name]).dtype
        assert_close(given.get(f"d{name}", got), want, name)


@each(UPDATE)
def test_update(extension, memory, form):
    given = arguments_for(form, memory)
    want, pool = oracle.update(
        *(exact(given[name]) for name in ("x", "conv_state", "weight", "bias")),
        "silu",
        given.get("cache_seqlens"),
        given.get("conv_state_indices"),
    )
    out = extension.causal_conv1d_update(*given.values())
    assert not out.requires_grad
    assert_close(given.get("out", out), want)
    assert_same(given["conv_state"], pool)


@pytest.mark.parametrize("layout", ["cl", "cf", "cl_odd", "stepped"])
@pytest.mark.parametrize("x_layout", ["cl", "cf"])
def test_the_forward_that_megatron_imports_fills_any_layout(kernel, target, layout, x_layout):
    memory = Memory(target.device)
    given = arguments_for(FWD[-1], memory)
    given |= {"x": memory.randn(SHAPE, layout=x_layout), "out": memory.randn(SHAPE, layout=layout)}
    given["seq_idx"][0, 9] = -1
    memory.remember()
    want, final = oracle.conv(**inputs_of(given), seq_idx=given["seq_idx"], activation="silu")
    assert kernel.cpp_functions._causal_conv1d_fwd_cpp(*given.values()) is None
    assert_close(given["out"], want)
    assert_same(given["final_states_out"], final)
    memory.assert_unchanged(but=[given["out"], given["final_states_out"]])


@pytest.mark.parametrize(
    ("function", "form", "result"),
    [
        ("fwd", FWD[-1], "out"),
        ("update", UPDATE[-1], "out"),
        *(("bwd", BWD[-1], name) for name in ("dx", "dweight", "dbias", "dinitial_states")),
    ],
)
def test_a_wrong_call_writes_nothing(extension, memory, function, form, result):
    function, given = getattr(extension, f"causal_conv1d_{function}"), arguments_for(form, memory)
    with pytest.raises(RuntimeError, match=f"^{result} must have shape"):
        function(*(given | {result: given[result][:1]}).values())
    inside_x = given["x"].as_strided(given[result].shape, given[result].contiguous().stride(), 1)
    if given[result].dtype == inside_x.dtype:
        with pytest.raises(RuntimeError, match=f"^{result} .* overlap x"):
            function(*(given | {result: inside_x}).values())
    with pytest.raises(TypeError, match=f"got {len(given) + 1} arguments"):
        function(*given.values(), None)
    memory.assert_unchanged()
