"""Loads the local build, runs a convolution, and says which backend ran it."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from kernels import get_local_kernel

device = "cuda" if torch.cuda.is_available() else "cpu"
kernel = get_local_kernel(Path(__file__).parents[1], backend="cpu" if device == "cpu" else None)

batch, channels, length, width = 2, 768, 1024, 4
x = torch.randn(batch, channels, length)
weight = torch.randn(channels, width)
bias = torch.randn(channels)

out = kernel.causal_conv1d_fn(x.to(device), weight.to(device), bias.to(device), activation="silu")

expected = F.silu(F.conv1d(F.pad(x, (width - 1, 0)), weight[:, None], bias, groups=channels))
error = (out.cpu() - expected).abs().max().item()
print(f"The {kernel.backend_for(device)} backend convolved {tuple(x.shape)} on {device}.")
print(f"Largest difference from F.conv1d: {error:.1e}")
sys.exit(0 if error < 1e-4 else "That is too large.")
