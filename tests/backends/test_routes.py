"""Which GPU kernels serve which calls, and `routes`, which shows and forces them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from kernels import get_local_kernel

from support import oracle
from support.cases import LARGE_PLANS, Case, Conv, Prefill, Update
from support.draft_cases import Draft, LinkedDraft
from support.fusions import PASSES, are_fused
from support.real_calls import REAL_CALLS
from support.table import CARRIED, GROUPS

pytestmark = pytest.mark.own_plans

ROOT = Path(__file__).parents[2]
CARDS = {
    "H100": {"capability": 90, "sm_count": 132, "bytes_per_sm_cycle": 12},
    "A100": {"capability": 80, "sm_count": 108, "bytes_per_sm_cycle": 13},
    "T4": {"capability": 75, "sm_count": 40, "bytes_per_sm_cycle": 5},
    "MI300X": {"family": "cdna", "sm_count": 304, "bytes_per_sm_cycle": 0},
    "RX 7900": {"family": "rdna", "sm_count": 48, "bytes_per_sm_cycle": 0},
}


@pytest.fixture(scope="module")
def planner():
    """A build that plans calls on CPU tensors and launches nothing, so any size takes no time."""
    if not (ROOT / "tools").is_dir():
        pytest.skip("needs the sources")
    (ROOT / ".build").mkdir(exist_ok=True)
    with FileLock(ROOT / ".build/planner.lock"):  # Each of pytest's workers gets here.
        subprocess.run([sys.executable, "-m", "tools.planner"], cwd=ROOT, check=True)
        return get_local_kernel(ROOT / ".build/planner", backend="cpu")


def launches_of(kernel, device, call, /, **settings):
    """`call` takes the kernel, or is a case."""
    with kernel.routes.forced(device, **settings), kernel.routes.record(device) as launches:
        call.check(kernel, device) if isinstance(call, Case) else call(kernel)
    return launches


@pytest.mark.parametrize("name", REAL_CALLS)
def test_a_real_call_keeps_its_route(planner, name):
    call, *expected = REAL_CALLS[name]
    launches = launches_of(planner, "cpu", call, **CARDS["H100"])
    assert [launch.kernel for launch in launches] == [name for name, _ in expected]
    for launch, (_, keys) in zip(launches, expected, strict=True):
        assert {key: launch.keys[key] for key in keys} == keys


@pytest.mark.parametrize("card", CARDS)
def test_no_real_call_falls_to_a_general_kernel_or_is_composed(planner, card):
    for name, (call, *_) in REAL_CALLS.items():
        launches = launches_of(planner, "cpu", call, **CARDS[card])
        unwanted = "gener|staged"
        if CARDS[card].get("capability", 0) < 80:  # Only tensor cores would keep Hyena off those.
            unwanted = "tensor_core" if name.startswith("Hyena") else f"{unwanted}|tensor_core"
        assert not [each for each in launches if re.match(unwanted, each.kernel)], name
        assert not name.startswith("fused") or are_fused(launches), name


def test_a_b200_is_planned_as_hopper_and_a_card_with_less_room_is_not(planner):
    x, weight = torch.empty(1, 64, 32768), torch.empty(64, 4)

    def backward_blocks(capability):
        out = planner.causal_conv1d_fn(x.requires_grad_(), weight)
        settings = CARDS["H100"] | {"capability": capability}
        return launches_of(planner, "cpu", lambda _: out.backward(x), **settings)[0].blocks

    assert backward_blocks(90) == backward_blocks(100) != backward_blocks(120)


def compiled_instantiations(kernel):
    """From the library's symbols: each kernel's name, dtype if it has one, and other keys."""
    dtypes = {"float": "float32", "__half": "float16", "__nv_bfloat16": "bfloat16"}
    (library,) = Path(kernel.__path__[0]).glob("*.so")
    symbols = subprocess.run(["nm", "-C", library], capture_output=True, text=True, check=True)
    name_and_keys = r"namespace\)::(\w+)_kernel(?:<(?:[^<]*TraitsOf<)?(.*?)(?:> )?>)?\("
    for name, keys in re.findall(name_and_keys, symbols.stdout):
        words = re.sub(r"\(.*?\)", "", keys).replace("true", "1").replace("false", "0").split(", ")
        yield name, dtypes.get(words[0]), tuple(int(word) for word in words if word.isdigit())


@pytest.fixture
def launches_in(monkeypatch):
    """A function that gives a case's launches on an H100. test_cases.py checks its results."""
    monkeypatch.setattr(oracle, "_assert_all", lambda *_: None)

    def run(kernel, case):
        settings = CARDS["H100"] | (LARGE_PLANS if case.stands_in_for_large else {})
        return launches_of(kernel, "cpu", case, **settings)

    return run


