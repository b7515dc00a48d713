"""transformers models with `use_in`, their stock convolution and the Dao-AILab package.

Each language model is four layers at full width, three of them with a convolution, and no output
head. The speech encoders are whole. All have random bfloat16 weights. Without fla, Qwen3.5's
recurrence runs in PyTorch and hides the rest.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from ..harness import Bench, Case
from ..timing import wait_for_gpu, wall_time
from .convolution import dao_package

VOCABULARY = 1024
FOUR_LAYERS = {"num_hidden_layers": 4, "vocab_size": VOCABULARY}
SHAPES = {"cuda": (8, 2048), "cpu": (1, 256)}  # batch, length
DECODE_STEPS = 16
# How many turns of the full length are in the cache when each pass starts.
EARLIER_TURNS = {"prefill": 0, "second turn": 1, "decode": 2, "training": 0}


class Architecture(NamedTuple):
    folder: str
    class_name: str
    width: int
    settings: Callable[[int], dict[str, Any]]  # For a width.
    audio: tuple[int, ...] = ()  # The shape of an encoder's input for 10 seconds.


def lfm2(width: int) -> dict[str, Any]:
    return FOUR_LAYERS | {
        "hidden_size": width,
        "intermediate_size": 6 * width,
        "num_attention_heads": width // 64,
        "num_key_value_heads": max(width // 256, 1),
        "layer_types": ["conv", "conv", "full_attention", "conv"],
    }


def qwen3_5(width: int) -> dict[str, Any]:
    heads = max(width // 256, 1)
    return FOUR_LAYERS | {
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_attention_heads": heads,
        "num_key_value_heads": max(heads // 4, 1),
        "linear_num_key_heads": heads,
        "linear_num_value_heads": 2 * heads,
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    }


def w2v_bert(width: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": 4 * width}
    return sizes | {"layerdrop": 0.0, "apply_spec_augment": False}  # Each step does the same work.


MODELS = {
    "LFM2": Architecture("lfm2", "Lfm2Model", 2048, lfm2),
    "Qwen3.5": Architecture("qwen3_5", "Qwen3_5TextModel", 4096, qwen3_5),
    "w2v-BERT": Architecture("wav2vec2_bert", "Wav2Vec2BertModel", 1024, w2v_bert, (500, 160)),
    "VibeVoice": Architecture(
        "vibevoice_acoustic_tokenizer",
        "VibeVoiceAcousticTokenizerEncoderModel",
        2048,
        lambda width: {"num_filters": width // 64},
        (1, 240_000),
    ),
}


@contextmanager
def installed_as(name: str, module: ModuleType | None) -> Iterator[None]:
    """Unlike `mock.patch.dict`, this keeps the modules that are imported meanwhile."""
    before = {name: sys.modules[name]} if name in sys.modules else {}
    sys.modules[name] = module  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[name]
        sys.modules.update(before)


@cache
def build(
    architecture: Architecture, device: str, package: ModuleType | None, kernel: ModuleType | None
) -> Any:
    """Transformers looks for the package as a model's module loads, so this loads it anew."""
    folder, class_name, width, settings, _ = architecture
    module_name = f"transformers.models.{folder}.modeling_{folder}"
    sys.modules.pop(module_name, None)
    with installed_as("causal_conv1d", package):
        cls = getattr(import_module(module_name), class_name)
    torch.manual_seed(0)
    with torch.device(device):
        model = cls(cls.config_class(**settings(width))).bfloat16()
    if kernel:
        kernel.use_in(model)
    return model


class Pass:
    """A call of a model. Training is a forward and a backward, without the optimizer."""

    def __init__(self, model: Any, which: str, inputs: Tensor) -> None:
        self.model, self.which, self.inputs = model.train(which == "training"), which, inputs
        self.steps = DECODE_STEPS if which == "decode" else 1
        self.options: dict[str, Any] = {}
        if not inputs.is_floating_point():  # An encoder takes audio, and has no cache.
            takes_cache = "cache" in inspect.signature(model.forward).parameters
            empty = import_module("transformers").DynamicCache(config=model.config)
            self.options = {"cache" if takes_cache else "past_key_values": empty, "use_cache": True}
        for _ in range(EARLIER_TURNS.get(which, 0)):
            self.infer(inputs)
        self.first_options = deepcopy(self.options)

    @torch.no_grad()
    def infer(self, inputs: Tensor) -> None:
        self.model(inputs, **self.options)

    def __call__(self) -> None:
        if self.which == "training":
            self.model(self.inputs, use_cache=False)[0].mean().backward()
            return self.model.zero_grad()
        for _ in range(self.steps):
            self.infer(self.inputs[:, :1] if self.which == "decode" else self.inputs)

    def time(self) -> float:
        """The wall clock of a step from the first cache, until the GPU is done."""
        self.options = deepcopy(self.first_options)
        return wall_time(lambda: (self(), wait_for_gpu())) / self.steps


def contender(
    name: str, which: str, package: ModuleType | None, kernel: ModuleType | None, inputs: Tensor
) -> Pass:
    call = Pass(build(MODELS[name], inputs.device.type, package, kernel), which, inputs)
    with mock.patch("torch.nn.functional.conv1d", wraps=torch.conv1d) as conv1d:
        call()  # Warms up, and catches a silent fall back to PyTorch.
    count = sum((each.kwargs.get("groups") or each.args[-1]) > 1 for each in conv1d.call_args_list)
    conv1d.reset_mock()  # It holds the tensors of each call.
    if bool(count) == bool(package or kernel):
        raise RuntimeError(f"PyTorch's convolution ran {count} times")
    return call


def cases(bench: Bench, encoders: bool = False) -> Iterator[Case]:
    import_module("transformers").logging.set_verbosity_error()
    shape = SHAPES[bench.device]
    for name, (*_, audio) in MODELS.items():
        if bool(audio) != encoders:
            continue
        draw: Any = partial(torch.randint, VOCABULARY, shape)
        if audio:
            draw = partial(torch.randn, shape[0], *audio, dtype=torch.bfloat16)
        for which in ("forward", "training") if audio else EARLIER_TURNS:
            ours = partial(contender, name, which, None)
            peers = {"stock": partial(ours, None)}
            if bench.on_gpu and dao_package() and not audio:
                peers["Dao-AILab"] = partial(contender, name, which, dao_package(), None)
            method = {"timer": lambda calls: calls[0].time, "tracks_memory": which == "training"}
            yield Case(name, which, draw, ours, peers, **method)
        build.cache_clear()
