"""What every suite shares: a suite lists cases, and `measure` turns each into a row."""

import os
import platform
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from kernels import get_kernel, get_local_kernel
from torch.utils._pytree import tree_leaves

from . import timing
from .rows import BASELINE, NOISE, OURS, ROOT, Row, full_report
from .timing import Call, Timer

REPO_ID = "kernels-community/causal-conv1d"
LIBRARIES = "triton", "causal-conv1d", "fla-core", "transformers", "vllm", "sglang"

# Prepares a call on some inputs. A peer gives None if it is missing, or doesn't serve them.
Contender = Callable[[Any], Call | None]


class Outcome(NamedTuple):
    inputs: Any  # after the call
    results: Any


@dataclass(frozen=True)
class Case:
    name: str  # The manual puts "decode/1" and "decode/16" on one line.
    which: str  # the pass
    draw: Callable[[], Any]  # new inputs, on the default device
    ours: Callable[[ModuleType, Any], Call]  # a contender, given a build of this kernel
    # "engine" and "engine (with a table)" are two ways of one peer, whose time is the better one.
    peers: Mapping[str, Contender]
    bytes_moved: int = 0  # gives the row a floor, and rotates its inputs past the cache
    timer: Callable[[Sequence[Call]], Timer] | None = None  # in place of the device's usual one
    agree: Callable[[Outcome, Outcome], bool] | None = None  # whether a peer does our job
    tracks_memory: bool = False


class Suite(NamedTuple):
    cases: Callable[["Bench"], Iterable[Case]]
    device: str | None = "cuda"  # or None for the GPU if there is one
    report: Callable[[list[Row]], str] = full_report


@dataclass
class Bench:
    """One run of a suite: its options, the builds that it times, and what went wrong."""

    device: str
    baseline_folder: Path | None = None
    peers: Sequence[str] | None = None  # None for all
    sweep_count: int = 60
    sweep_seed: int = 0
    faults: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.on_gpu = self.device == "cuda"
        backend = None if self.on_gpu else "cpu"
        os.environ.setdefault("LOCAL_KERNELS", f"{REPO_ID}={ROOT}")
        self.kernel = get_kernel(REPO_ID, version=3, backend=backend)
        self.builds = {OURS: self.kernel}
        if self.baseline_folder:
            self.builds[BASELINE] = get_local_kernel(self.baseline_folder, backend=backend)
        self.backend = self.kernel.backend_for(self.device)
        self.bytes_per_us = None
        if self.on_gpu:
            timing.leave_default_stream()
            self.bytes_per_us = timing.bandwidth()

    def setup(self) -> dict[str, Any]:
        if self.bytes_per_us:
            return {"backend": self.backend, "TB/s": round(self.bytes_per_us / 1e6, 2)}
        level = torch.backends.cpu.get_cpu_capability()
        return {"backend": self.backend, "level": level, "threads": torch.get_num_threads()}

    def contenders(self, case: Case) -> dict[str, Contender]:
        builds = {name: partial(case.ours, build) for name, build in self.builds.items()}
        peers = [name for name in case.peers if self.peers is None or peer_of(name) in self.peers]
        return builds | {name: case.peers[name] for name in peers}

    def draw(self, case: Case) -> Any:
        with torch.device(self.device):
            return case.draw()

    def outcome(self, case: Case, contender: Contender) -> Outcome:
        """Every contender gets equal inputs of its own, as a call may change them."""
        torch.manual_seed(0)
        inputs = self.draw(case)
        return Outcome(inputs, contender(inputs)())


def peer_of(way: str) -> str:
    return way.partition(" (")[0]


def measure(case: Case, bench: Bench) -> Row:
    torch.compiler.reset()  # or the cases together pass the limit on recompilations
    torch.manual_seed(0)
    row, contenders, timers = Row(case.name, case.which), bench.contenders(case), {}
    if case.bytes_moved and bench.bytes_per_us:
        row.floor = case.bytes_moved / bench.bytes_per_us
    count = timing.copies_past_cache(case.bytes_moved) if row.floor else 1
    copies = [bench.draw(case) for _ in range(count)]
    wanted = bench.outcome(case, contenders[OURS]) if case.agree else None
    new_timer = case.timer or (timing.device_timer if bench.on_gpu else timing.cpu_timer)

    for name, contender in contenders.items():
        try:
            if not (calls := [call for inputs in copies if (call := contender(inputs))]):
                continue
            if wanted and not case.agree(bench.outcome(case, contender), wanted):
                bench.faults.append(f"{name} gives other results on {case.name} {case.which}")
            timers[name] = new_timer(calls)
        except Exception as error:
            if name in bench.builds:
                raise
            print(f"{name} failed on {case.name} {case.which}: {error!r:.300}", file=sys.stderr)
            continue
        if case.tracks_memory and bench.on_gpu:
            row.mebibytes[name] = timing.peak_mebibytes(calls[0])
        if name == OURS and row.floor and bench.backend not in ("triton", "pytorch"):
            row.launches = launches_of(bench.kernel, calls[0])

    times = timing.medians(timers)
    if BASELINE in times and times[OURS] > (1 + NOISE) * times[BASELINE]:
        # Among hundreds of rows, a few pass the limit by chance.
        times |= timing.medians({name: timers[name] for name in bench.builds}, samples=45)
    for way, time in times.items():
        row.times[peer_of(way)] = min(time, row.times.get(peer_of(way), time))
    return row


def launches_of(kernel: ModuleType, call: Call) -> list[str]:
    with kernel.routes.record() as launches:
        call()
    return [launch.kernel for launch in launches]


def within(context: Callable[[Any], Any], contender: Contender) -> Contender:
    """Prepares and makes each call inside a `contextmanager`, which also works as a decorator."""
    return lambda inputs: context(context(contender)(inputs))


def results_agree(got: Outcome, wanted: Outcome) -> bool:
    """Loosely, as the peers round to bfloat16 in other places."""
    return all(
        one.shape == other.shape and (one - other).float().norm() <= 0.02 * other.float().norm()
        for one, other in zip(tree_leaves(got.results), tree_leaves(wanted.results), strict=True)
    )


def card_name(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return name[1] if name else platform.processor() or platform.machine()


def versions() -> dict[str, str]:
    found = {name: next(iter(distributions(name=name)), None) for name in LIBRARIES}
    return {"torch": torch.__version__} | {name: d.version for name, d in found.items() if d}