def test_the_case_table_gives_each_kernel_of_a_pool_an_out_unlike_x(planner, launches_in):
    unlike = [case for case in GROUPS["given_outputs"] if case.out not in (None, case.layout)]
    reached = {launch.kernel for case in unlike for launch in launches_in(planner, case)}
    forwards = "channel_last_fast", "channel_last", "channel_first", "staged", "generic"
    assert reached >= {"fast_decode", "general_decode", *(f"{name}_forward" for name in forwards)}


def test_other_activations_reach_all_the_general_kernels_and_no_other(planner, launches_in):
    launches = [each for case in GROUPS["other_activations"] for each in launches_in(planner, case)]
    main = {each.kernel for each in launches if each.kernel.endswith(PASSES)}
    passes = {f"{name}_{way}" for name in ("staged", "generic") for way in ("forward", "backward")}
    assert main == {"general_decode", "general_draft", *passes}


@pytest.mark.skipif("HOST_EMULATOR" not in os.environ, reason="needs the emulator's symbols")
def test_the_case_table_reaches_every_instantiation(kernel, gpu, launches_in, monkeypatch):
    monkeypatch.setenv("EMULATOR_SKIPS_KERNELS", "1")
    reached = set()
    for case in (case for group in GROUPS.values() for case in group):
        for launch in launches_in(kernel, case):
            keys = tuple(launch.keys.values())
            reached |= {(launch.kernel, launch.dtype, keys), (launch.kernel, None, keys)}
    compiled = set(compiled_instantiations(kernel))
    assert {name for name, *_ in compiled} == {name for name, *_ in reached}
    assert not sorted(compiled - reached, key=str)


FORCED = [
    ("channel_last", Conv((2, 8, 70), "cl")),
    ("channel_last", Conv((2, 8, 70), "cf", ids="padded", **CARRIED)),
    ("channel_last", Update((3, 8, 2), slots=(2, -1, 0), ring=(1, 5, -2), spare_columns=3)),
    ("channel_first", Conv((2, 8, 3), "cf", **CARRIED)),
    ("channel_first_wide", Conv((2, 8, 3), "cf", width=1)),
    ("staged", Conv((2, 8, 70), "cf")),
    ("staged", Conv((1, 8, 20), "cf", lengths=(3, 0, 1, 12), **CARRIED)),
    ("generic", Conv((2, 8, 70), "cl", **CARRIED)),
    ("generic", Prefill((1, 8, 20), lengths=(3, 0, 12), slots=(1, 2, 0), resumed=(1, 0, 0))),
    ("general_decode", Update((3, 8), "cf", spare_columns=1, state_layout="cf")),
    ("general_decode", Update((3, 8, 3), slots=(2, 0, 1), pad_slot_id=0, out="x")),
    ("general_draft", Draft((2, 8, 4), spare_columns=3, rejected=(3, 1), tree="random")),
    ("general_draft", LinkedDraft((2, 8, 5), tree="random", windows="cf")),
]


@pytest.mark.parametrize(("longest", "name"), [(128, "fast_draft"), (129, "general_draft")])
def test_the_windows_bound_a_ragged_tree(kernel, gpu, longest, name):
    case = Draft((1, 4, longest + 70), lengths=(longest, 70), tree="deep", windows="cf")
    assert [each.kernel for each in launches_of(kernel, gpu, case)] == [name]


