"""The CPU backend shares a call evenly among 2 to 64 threads, under every instruction set."""

import random
from itertools import product

import pytest

from buildlib import ROOT, output_of
from buildlib.toolchain import host_toolchain

LANES = {"baseline": 4, "avx2": 8, "avx512": 16}
# About what it costs to wake a thread, so a finer share would gain nothing.
NEGLIGIBLE_ELEMENTS = 16384

# Channels, width, dilation and the sequences' lengths
CALLS = {
    "two tiles of tokens": (256, 4, 1, [4096]),
    "one short sequence": (1536, 4, 1, [300]),
    "a token past a tile": (768, 4, 1, [2049]),
    "a model's prefill": (4096, 4, 1, [896]),
    "a training batch": (1792, 4, 1, [2048] * 4),
    "one long signal": (1, 7, 1, [3_000_001]),
    "few channels": (24, 3, 1, [50_000] * 3),
    "a wide filter": (4096, 200, 1, [4096]),
    "a long history": (2048, 5, 256, [3000] * 3),
    "decode": (8192, 4, 1, [1] * 100),
    "a few draft tokens": (8192, 4, 1, [5] * 33),
    "one long sequence among short ones": (2048, 4, 1, [40, 0, 9000, 17, 300, 1]),
}


def drawn_calls():
    draw = random.Random(0)
    for _ in range(40):
        channels, count = int(2 ** draw.uniform(0, 13)), int(2 ** draw.uniform(0, 5))
        lengths = [int(2 ** draw.uniform(5, 14)) for _ in range(count)]
        lengths = draw.choice([lengths, lengths[:1] * count])
        yield channels, draw.choice([2, 3, 4, 7]), draw.choice([1, 1, 3]), lengths


@pytest.fixture(scope="module")
def thread_loads(tmp_path_factory):
    program = tmp_path_factory.mktemp("plan") / "thread_loads"
    source = ROOT / "tools/cpu/thread_loads.cpp"
    output_of(*host_toolchain().cxx, f"-I{ROOT / 'causal-conv1d'}", source, "-o", program)
    return lambda *words: [int(load) for load in output_of(program, *map(str, words)).split()]


def assert_even(thread_loads, lanes, channels, width, dilation, lengths, layouts=("cf", "cl")):
    elements = channels * sum(lengths)
    for direction, layout in product(("forward", "backward"), layouts):
        call = (direction, layout, lanes, channels, width, dilation, *lengths)
        alone, *shared = thread_loads(*call)
        assert alone == elements
        assert len(shared) == 63
        for threads, busiest in enumerate(shared, start=2):
            assert busiest <= 1.25 * elements / threads + NEGLIGIBLE_ELEMENTS, (threads, call)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("isa", LANES)
def test_no_thread_gets_much_more_than_its_share(thread_loads, isa, call):
    assert_even(thread_loads, LANES[isa], *CALLS[call])


@pytest.mark.parametrize("isa", LANES)
def test_a_wide_filter_on_few_channels_is_even_channel_first(thread_loads, isa):
    """Channel-last, such a call has fewer tasks than threads (see docs/performance.md)."""
    assert_even(thread_loads, LANES[isa], 256, 200, 1, [4096], layouts=["cf"])


@pytest.mark.parametrize("isa", LANES)
def test_drawn_calls_are_even_too(thread_loads, isa):
    for call in drawn_calls():
        assert_even(thread_loads, LANES[isa], *call)
