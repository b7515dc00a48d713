"""`cpp_functions`, and `causal_conv1d_cuda`, which stands in for the Dao-AILab extension."""

import runpy
from itertools import product
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

from support import oracle
from support.cases import for_oracle, learned
from support.memory import poisoned_allocations
from support.oracle import assert_close, assert_same

SOURCE = Path(__file__).parents[2] / "torch-ext/pip/causal_conv1d_cuda.py"
SHAPE, STATES = (2, 16, 40), (2, 16, 3)
# The arguments of each form of the extension. `cpp_functions` has the last two.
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
FORMS = {"fwd": FWD, "bwd": BWD, "update": UPDATE}
GRADIENTS = "dx", "dweight", "dbias", "dinitial_states"


@pytest.fixture
def extension(install):
    if not SOURCE.exists():
        pytest.skip("the hub has no such module")
    install()
    return runpy.run_path(SOURCE)


def arguments_for(form, memory, layout="cl_slice", result_layout="cl_slice", **changes):
    """Parameters require grad, as they do inside a caller's autograd function."""
    everything = {
        **{name: memory.randn(SHAPE, layout=layout) for name in ("x", "dout")},
        **{name: memory.randn(SHAPE, layout=result_layout) for name in ("out", "dx")},
        **{name: memory.randn(STATES) for name in ("initial_states", "dfinal_states")},
        "final_states_out": memory.randn(STATES, layout=result_layout),
        "dinitial_states": memory.randn(STATES),
        "weight": memory.randn((16, 4), changes.get("dtype", torch.bfloat16)).requires_grad_(),
        "bias": memory.randn((16,), torch.float16).requires_grad_(),
        "dweight": memory.place(torch.zeros(16, 4), torch.float32),
        "dbias": memory.place(torch.zeros(16), torch.float32),
        "seq_idx": memory.place(torch.arange(9, 89).view(2, 40) // 9 % 4 - 1, torch.int32),
        "conv_state": memory.randn((3, 16, 5)),
        "cache_seqlens": memory.place([4, 7], torch.int32),
        "conv_state_indices": memory.place([2, -1], torch.int32),
        "return_dinitial_states": True,
        "silu": True,
    }
    return {name: (everything | changes)[name] for name in form.split()}


def expected(kind, arguments):
    """Each result by its name, be it returned or filled."""
    given = for_oracle({name: value for name, value in arguments.items() if value is not None})
    activation = "silu" if given["silu"] else None
    if kind == "update":
        tensors = map(given.get, ("x", "conv_state", "weight", "bias"))
        indices = map(given.get, ("cache_seqlens", "conv_state_indices"))
        return dict(zip(("out", "conv_state"), oracle.update(*tensors, activation, *indices)))
    if given.get("return_dinitial_states") or "dinitial_states" in given:
        given.setdefault("initial_states", torch.zeros(STATES, dtype=torch.float64))
    leaves = learned(given)
    results = oracle.conv(**leaves, seq_idx=given.get("seq_idx"), activation=activation)
    if kind == "fwd":
        return dict(zip(["out", *given.keys() & {"final_states_out"}], results))
    upstream = [given[name] for name in ("dout", "dfinal_states") if name in given]
    gradients = oracle.gradients(results[: len(upstream)], list(leaves.values()), upstream)
    return {f"d{name}": gradient for name, gradient in zip(leaves, gradients)}


def check(kind, function, memory, given):
    wanted = expected(kind, given)
    filled = {name: given[name] for name in wanted if given.get(name) is not None}
    with poisoned_allocations(memory.device):
        result = function(*given.values())
    names = GRADIENTS[: 3 + ("initial_states" in given)] if kind == "bwd" else ["out"]
    returned = () if result is None else zip(names, tree_leaves(result), strict=True)
    returned = {name: tensor for name, tensor in returned if tensor is not None}
    assert all(returned[name] is filled[name] for name in returned.keys() & filled)
    assert returned.keys() | filled == wanted.keys()
    for name, got in (returned | filled).items():
        like = given.get(name[1:]) if name in GRADIENTS else None
        assert name in filled or got.dtype == (given["x"] if like is None else like).dtype
        (assert_close if name in (*GRADIENTS, "out") else assert_same)(got, wanted[name], name)
    memory.assert_unchanged(but=list(filled.values()))
    return result


@pytest.mark.parametrize(("kind", "index"), list(product(FORMS, range(4))))
def test_each_form_of_the_extension(extension, memory, kind, index):
    given = arguments_for(FORMS[kind][index], memory)
    results = check(kind, extension[f"causal_conv1d_{kind}"], memory, given)
    assert not any(result.requires_grad for result in tree_leaves(results))


ABSENT = dict.fromkeys(["bias", "seq_idx", "initial_states", "dx", "final_states_out"])
LAYOUTS = product(["cf", "cl"], ["cf", "cf_slice", "cf_offset", "cl", "cl_odd", "stepped"])


@pytest.mark.kernels_ci
@pytest.mark.parametrize("kind", FORMS)
@pytest.mark.parametrize(
    "options",
    [
        *({"layout": layout, "result_layout": other} for layout, other in LAYOUTS),
        {"silu": False, "dtype": torch.float32},
        ABSENT,
        ABSENT | {"return_dinitial_states": False, "layout": "cf"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_cpp_functions(kernel, memory, kind, options):
    """megatron-core imports the second of each pair, which fills its results."""
    returns = getattr(kernel.cpp_functions, f"causal_conv1d_{kind}_function")
    check(kind, returns, memory, arguments_for(FORMS[kind][2], memory, **options))
    memory.remember()  # with what the first call wrote
    if "bias" not in options:
        fills = getattr(kernel.cpp_functions, f"_causal_conv1d_{kind}_cpp")
        assert check(kind, fills, memory, arguments_for(FORMS[kind][3], memory, **options)) is None


@pytest.mark.parametrize(
    ("kind", "result"), [("fwd", "out"), ("update", "out"), *product(["bwd"], GRADIENTS)]
)
def test_a_wrong_call_writes_nothing(extension, memory, kind, result):
    function, given = extension[f"causal_conv1d_{kind}"], arguments_for(FORMS[kind][-1], memory)
    with pytest.raises(RuntimeError, match=f"^{result} must have shape"):
        function(*(given | {result: given[result][:1]}).values())
    inside_x = given["x"].as_strided(given[result].shape, given[result].contiguous().stride(), 1)
    if given[result].dtype == inside_x.dtype:
        with pytest.raises(RuntimeError, match=f"^{result} .* overlap x"):
            function(*(given | {result: inside_x}).values())
    with pytest.raises(TypeError, match=f"got {len(given) + 1} arguments"):
        function(*given.values(), None)
    memory.assert_unchanged()
