"""Comparisons of the plug-in with an engine's own kernels."""

import contextlib
import importlib
import logging
import sys
from unittest import mock

import pytest
import torch

from support.engine_calls import assert_same_effects

# The engines round each product of 16-bit numbers, and we don't.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}

# Triton's interpreter, which is on only without a GPU, gets bfloat16 wrong.
each_device_and_dtype = pytest.mark.parametrize(
    ("device", "dtype"),
    [pytest.param("cuda", dtype, marks=pytest.mark.gpu) for dtype in TOLERANCES]
    + [("cpu", dtype) for dtype in (torch.float32, torch.float16) if not torch.cuda.is_available()],
    ids=str,
)


@contextlib.contextmanager
def plugin_log(engine):
    """Yields a list that receives the plug-in's messages."""
    messages, logger = [], logging.getLogger(f"{engine}.causal_conv1d_plugin")
    # A handler would be dropped when vLLM sets up logging.
    with mock.patch.object(logger, "filters", [lambda line: messages.append(line.getMessage())]):
        yield messages


@contextlib.contextmanager
def as_a_tested_release(engine):
    """Keeps the plug-in's own comparison out of the counts. No call may go to the original."""
    tested = {engine: [importlib.import_module(engine).__version__]}
    with mock.patch("causal_conv1d_plugin._TESTED", tested), plugin_log(engine) as messages:
        yield messages
    assert len(messages) == 1, messages


def compare_with_original(kernel, module, call, device, dtype):
    """Runs `call` on the adapter, and on the engine's own kernel."""
    original = getattr(sys.modules[module], call.function).__wrapped__
    ours, theirs = call.arguments(device, dtype), call.arguments(device, dtype)
    result, wanted = call.ours(kernel)(**ours), original(**theirs)
    defined = ~call.expected(dtype)[0].isnan()
    tolerance = max(TOLERANCES[dtype], TOLERANCES[call.options.get("pool_dtype", dtype)])
    assert_same_effects((result, ours), (wanted, theirs), defined, tolerance)


def compare_as_the_plugin_does(kernel, module, call, device, dtype):
    """Runs the comparison for an untested release, on the function that `call` names."""
    original = getattr(sys.modules[module], call.function).__wrapped__
    like = torch.empty(0, device=device, dtype=dtype)
    kernel.engines._comparison.check(original, call.ours(kernel), like)
