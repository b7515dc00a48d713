"""The serving benchmark makes the calls that it says. Its timing needs a GPU."""

import dataclasses
import functools
import importlib
import sys
from pathlib import Path

import pytest
import torch

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def compare(kernel, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("compare_engines")


def shrunk(step):
    lengths = tuple(min(length, 20) for length in step.lengths[-5:])
    return dataclasses.replace(step, lengths=lengths, channels=16, pitch=24)


def test_agreement_needs_equal_states_and_close_outputs(compare):
    for step in map(shrunk, compare.STEPS + compare.CHAINS):
        ours, draw = compare.adapter(step), functools.partial(step.draw, "cpu", 0)

        def negates(ours=ours, **arguments):
            return -ours(**arguments)

        def keeps_the_pool(ours=ours, **arguments):
            states = {name: arguments[name].clone() for name in compare.STATES if name in arguments}
            return ours(**arguments | states)

        results = [compare.does_the_same(ours, f, draw) for f in (ours, negates, keeps_the_pool)]
        assert results == [True, False, False], step.name


def test_the_report(compare, monkeypatch, capsys):
    """On the CPU, with a clock that makes each engine twice as slow as its adapter."""

    def timer(calls):
        calls[0]()
        return lambda: 2.0 if calls[0].func.__name__ == "slower" else 1.0

    def ways(step, _):
        def slower(**arguments):
            return compare.adapter(step)(**arguments)

        return [slower]

    draw, record = compare.Step.draw, compare.launches_of
    monkeypatch.setattr(compare.Step, "draw", lambda step, _, seed: draw(step, "cpu", seed))
    replacements = {
        "STEPS": [shrunk(step) for step in compare.STEPS],
        "CHAINS": [shrunk(step) for step in compare.CHAINS],
        "WAYS": dict.fromkeys(compare.WAYS, ways),
        "find_spec": lambda name: True,
        "bandwidth": lambda: 1e6,
        "copies_past_cache": lambda _: 2,
        "device_timer": timer,
        "host_timer": timer,
        "launches_of": lambda step, _: record(step, "cpu"),
    }
    for name, value in replacements.items():
        monkeypatch.setattr(compare, name, value)
    compare.load_kernel()
    for name in ("is_available", "Stream", "set_stream", "get_device_name"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: True)
    monkeypatch.setattr(sys, "argv", ["compare_engines.py"])
    compare.main()
    report = capsys.readouterr().out
    assert report.count("| 1.00 | 2.00 | 2.00 |") == 22 + 4 + report.count("| host |") == 28
    assert "2.00 times the speed of the engine, as a geometric mean of 22 device rows" in report
