"""`python -m causal_conv1d`: prints versions, devices and backends, and checks each device."""

import importlib.metadata
import platform
import sys
import warnings

import torch
from torch import Tensor

from . import __version__, _backends, causal_conv1d_fn, causal_conv1d_update


def _triton_version() -> str:
    """Vendors ship the module under several distribution names."""
    names = importlib.metadata.packages_distributions().get("triton")
    return importlib.metadata.version(names[0]) if names else "not installed"


def _describe(device: torch.device) -> str:
    if device.type == "cuda":
        architecture = _backends.libraries.architecture_of(device)
        return f"{device} ({torch.cuda.get_device_name(device)}, {architecture})"
    return f"cpu ({platform.machine()})" if device.type == "cpu" else str(device)


def _results(x: Tensor, weight: Tensor, bias: Tensor, state: Tensor) -> list[Tensor]:
    """A forward, its gradients and a decode step."""
    x, weight, bias = (tensor.detach().requires_grad_() for tensor in (x, weight, bias))
    out = causal_conv1d_fn(x, weight, bias, activation="silu")
    gradients = torch.autograd.grad(out, (x, weight, bias), x)
    state = state.clone()
    return [out, *gradients, causal_conv1d_update(x[..., 0], state, weight, bias, "silu"), state]


def _check(device: torch.device) -> None:
    """Compares both layouts with float64 on the CPU, which takes the PyTorch backend."""
    generator = torch.Generator().manual_seed(0)
    shapes = (2, 64, 64), (64, 4), (64,), (2, 64, 4)
    x, *others = (torch.randn(shape, generator=generator) for shape in shapes)
    for inputs in ((x, *others), (x.mT, *others)):
        wanted = _results(*(tensor.double() for tensor in inputs))
        for got, want in zip(_results(*(tensor.to(device) for tensor in inputs)), wanted):
            tolerance = 2e-5 * want.abs().max().item()
            torch.testing.assert_close(got.cpu().double(), want, rtol=2**-23, atol=tolerance)


def main() -> int:
    print(f"causal-conv1d {__version__}")
    python = platform.python_version()
    print(f"Python {python}, torch {torch.__version__}, Triton {_triton_version()}")
    failures = 0
    count = torch.accelerator.device_count() if torch.accelerator.is_available() else 0
    for device in map(torch.device, ["cpu", *range(count)]):
        backend, reasons = _backends.choose(device)
        print(f"{_describe(device)}: {backend.name} backend")
        for reason in reasons:
            print(f"  because {reason}")
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "causal_conv1d uses its slower")
                _check(device)
            print("  self-check passed")
        except Exception as error:
            print(f"  self-check FAILED: {error}")
            failures += 1
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
