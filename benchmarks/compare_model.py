"""Times a transformers model with its stock convolution, the Dao-AILab package and this kernel.

The model is four layers of LFM2 at full width, with random weights and no output head.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import logging
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch
import transformers
from kernels import LayerRepository, Mode, get_kernel, kernelize, use_kernel_mapping

REPO_ID = "kernels-community/causal-conv1d"
MODULE = "transformers.models.lfm2.modeling_lfm2"
LAYER_TYPES = ["conv", "conv", "full_attention", "conv"]
DECODE_STEPS = 16


def build(width: int, device: str, package: ModuleType | None) -> Any:
    """Transformers looks for the package as a model's module loads, so this loads it anew."""
    sys.modules["causal_conv1d"] = package  # type: ignore[assignment]
    sys.modules.pop(MODULE, None)
    config = transformers.Lfm2Config(
        hidden_size=width,
        intermediate_size=6 * width,
        num_attention_heads=width // 64,
        num_key_value_heads=max(width // 256, 1),
        num_hidden_layers=len(LAYER_TYPES),
        layer_types=LAYER_TYPES,
        vocab_size=1024,
    )
    torch.manual_seed(0)
    with torch.device(device):
        return importlib.import_module(MODULE).Lfm2Model(config).bfloat16()


def contenders(width: int, device: str) -> dict[str, Any]:
    os.environ.setdefault("LOCAL_KERNELS", f"{REPO_ID}={Path(__file__).parents[1]}")
    packages = {}
    if device == "cuda":  # Transformers sends a package only GPU tensors.
        if importlib.util.find_spec("causal_conv1d_cuda"):
            packages["Dao-AILab package"] = importlib.import_module("causal_conv1d")
        packages["This kernel, installed"] = get_kernel(REPO_ID, version=3)
    models = {"Stock PyTorch": build(width, device, None)}
    models |= {name: build(width, device, package) for name, package in packages.items()}
    mapping = {
        name: dict.fromkeys(
            ("cuda", "rocm", "cpu"), LayerRepository(REPO_ID, layer_name=name, version=3)
        )
        for name in ("causal_conv1d_fn", "causal_conv1d_update")
    }
    with use_kernel_mapping(mapping, inherit_mapping=False):  # type: ignore[arg-type]
        models["This kernel, hub layers"] = kernelize(
            build(width, device, None), mode=Mode.TRAINING
        )
    return models


def seconds(device: str, run: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - start


def measure(model: Any, ids: torch.Tensor) -> list[float]:
    """A prefill, a decode step and a training step without the optimizer."""
    timed = partial(seconds, ids.device.type)
    with torch.no_grad():
        cache = transformers.DynamicCache(config=model.config)
        step = partial(model.eval(), cache=cache, use_cache=True)
        prefill = timed(lambda: step(ids))
        decode = timed(lambda: [step(ids[:, :1]) for _ in range(DECODE_STEPS)]) / DECODE_STEPS
    model.train().zero_grad()
    training = timed(lambda: model(ids, use_cache=False).last_hidden_state.mean().backward())
    return [prefill, decode, training]


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--batch", type=int, default=8 if device == "cuda" else 1)
    parser.add_argument("--length", type=int, default=2048 if device == "cuda" else 256)
    parser.add_argument("--rounds", type=int, default=9 if device == "cuda" else 3)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    logging.getLogger("kernels").setLevel(logging.ERROR)  # It warns of each layer left as it is.
    models = contenders(args.width, device)
    ids = torch.randint(1024, (args.batch, args.length), device=device)

    for name, model in models.items():  # Warms up, and catches a silent fall back to PyTorch.
        with mock.patch("torch.nn.functional.conv1d", wraps=torch.conv1d) as conv1d:
            measure(model, ids)
        if conv1d.called != (name == "Stock PyTorch"):
            sys.exit(f"{name}: PyTorch's convolution ran {conv1d.call_count} times")
        conv1d.reset_mock()
    # The models take turns, so that a change of clock speed affects them all.
    rounds = [[measure(model, ids) for model in models.values()] for _ in range(args.rounds)]

    hardware = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{hardware}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"Width {args.width}, {args.batch} x {args.length} tokens, bfloat16. In ms.\n")
    print("| Convolution | Prefill | Decode step | Training step |\n|---|--:|--:|--:|")
    for name, samples in zip(models, zip(*rounds)):
        cells = [f"{statistics.median(column) * 1e3:.2f}" for column in zip(*samples)]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
