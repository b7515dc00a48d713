"""The real engines, with the plug-in loaded by their own loaders. Run tools/test_engines.sh."""

import sys

import pytest
import torch

# Each file sets its engine up in its own way, and so needs a process of its own: name it to run it.
collect_ignore_glob = ["test_*.py"]


@pytest.fixture(scope="session", autouse=True)
def _package(kernel):
    """The installed package gives the entry points, and the variant in build/ the kernels."""
    sys.modules["causal_conv1d"] = kernel


@pytest.fixture(autouse=True)
def _without_autograd():
    with torch.no_grad():
        yield