@pytest.mark.parametrize(("name", "case"), FORCED, ids=str)
def test_a_forced_kernel_runs_and_is_right(kernel, gpu, name, case):
    launches = launches_of(kernel, gpu, case, kernel=name)
    passes = ["_forward", "_backward"] if isinstance(case, Conv) else ["_forward"]
    wanted = [name] if name.endswith(("decode", "draft")) else [name + suffix for suffix in passes]
    assert [each.kernel for each in launches if each.kernel.startswith(name)] == wanted


@pytest.mark.parametrize("card", ["T4", "MI300X", "RX 7900"])
@pytest.mark.parametrize("sm_count", [1, 304])
def test_another_cards_plans_are_right(kernel, gpu, card, sm_count):
    with kernel.routes.forced(gpu, **CARDS[card] | {"sm_count": sm_count}):
        for layout, ids in (("cl", None), ("cl", "rare"), ("cf", None)):
            Conv((2, 72, 200), layout, ids=ids).check(kernel, gpu)


def test_an_option_that_a_kernel_does_not_declare_goes_elsewhere(kernel, gpu):
    case = Conv((2, 8, 70), "cl", dilation=2)
    assert launches_of(kernel, gpu, case)[0].kernel == "channel_last_forward"
    with pytest.raises(RuntimeError, match=r"channel_last_fast.*cannot serve"):
        launches_of(kernel, gpu, case, kernel="channel_last_fast")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"colour": 3}, "no setting named colour"),
        ({"kernel": "fastest"}, "'fastest' is unknown"),
        ({"family": "volta"}, "family must be"),
        ({"sm_count": 0}, "sm_count must be"),
        ({"backward_steps": 20}, "backward_steps must be a multiple of 8"),
        ({"fill_threads": "1.5"}, "fill_threads must be"),
    ],
)
def test_a_wrong_setting_raises_before_anything_is_written(kernel, gpu, settings, message):
    x, pool, weight = (torch.rand(shape, device=gpu) for shape in ((2, 8), (2, 8, 3), (8, 4)))
    before = pool.clone()
    with kernel.routes.forced(gpu, **settings), pytest.raises(RuntimeError, match=message):
        kernel.causal_conv1d_update(x, pool, weight)
    assert torch.equal(pool, before)
    kernel.causal_conv1d_update(x, pool, weight)
    assert torch.equal(pool[..., -1], x)


def test_recordings_nest(kernel, gpu):
    x, weight = torch.ones(1, 8, 32, device=gpu), torch.ones(8, 4, device=gpu)
    kernel.causal_conv1d_fn(x, weight)
    with kernel.routes.record(gpu) as outer:
        kernel.causal_conv1d_fn(x, weight)
        with kernel.routes.record(gpu) as inner:
            kernel.causal_conv1d_update(x[..., 0], x[..., :3].clone(), weight)
    assert [launch.kernel for launch in outer] == ["channel_first_forward", "general_decode"]
    assert inner == outer[1:]


def test_a_grid_that_hip_would_cut_short_goes_to_a_kernel_with_a_smaller_one(planner):
    x = torch.empty(2**26, 1, 4, dtype=torch.bfloat16)
    with planner.routes.forced("cpu", **CARDS["MI300X"]), planner.routes.record("cpu") as launches:
        planner.causal_conv1d_fn(x, torch.empty(1, 9))
    assert [launch.kernel for launch in launches] == ["generic_forward"]


def test_a_grid_that_hip_would_cut_short_is_refused(planner):
    """HIP allows fewer than 2^32 threads, and this call takes one for each (batch, channel)."""
    x = torch.zeros(1, 1, dtype=torch.bfloat16).expand(1, 2**16)
    cu_seqlens = torch.zeros(2**16 + 1, dtype=torch.int32)
    is_refused = pytest.raises(RuntimeError, match="x is too large")
    with planner.routes.forced("cpu", **CARDS["MI300X"]), is_refused:
        planner.causal_conv1d_varlen_states(x, cu_seqlens, 1)


def test_the_cpu_backend_has_no_routes(kernel):
    if kernel.backend_for("cpu") != "cpu":
        with pytest.raises(RuntimeError, match="has no native routes"), kernel.routes.record("cpu"):
            pass
    else:
        with kernel.routes.record("cpu") as launches:
            kernel.causal_conv1d_fn(torch.ones(1, 2, 5), torch.ones(2, 3))
        assert launches == []
