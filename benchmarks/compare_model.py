"""Times transformers models with their stock convolution, the Dao-AILab package and `use_in`.

Each model is four layers at full width, three of them with a convolution. It has random bfloat16
weights and no output head.
"""

from __future__ import annotations

import argparse
import importlib
import inspect
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers
from contenders import installed_peers, load_kernel

STOCK = "Stock PyTorch"
VOCABULARY = 1024
DECODE_STEPS = 16


class Architecture(NamedTuple):
    folder: str
    class_name: str
    width: int
    settings: Callable[[int], dict[str, Any]]  # For a width.


def lfm2(width: int) -> dict[str, Any]:
    return {
        "intermediate_size": 6 * width,
        "num_attention_heads": width // 64,
        "num_key_value_heads": max(width // 256, 1),
        "layer_types": ["conv", "conv", "full_attention", "conv"],
    }


def qwen3_5(width: int) -> dict[str, Any]:
    heads = max(width // 256, 1)
    return {
        "intermediate_size": 3 * width,
        "num_attention_heads": heads,
        "num_key_value_heads": max(heads // 4, 1),
        "linear_num_key_heads": heads,
        "linear_num_value_heads": 2 * heads,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    }


MODELS = {
    "LFM2": Architecture("lfm2", "Lfm2Model", 2048, lfm2),
    "Qwen3.5": Architecture("qwen3_5", "Qwen3_5TextModel", 4096, qwen3_5),
}


class Measurement(NamedTuple):
    """Times in ms."""

    prefill: float
    second_turn: float
    decode_step: float
    training_step: float
    peak_mib: float | None  # Of the training step, beyond the weights. The CPU doesn't track it.


def build(architecture: Architecture, device: str, package: ModuleType | None) -> Any:
    """Transformers looks for the package as a model's module loads, so this loads it anew."""
    folder, class_name, width, settings = architecture
    module_name = f"transformers.models.{folder}.modeling_{folder}"
    sys.modules["causal_conv1d"] = package  # type: ignore[assignment]
    sys.modules.pop(module_name, None)
    cls = getattr(importlib.import_module(module_name), class_name)
    config = cls.config_class(
        hidden_size=width, num_hidden_layers=4, vocab_size=VOCABULARY, **settings(width)
    )
    torch.manual_seed(0)
    with torch.device(device):
        return cls(config).bfloat16()


def contenders(architecture: Architecture, device: str, dao: ModuleType | None) -> dict[str, Any]:
    models = {STOCK: build(architecture, device, None)}
    if dao is not None:
        models["Dao-AILab package"] = build(architecture, device, dao)
    models["use_in"] = build(architecture, device, None)
    load_kernel().use_in(models["use_in"])
    return models


def milliseconds(is_gpu: bool, run: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if is_gpu else lambda: None
    wait()
    start = time.perf_counter()
    run()
    wait()
    return (time.perf_counter() - start) * 1e3


@torch.no_grad()
def time_inference(model: Any, ids: torch.Tensor) -> tuple[float, float, float]:
    """Two turns of the same length, then decoding, all on one cache."""
    timed = partial(milliseconds, ids.is_cuda)
    takes_cache = "cache" in inspect.signature(model.forward).parameters
    keyword = "cache" if takes_cache else "past_key_values"
    cache = transformers.DynamicCache(config=model.config)
    step = partial(model.eval(), **{keyword: cache}, use_cache=True)
    prefill, second_turn = timed(lambda: step(ids)), timed(lambda: step(ids))
    decode = timed(lambda: [step(ids[:, :1]) for _ in range(DECODE_STEPS)])
    return prefill, second_turn, decode / DECODE_STEPS


def time_training(model: Any, ids: torch.Tensor) -> tuple[float, float | None]:
    """A forward and a backward, without the optimizer."""
    model.train()
    if ids.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    step = milliseconds(ids.is_cuda, lambda: model(ids, use_cache=False)[0].mean().backward())
    model.zero_grad()
    return step, (torch.cuda.max_memory_allocated() - before) / 2**20 if ids.is_cuda else None


def measure(model: Any, ids: torch.Tensor) -> Measurement:
    return Measurement(*time_inference(model, ids), *time_training(model, ids))


def compare(models: dict[str, Any], ids: torch.Tensor, rounds: int) -> dict[str, list[str]]:
    """Returns each contender's medians."""
    for name, model in models.items():  # Warms up, and catches a silent fall back to PyTorch.
        with mock.patch("torch.nn.functional.conv1d", wraps=torch.conv1d) as conv1d:
            measure(model, ids)
        if conv1d.called != (name == STOCK):
            sys.exit(f"{name}: PyTorch's convolution ran {conv1d.call_count} times")
        conv1d.reset_mock()  # It holds the tensors of each call.
    # The models take turns, so that a change of clock speed affects them all.
    samples = [[measure(model, ids) for model in models.values()] for _ in range(rounds)]
    return {
        name: [
            "-" if None in column else f"{statistics.median(column):.2f}" for column in zip(*own)
        ]
        for name, own in zip(models, zip(*samples))
    }


def main() -> None:
    is_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--width", type=int, help="in place of each model's own")
    parser.add_argument("--batch", type=int, default=8 if is_gpu else 1)
    parser.add_argument("--length", type=int, default=2048 if is_gpu else 256)
    parser.add_argument("--rounds", type=int, default=9 if is_gpu else 3)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    device = "cuda" if is_gpu else "cpu"
    ids = torch.randint(VOCABULARY, (args.batch, args.length), device=device)
    peers = installed_peers() if is_gpu else {}
    if not is_gpu:  # Transformers 5.17 would send it CPU tensors.
        sys.modules["fla"] = None  # type: ignore[assignment]
    dao = importlib.import_module("causal_conv1d") if "Dao-AILab" in peers else None

    hardware = torch.cuda.get_device_name() if is_gpu else "CPU"
    print(f"{hardware}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"Qwen3.5's recurrence runs on {'fla' if 'fla' in peers else 'PyTorch'}.")
    print(f"{args.batch} x {args.length} tokens, bfloat16. Times in ms.\n")
    print(
        "| Model | Convolution | Prefill | Second turn | Decode step | Training step | Peak MiB |"
    )
    print("|---|---|--:|--:|--:|--:|--:|")
    for name in args.models:
        architecture = MODELS[name]._replace(width=args.width or MODELS[name].width)
        results = compare(contenders(architecture, device, dao), ids, args.rounds)
        for contender, cells in results.items():
            print(f"| {name} | {contender} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
