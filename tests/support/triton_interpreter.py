"""Makes Triton's interpreter behave as a GPU does, so that the same tests can judge both."""

import contextlib
import importlib
import os
import sys
from dataclasses import replace
from unittest import mock

import torch

from support.cases import Conv


def enable():
    assert "triton" not in sys.modules, "Triton reads the variable as it is imported"
    os.environ["TRITON_INTERPRET"] = "1"


def _convert_float(data, source, target, rounding):
    """The interpreter's own truncates to bfloat16, where a GPU rounds to the nearest even."""
    if target.is_bf16():
        return torch.tensor(data).bfloat16().view(torch.int16).numpy().view("uint16")
    return data.astype("uint32") << 16


def _call_helper(self, *arguments, **keywords):
    """The interpreter's own patches all of `triton.language` again, which is slow."""
    return self.rewrite()(*arguments, **keywords)


def _with_few_tiles(plan, x):
    """The interpreter takes about 0.1 s for a tile of any size, so large inputs get larger ones."""
    batch_size, channels, length = x.shape

    def doubled_until(size, enough):
        return size if size >= enough else doubled_until(2 * size, enough)

    tiles = 3 if batch_size == 1 else 2
    thread_tiles = doubled_until(plan.thread_tiles, length / plan.thread_tile / tiles)
    tile = thread_tiles * plan.thread_tile
    is_long = length > tile
    return replace(
        plan,
        channels=doubled_until(plan.channels, channels / (1 if is_long else 2)),
        thread_tiles=thread_tiles,
        chunk_length=tile * (2 if batch_size == 1 else 1 + channels // 8 % 2),
    )


def with_few_rows(case):
    """Each row is a tile or more. Large batches are for the native plans: Triton's ignore them."""
    rows, *others = case.shape
    return replace(case, shape=(5, *others)) if isinstance(case, Conv) and rows > 5 else case


@contextlib.contextmanager
def like_a_gpu(kernel):
    import numpy as np
    from triton.runtime import interpreter

    backend = importlib.import_module("._backends.triton", kernel.__name__)
    plan = backend._plan
    builder = interpreter.interpreter_builder
    call = interpreter.InterpretedFunction.__call__

    def call_any(self, *arguments, **keywords):
        is_ours = self.fn.__module__.startswith(kernel.__name__)
        return (_call_helper if is_ours else call)(self, *arguments, **keywords)

    def coarse_plan(name, conv):
        return _with_few_tiles(plan(name, conv), conv.x)

    with (
        mock.patch.object(backend, "_plan", coarse_plan),
        mock.patch.object(interpreter, "_convert_float", _convert_float),
        mock.patch.object(interpreter.InterpretedFunction, "__call__", call_any),
        # These checks of each integer operation are dropped unless debugging, but take time.
        mock.patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
        # Wrong offsets and slots must reach the kernels.
        mock.patch.object(kernel._core.checks, "_has_readable_values", lambda indices: False),
        np.errstate(all="ignore"),
    ):
        yield
