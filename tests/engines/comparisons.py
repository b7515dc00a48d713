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

# Triton's interpreter gets bfloat16 wrong.
each_device_and_dtype = pytest.mark.parametrize(
    ("device", "dtype"),
    [
        pytest.param(
            device,
            dtype,
            id=f"{device}-{dtype}",
            marks=pytest.mark.gpu
            if device == "cuda"
            else pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter is off"),
        )
        for device in ("cpu", "cuda")
        for dtype in TOLERANCES
        if (device, dtype) != ("cpu", torch.bfloat16)
    ],
)
on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="sets the engine up for the CPU")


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


@contextlib.contextmanager
def originals_in(*modules):
    """Undoes the plug-in for the callers in these modules."""
    with pytest.MonkeyPatch.context() as patch:
        for module in modules:
            for name, value in list(vars(module).items()):
                if "causal_conv1d" in name and hasattr(value, "__wrapped__"):
                    patch.setattr(module, name, value.__wrapped__)
        yield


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


def compare_layer(run, modules, calls, exact, close=()):
    """Runs a layer with the plug-in and without, from the same caches. Returns the calls counted.

    The caches in `exact` are the convolution's, and those in `close` depend on its output.
    """
    caches = [*exact, *close]
    before = [cache.clone() for cache in caches]
    result, counted = run(), dict(calls)
    after = [cache.clone() for cache in caches]
    for cache, values in zip(caches, before):
        cache.copy_(values)
    with originals_in(*modules):
        wanted = run()
    assert calls == counted and wanted.abs().max() > 0.01
    torch.testing.assert_close([result, *after], [wanted, *caches], atol=1e-4, rtol=1e-4)
    for old, ours, theirs in zip(before, after, exact):
        assert torch.equal(ours, theirs) and not torch.equal(ours, old)
    return counted


def randomized(layer):
    for parameter in layer.parameters():
        parameter.normal_(std=0.3)
    return layer


def indices(values):
    return torch.tensor(values, dtype=torch.int32)
