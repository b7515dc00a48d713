"""Tensors in awkward layouts, and checks that a call keeps to its own memory."""

import contextlib
import ctypes
import functools
from pathlib import Path
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile


def _pitched(order, excess=None, offset=0):
    """`order` has the outermost axis first. `excess` pads the innermost past a multiple of 8."""

    def layout(shape):
        outer, middle, inner = order
        strides, size = [1, 1, 1], max(shape[inner], 1)
        strides[middle] = size if excess is None else (size + 7) // 8 * 8 + 8 + excess
        strides[outer] = strides[middle] * max(shape[middle], 1)
        return strides, offset

    return layout


# A slice's excess and offset. "by2" and "by4" are aligned to that many elements and no more.
_SLICES = {"slice": (0, 8), "by4": (4, 4), "by2": (2, 2), "odd": (1, 0), "offset": (0, 1)}
MAIN_LAYOUTS = ["cf", "cl"]  # channel-first and channel-last
# Each maps a (row, channel, time) shape to strides and a storage offset.
LAYOUTS = {
    "cf": _pitched((0, 1, 2)),
    **{f"cf_{name}": _pitched((0, 1, 2), *place) for name, place in _SLICES.items()},
    "cf_mamba": _pitched((1, 0, 2)),
    "cl": _pitched((0, 2, 1)),
    **{f"cl_{name}": _pitched((0, 2, 1), *place) for name, place in _SLICES.items()},
    "cl_time_major": _pitched((2, 0, 1)),
    "cl_odd_rows": lambda shape: ((shape[1] * shape[2] + 1, 1, shape[1]), 0),
    "cf_odd_rows": lambda shape: ((shape[1] * shape[2] + 1, shape[2], 1), 0),
    "rows_last": _pitched((1, 2, 0)),
    "stepped": lambda shape: ((shape[1] * (2 * shape[2] + 1) + 3, 2 * shape[2] + 1, 2), 3),
}
# For tensors that are only read.
OVERLAPPING_LAYOUTS = {
    "same_rows": lambda shape: ((0, 1, shape[1]), 0),
    "same_channels": lambda shape: ((shape[2], 0, 1), 0),
    "same_times": lambda shape: ((shape[1], 1, 0), 0),
    "constant": lambda shape: ((0, 0, 0), 0),
    "sliding": lambda shape: ((3, 1, 1), 0),
}


def _stacked(name, spare_steps):
    def layout(shape):
        rows, steps, *window = shape
        (step, *inner), offset = LAYOUTS[name]((rows * (steps + spare_steps), *window))
        return (step * max(steps + spare_steps, 1), step, *inner), offset

    return layout


def _sliding(name):
    def layout(shape):
        rows, steps, channels, history = shape
        (row, channel, column), offset = LAYOUTS[name]((rows, channels, steps + history - 1))
        return (row, column, channel, column), offset

    return layout


# For a draft's (row, step, channel, column) windows. Sliding ones overlap, as SGLang's chains do.
WINDOW_LAYOUTS = {name: _stacked(name, name not in MAIN_LAYOUTS) for name in LAYOUTS}
SLIDING_LAYOUTS = {f"sliding_{name}": _sliding(name) for name in ("cf", "cl", "cf_odd", "cl_odd")}


class Strides(NamedTuple):
    """Any other layout, for a tensor that is only read."""

    row: int
    channel: int
    time: int
    offset: int

    def __call__(self, shape):
        return self[:3], self.offset


class Memory:
    """Makes seeded tensors on a device, and remembers every byte of their storage.

    Gaps hold NaN, so a stray read spoils the result. With no `margin` a storage ends at its
    tensor's last element, so a memory checker sees a read past it.
    """

    def __init__(self, device, seed=0, margin=0):
        self.device = device
        self.generator = torch.Generator().manual_seed(seed)
        self._margin = margin
        self._storages = []

    def values(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def randn(self, shape, dtype=torch.bfloat16, layout="cf"):
        return self.place(self.values(*shape), dtype, layout)

    def windows(self, shape, dtype=torch.bfloat16, layout="cf"):
        return self.randn(shape, dtype, (WINDOW_LAYOUTS | SLIDING_LAYOUTS)[layout])

    def place(self, values, dtype, layout="cf"):
        """`values` in a layout. With fewer than three axes, it lacks the leading ones."""
        values = torch.as_tensor(values, dtype=dtype)
        missing = max(3 - values.dim(), 0)
        strides, offset = (LAYOUTS | OVERLAPPING_LAYOUTS).get(layout, layout)(
            (1,) * missing + values.shape
        )
        geometry = values.shape, strides[missing:], offset + self._margin
        size = geometry[2] + _extent(*geometry[:2]) + self._margin
        host = torch.full((size,), _gap_value(dtype), dtype=dtype)
        if layout not in LAYOUTS:
            host[torch.arange(size).as_strided(*geometry)] = values
        else:
            host.as_strided(*geometry).copy_(values)
        storage = host.to(self.device, copy=True)
        tensor = storage.as_strided(*geometry).detach()
        self._storages.append((tensor, storage, host, geometry))
        return tensor

    def remember(self):
        """Takes the present values as those that `assert_unchanged` expects."""
        for _, storage, before, _ in self._storages:
            before.copy_(storage)

    def assert_unchanged(self, but=None):
        """Nothing was written, except to the elements of `but`, a tensor or a list of them."""
        written = but if isinstance(but, list) else [but]
        for tensor, storage, before, geometry in self._storages:
            after = storage.to("cpu", copy=True)
            if any(tensor is each for each in written):
                after.as_strided(*geometry).copy_(before.as_strided(*geometry))
            same = torch.equal(after.view(torch.uint8), before.view(torch.uint8))
            assert same, f"a stray write to the storage of {tensor.dtype} {geometry}"


def _extent(shape, strides):
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else last + 1


def twin(tensor, copy=torch.clone):
    """A copy with the same strides, so that it overlaps itself where `tensor` does."""
    geometry = tensor.shape, tensor.stride()
    return copy(tensor.as_strided((_extent(*geometry),), (1,))).as_strided(*geometry)


def freed(tensor, offset=0):
    """Like `tensor`, in a storage that has been freed, as FSDP frees a parameter's."""
    tensor = tensor.new_empty(offset + tensor.numel())[offset:].view(tensor.shape)
    tensor.untyped_storage().resize_(0)
    return tensor


def _gap_value(dtype):
    return torch.nan if dtype.is_floating_point else True if dtype == torch.bool else 2**30


@functools.cache
def _junk_fill_flag():
    library = next((Path(torch.__file__).parent / "lib").glob("libc10.*"))
    return ctypes.c_bool.in_dll(ctypes.CDLL(library), "FLAGS_caffe2_cpu_allocator_do_junk_fill")


@contextlib.contextmanager
def poisoned_allocations(device):
    """New tensors start as junk, so an element left unwritten can't pass on an old value."""
    if torch.device(device).type == "cpu":
        # The C interface's CPU allocations bypass the fill of the deterministic mode.
        switch = functools.partial(setattr, _junk_fill_flag(), "value")
    else:
        switch = functools.partial(torch.use_deterministic_algorithms, warn_only=True)
    switch(True)
    try:
        yield
    finally:
        switch(False)


def bytes_allocated(device, call):
    """Counts what was freed again, too."""
    if device == "cuda":
        before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
        call()
        return torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = profiler.profiler.kineto_results.events()
    return sum(max(event.nbytes(), 0) for event in events if event.name() == "[memory]")
