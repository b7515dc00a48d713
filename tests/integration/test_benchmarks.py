"""The benchmarks compare like with like, and keep what they measure. They run here on the CPU."""

import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from kernels._internals import cli

from benchmarks import __main__ as command
from benchmarks import harness, timing
from benchmarks.harness import Bench, Case, Suite
from benchmarks.rows import BASELINE, OURS
from benchmarks.suites import SUITES, convolution, cpu, engines, fusions, models
from benchmarks.workload import cases_of


@pytest.fixture
def bench(kernel, monkeypatch):
    """Each timer calls once, and then reads a clock that is fixed."""

    def timer(calls):
        result = calls[0]()
        return lambda: result if isinstance(result, float) else 1.0

    monkeypatch.setattr(harness, "get_kernel", lambda *_, **__: kernel)
    monkeypatch.setattr(timing, "cpu_timer", timer)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    convolution.compiled.cache_clear()
    return Bench("cpu")


def contenders_of(cases, bench):
    """Those that ran, for each pass. All must agree with ours."""
    rows = [harness.measure(case, bench) for case in cases]
    assert bench.faults == []
    return {row.which: set(row.times) - {OURS} for row in rows}


def shrunk(workloads, name):
    (workload,) = (each for each in workloads if each.name == name)
    workload = replace(workload, channels=512, pitch=0, length=min(workload.length, 12))
    return replace(workload, lengths=(5, 1, 6) if workload.lengths else ())


@pytest.mark.parametrize("name", ["gated, seq_idx", "residual", "split, cu_seqlens"])
def test_training_blocks_agree(bench, monkeypatch, name):
    monkeypatch.setattr(fusions, "TRAINING", [shrunk(fusions.TRAINING, name)])
    peers = {"unfused", "unfused-compiled", "torch.compile"}
    assert contenders_of(fusions.training(bench), bench) == {"forward": peers, "step": peers}


def test_serving_blocks_agree(bench, monkeypatch):
    names = "split prefill, vLLM's pool/mixed", "gated decode, SGLang's pool/16"
    monkeypatch.setattr(fusions, "SERVING", [shrunk(fusions.SERVING, name) for name in names])
    peers = {"unfused", "unfused-compiled"}
    assert contenders_of(fusions.serving(bench), bench) == {"prefill": peers, "update": peers}


def test_the_peers_of_the_bare_convolution_agree(bench):
    workloads = [shrunk(convolution.MODELS, name) for name in ("odd-2047", "decode/1")]
    peers = {"eager": cpu.eager, "torch.compile": cpu.torch_compile}
    found = contenders_of(cases_of(workloads, peers, agree=harness.results_agree), bench)
    assert found == {key: set(peers) for key in ["forward", "backward", "update"]}


def test_models_run_with_and_without_the_kernel(bench, monkeypatch):
    """A contender fails if PyTorch's convolution runs, or for the stock one if it doesn't."""
    tiny = {name: model._replace(width=64) for name, model in models.MODELS.items()}
    for name, audio in {"w2v-BERT": (8, 160), "VibeVoice": (1, 3200)}.items():
        tiny[name] = tiny[name]._replace(audio=audio)
    for name, value in {"MODELS": tiny, "SHAPES": {"cpu": (1, 8)}, "DECODE_STEPS": 1}.items():
        monkeypatch.setattr(models, name, value)
    monkeypatch.setattr(timing, "medians", partial(timing.medians, samples=1))
    found = contenders_of(models.cases(bench), bench)
    found |= contenders_of(models.cases(bench, encoders=True), bench)
    assert found == {key: {"stock"} for key in [*models.EARLIER_TURNS, "forward"]}


def test_an_engine_needs_equal_states_and_close_outputs(bench, kernel, monkeypatch):
    monkeypatch.setattr(engines, "LAYER", replace(engines.LAYER, channels=16, pitch=24))
    for call in engines.CALLS:
        call = call._replace(lengths=tuple(min(length, 20) for length in call.lengths[-5:]))
        ours = partial(engines.adapter, call, kernel)

        def negates(arguments, ours=ours):
            return lambda: -ours(arguments)()

        def keeps_the_pool(arguments, ours=ours):
            states = {name: arguments[name].clone() for name in engines.STATES if name in arguments}
            return ours(arguments | states)

        outcome = partial(bench.outcome, Case("", "", call.draw, None, {}))
        verdicts = [
            engines.agree(outcome(each), outcome(ours)) for each in (ours, negates, keeps_the_pool)
        ]
        assert verdicts == [True, False, False], call


def test_a_run_replaces_its_suites_and_lists_its_faults(bench, monkeypatch, tmp_path):
    """The calls return their times. The baseline is a stand-in that always takes 100 µs."""

    def case(name, time, **options):
        def ours(build, _):
            return lambda: 100.0 if build == BASELINE else time + 0

        ways = {"peer": lambda _: lambda: 300.0, "peer (tuned)": lambda _: lambda: 200.0}
        return Case(name, "forward", list, ours, ways, **options)

    def run(name, *cases):
        monkeypatch.setitem(SUITES, name, Suite(lambda _: cases, device="cpu"))
        options = ["--baseline", "old", "--out", str(tmp_path), "--commit", name]
        monkeypatch.setattr(sys, "argv", ["benchmarks", name, *options])
        command.main()

    monkeypatch.setattr(harness, "get_local_kernel", lambda *_, **__: BASELINE)
    run("kept", case("level", 101.0))
    run("replaced", case("earlier", 1.0))
    with pytest.raises(SystemExit) as exit:
        differs = case("differs", 1.0, agree=lambda got, _: got.results != 200)
        run("replaced", case("broken", None), differs, case("slow", 103.0))
    assert [line.split(":")[1] for line in exit.value.code.strip().splitlines()] == [
        " broken forward failed",
        " peer (tuned) gives other results on differs forward",
        " slow forward is 3.0% slower than the baseline",
    ]
    (path,) = Path(tmp_path).iterdir()
    stored = json.loads(path.read_text())
    kept, replaced = stored["suites"].values()
    assert stored["card"] == harness.card_name("cpu")
    assert (kept["commit"], kept["torch"]) == ("kept", torch.__version__)
    assert kept["rows"] == [
        {"name": "level", "which": "forward", "times": {OURS: 101, "peer": 200}}
    ]
    assert [row["name"] for row in replaced["rows"]] == ["differs", "slow"]


def test_the_hubs_command_verifies_every_workload(kernel, tmp_path, monkeypatch):
    (tmp_path / "build").symlink_to(Path(kernel.__file__).parents[1])
    (tmp_path / "benchmarks").symlink_to(Path(__file__).parents[2] / "benchmarks")
    options = ["--iterations", "2", "--warmup", "0", "--output", tmp_path / "results.json"]
    monkeypatch.setattr("sys.argv", ["kernels", "benchmark", *map(str, [tmp_path, *options])])
    cli.main()
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    verified = {result["workload"] for result in results if result["verified"]}
    names = ("base", "large", "xlarge", "prefill", "decode", "gated", "residual", "split")
    assert verified == {f"CausalConv1d.{name}" for name in names}
