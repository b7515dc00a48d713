"""How a convolution is cut into programs. No compiled constant depends on the batch or length."""

import dataclasses
import functools

# Beyond these, the unrolled kernels take long to compile and run out of registers.
MAX_WIDTH = 8
MAX_HISTORY = 12


@dataclasses.dataclass(frozen=True)
class Plan:
    """A program owns `channels` channels of one batch entry, for `chunk_length` steps.

    It loops over tiles. A tile is `thread_tiles` pieces, each of `thread_tile` consecutive steps
    that one thread holds.
    """

    width: int
    dilation: int
    history: int
    activation: int
    channel_last: bool
    channels: int
    thread_tiles: int
    thread_tile: int
    chunk_length: int
    threads: int


# The channels and threads of a program of the update kernel. Tuned on an H100.
UPDATE_TILE = (128, 128)

# The last five fields of a Plan, by kernel and by whether x is channel-last. Tuned on an H200.
_TILES = {
    ("forward", True): (256, 2, 8, 32, 128),
    ("backward", True): (128, 2, 8, 256, 128),
    ("forward", False): (4, 32, 16, 2048, 128),
    ("backward", False): (4, 32, 8, 2048, 128),
}


@functools.cache
def plan_for(kernel: str, channel_last: bool, width: int, dilation: int, activation: int) -> Plan:
    history = (width - 1) * dilation
    return Plan(width, dilation, history, activation, channel_last, *_TILES[kernel, channel_last])
