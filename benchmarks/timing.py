"""Device time, host time and the bandwidth that sets the floor. Times are in microseconds."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch

Call = Callable[[], Any]
# Gives the time of one call, measured anew.
Timer = Callable[[], float]


def last_cache_bytes() -> int:
    card = torch.cuda.get_device_properties()
    # HIP doesn't report the Infinity Cache behind L2, so this is a bound: the largest has 256 MiB,
    # and a card has at least 128 times as much memory.
    infinity_cache = min(2**28, card.total_memory // 128) if torch.version.hip else 0
    return int(max(card.L2_cache_size, infinity_cache))


def copies_past_cache(bytes_moved: int) -> int:
    """How many sets of tensors to rotate through, so that none is still in a cache."""
    return min(max(4 * last_cache_bytes() // bytes_moved + 1, 2), 64)


@cache
def pool_owner() -> torch.cuda.CUDAGraph:
    """Keeps one memory pool alive for all graphs. Freeing memory would disturb the next timing."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    torch.zeros(1, device="cuda")
    graph.capture_end()
    return graph


def device_timer(calls: Sequence[Call]) -> Timer:
    """Replays the calls as a graph, on the current stream."""
    calls[0]()
    launches = max(len(calls), 6)
    graph, pool = torch.cuda.CUDAGraph(), pool_owner().pool()
    torch.cuda.synchronize()
    graph.capture_begin(pool)
    try:
        # Results are kept until the end, so that each call writes to memory of its own.
        results = [calls[launch % len(calls)]() for launch in range(launches)]
    finally:
        graph.capture_end()
    del results
    # The default holds on to the tensors that the graph reads.
    return lambda _held=calls: device_time(graph.replay, 1) / launches


def device_time(call: Call, repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()  # gives the host its lead
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000 / repeats


def busy_time(call: Call, repeats: int) -> float:
    """The GPU's time without its gaps, for a call that can't be a graph and waits for the host."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            call()
        torch.cuda.synchronize()
    spans = [event.time_range for event in profile.events() if event.device_type.name == "CUDA"]
    busy = reached = 0.0
    for start, end in sorted((span.start, span.end) for span in spans):  # With PDL they overlap.
        busy += max(end, reached) - max(start, reached)
        reached = max(end, reached)
    return busy / repeats


def wait_for_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def wall_time(call: Call, repeats: int = 1) -> float:
    """The host's alone: it doesn't wait for what the call has launched."""
    wait_for_gpu()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - start) * 1e6 / repeats


def host_timer(calls: Sequence[Call]) -> Timer:
    calls[0]()
    return partial(wall_time, calls[0], 400)


def cpu_timer(calls: Sequence[Call]) -> Timer:
    """As many calls as fill 20 ms."""
    calls[0]()
    return partial(wall_time, calls[0], math.ceil(20_000 / wall_time(calls[0])))


def medians(timers: dict[str, Timer], samples: int = 9) -> dict[str, float]:
    """The timers take turns, there and back, so that a slow moment falls on all alike."""
    names = list(timers)
    orders = (names[::-1] if sample % 2 else names for sample in range(samples))
    rounds = [{name: timers[name]() for name in order} for order in orders]
    return {name: statistics.median(times[name] for times in rounds) for name in names}


def peak_mebibytes(call: Call) -> float:
    """The most GPU memory that a call holds at once, its results included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


@cache
def leave_default_stream() -> None:
    """A graph can't capture it. Call this before making any tensor that a graph will read."""
    torch.cuda.set_stream(torch.cuda.Stream())


def bandwidth() -> float:
    """Bytes per microsecond that torch.neg moves on 2 GiB, or on what the card has room for."""
    elements = min(2**30, torch.cuda.mem_get_info()[0] // 8)
    x = torch.randn(elements, dtype=torch.bfloat16, device="cuda")
    out = torch.empty_like(x)
    return 2 * x.nbytes / medians({"neg": device_timer([lambda: torch.neg(x, out=out)])})["neg"]
