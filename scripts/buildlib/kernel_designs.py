"""How wide each GPU kernel's memory accesses are meant to be, given its template's parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from .code_objects import Kernel

BYTES = {"float": 4, "__half": 2, "__hip_bfloat16": 2}
WIDEST_ACCESS = 16
CHUNK_ROWS = 8
PAIR = 2
QUAD = 4
LANE_QUADS = 8


class Accesses(NamedTuple):
    """The code has at least this many loads and stores of `width` bytes or more."""

    width: int
    loads: int
    stores: int


def channel_first(parameters: list[str], inputs: int) -> Accesses:
    """A span of each input, and one of the result."""
    return Accesses(WIDEST_ACCESS, loads=inputs, stores=1)


def piecewise(parameters: list[str], inputs: int) -> Accesses:
    """As channel_first, but misaligned inputs come by words."""
    by_words = parameters[-1] == "true"
    return channel_first(parameters, inputs=0 if by_words else inputs)


def channel_last(parameters: list[str], inputs: int) -> Accesses:
    """A thread's channels, for each row of a chunk."""
    element, _, channels, *_ = parameters
    return Accesses(BYTES[element] * int(channels), loads=inputs * CHUNK_ROWS, stores=CHUNK_ROWS)


def dense_forward(parameters: list[str]) -> Accesses:
    """A thread's channels, for each row of its walk."""
    element, _, channels, rows, *_ = parameters
    return Accesses(BYTES[element] * int(channels), loads=int(rows), stores=int(rows))


def whole_state(size: int) -> Accesses:
    """A thread's channels' whole state, in the widest pieces that divide it."""
    return Accesses(min(size & -size, WIDEST_ACCESS), loads=1, stores=1)


def plain_update(parameters: list[str]) -> Accesses:
    element, _, columns, _ = parameters
    size = PAIR * int(columns) * BYTES[element]
    return whole_state(size if size >= WIDEST_ACCESS else 2 * size)


def packed_update(parameters: list[str]) -> Accesses:
    _, stored, columns = parameters
    return whole_state(PAIR * int(columns) * BYTES[stored])


def staged(parameters: list[str], inputs: int) -> Accesses:
    """A thread's quads of each input. It stores an element at a time."""
    return Accesses(BYTES[parameters[0]] * QUAD, loads=inputs * LANE_QUADS, stores=0)


def single_elements(parameters: list[str]) -> Accesses:
    """An element at a time, where neighbouring threads or shared memory make up for it."""
    return Accesses(BYTES[parameters[0]], loads=1, stores=1)


# None marks a general kernel, which serves any strides an element at a time.
DESIGNS: dict[str, Callable[[list[str]], Accesses] | None] = {
    "channel_first_forward_kernel": partial(channel_first, inputs=1),
    "channel_first_backward_kernel": partial(channel_first, inputs=2),
    "piecewise_forward_kernel": partial(piecewise, inputs=1),
    "piecewise_backward_kernel": partial(piecewise, inputs=2),
    "channel_last_forward_kernel": partial(channel_last, inputs=1),
    "channel_last_backward_kernel": partial(channel_last, inputs=2),
    "dense_forward_kernel": dense_forward,
    "dense_backward_kernel": partial(channel_last, inputs=2),
    "patch_forward_kernel": partial(channel_first, inputs=1),
    "patch_backward_kernel": partial(channel_first, inputs=2),
    "plain_update_kernel": plain_update,
    "packed_update_kernel": packed_update,
    "strided_update_kernel": single_elements,
    "staged_forward_kernel": partial(staged, inputs=1),
    "staged_backward_kernel": partial(staged, inputs=2),
    "tiled_forward_kernel": single_elements,
    "tiled_backward_kernel": single_elements,
    "filter_gradient_kernel": None,
    "save_states_kernel": None,
    "state_gradients_kernel": None,
    "state_outputs_kernel": None,
    "tap_masks_kernel": None,
}


def faults_of(kernel: Kernel) -> Iterator[str]:
    design = DESIGNS[kernel.name]
    if design is None:
        return
    if kernel.spills:
        yield f"spills {kernel.spills} vector registers"
    if kernel.touches_scratch:
        yield f"uses {kernel.frame} bytes of scratch"
    width, loads, stores = design(kernel.parameters)
    for kind, widths, wanted in (("loads", kernel.loads, loads), ("stores", kernel.stores, stores)):
        found = sum(each >= width for each in widths)
        if width >= 4 and found < wanted:
            yield f"has {found} {kind} of {width} bytes or more, where its design has {wanted}"
