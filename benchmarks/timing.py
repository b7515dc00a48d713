"""Device time, host time and the bandwidth that sets the floor. Times are in microseconds."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

REPLAYS = 7


def copies_past_cache(bytes_moved: int) -> int:
    """How many sets of tensors to rotate through, so that none is still in the L2 cache."""
    cache = torch.cuda.get_device_properties().L2_cache_size
    return min(max(4 * cache // bytes_moved + 1, 2), 64)


def device_time(calls: Sequence[Callable[[], Any]]) -> float:
    """The median time of a call, from replays of a graph on the current (non-default) stream."""
    calls[0]()
    launches = max(len(calls), 6)
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    graph.capture_begin()
    try:
        # Results are kept so that each call writes to memory of its own.
        results = [calls[launch % len(calls)]() for launch in range(launches)]
    finally:
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    del results
    times = [start.elapsed_time(end) for start, end in zip(events, events[1:])]
    return statistics.median(times) * 1000 / launches


def host_time(call: Callable[[], Any]) -> float:
    """The median wall-clock time of an eager call."""
    calls = 300
    times = []
    for _ in range(2 * REPLAYS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - start) * 1e6 / calls)
    return statistics.median(times)


def bandwidth() -> float:
    """Bytes per microsecond that torch.neg reads and writes on 2 GiB, or what the card has room for."""
    elements = min(2**30, torch.cuda.mem_get_info()[0] // 8)
    x = torch.randn(elements, dtype=torch.bfloat16, device="cuda")
    out = torch.empty_like(x)
    return 2 * x.nbytes / device_time([lambda: torch.neg(x, out=out)])
