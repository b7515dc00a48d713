"""Runs a backbone, the model that holds the layers, so that a packed batch is right or raises."""

import functools
import inspect
import re
import sys
from typing import Any

import torch
from torch import Tensor

from .._core.checks import ArgumentError
from .._core.modes import is_exporting, may_break_graph
from . import marks
from .packing import FLASH_MARKS, IN_PACKED_CALL, KEYWORD, MARKS, Packing

# The models whose every way of mixing tokens is tested. Another could leak between samples.
_KNOWN = """bailing_hybrid bamba falcon_h1 falcon_mamba glm5_next granitemoehybrid inkling inkling2
    inkling2_loop jamba kimi_linear lara_mini lfm2 lfm2_moe lfm3 liquid_codec mamba mamba2
    nemotron_h olmo_hybrid qwen3_5 qwen3_5_moe qwen3_next qwen4 qwen4_exp qwen4_moe zamba zamba2"""
_LEAK_BEFORE_5_27_1 = ("glm5_next", "granitemoehybrid", "qwen4_exp")  # Outside their blocks.
WITHOUT_KEYWORDS = ("mamba", "falcon_mamba")  # They hand no keywords down to their layers.
_CACHES = ("cache", "past_key_values", "cache_params")
_TREE = "position_ids that go down must start a sample: give each branch of a tree its own prefix"


def is_older_than(*version: int) -> bool:
    """Whether transformers is loaded, and older than `version`."""
    loaded = getattr(sys.modules.get("transformers"), "__version__", None)
    return loaded is not None and tuple(map(int, re.findall(r"\d+", loaded))) < version


class Backbone:
    """The forward of a backbone, which finds the samples and gives every part its own mark."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.parameters = inspect.getfullargspec(inspect.unwrap(cls.forward)).args[1:]
        file = next(base for base in cls.__mro__ if "forward" in vars(base)).__module__
        names = set(_KNOWN.split()) - set(_LEAK_BEFORE_5_27_1 if is_older_than(5, 27, 1) else ())
        files = {f"transformers.models.{name}.modeling_{name}" for name in names}
        self.is_known = file in files and bool(self.parameters)

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(self.parameters, args)), **kwargs}
        tokens = _tokens(given, self.parameters)
        if tokens is None:
            return self.cls.forward(model, *args, **kwargs)
        call = _Call(self, model, given, tokens)
        if torch.compiler.is_compiling():
            return call.guarded(self.cls.forward(model, **call.traced()))
        if tokens.is_meta or sys.modules["transformers.utils"].is_tracing(tokens):
            return call.guarded(self._run(model, call.traced()))
        if not call.has("attention_mask") and call.needs_no_host():
            # The check comes afterwards, so that a GPU doesn't stand idle while the host makes it.
            starts = marks.trusted(given, tokens)
            out = self._run(model, call.packed(starts))
            if marks.agree(given, tokens, starts):
                return out
        return self._run(model, call.on_host())

    def _run(self, model: Any, given: dict[str, Any]) -> Any:
        before = IN_PACKED_CALL.set(given.get(KEYWORD) is not None)
        try:
            return self.cls.forward(model, **given)
        finally:
            IN_PACKED_CALL.reset(before)


def _tokens(given: dict[str, Any], parameters: list[str]) -> Tensor | None:
    """A tensor with the batch's shape and device, or None if there is nothing to find."""
    mask, positions = given.get("attention_mask"), given.get("position_ids")
    is_custom_mask = mask is not None and getattr(mask, "ndim", None) != 2
    # With a cache, such a mask is generate's or a draft tree's, and the ids may be anything.
    is_implied = not marks.has(given, *_CACHES) if is_custom_mask else positions is not None
    is_found = KEYWORD in given or isinstance(mask, Packing)
    if is_found or not (is_implied or marks.has(given, *marks.EXPLICIT)):
        return None
    names = ("inputs_embeds", "input_ids", "latents")
    x = next((given[name] for name in names if given.get(name) is not None), None)
    # Liquid Codec's ids count upsampled steps.
    steps = positions if "latents" in parameters else x
    if x is None or steps is None or steps.shape[1] == 1:
        return None
    return x.new_empty((), dtype=torch.float32).expand(x.shape[0], steps.shape[1])


class _Call:
    """A call of a backbone that may be packed. A method that returns a dict gives its arguments."""

    def __init__(self, backbone: Backbone, model: Any, given: Any, tokens: Tensor) -> None:
        self.backbone, self.given, self.tokens = backbone, given, tokens
        self.has = functools.partial(marks.has, given)
        self.blocks, self.has_cache = model._convolving_blocks, self.has(*_CACHES)
        self.config = getattr(model.config, "text_config", model.config)
        self.is_outer = self.config is not model.config and bool(self.blocks)
        self.is_right: Tensor | None = None  # What `traced` asserts.
        is_checkpointed = getattr(model, "gradient_checkpointing", False) and model.training
        may_cache = "use_cache" in backbone.parameters
        may_cache = may_cache and not (is_checkpointed and torch.is_grad_enabled())
        wants_cache = self.has("use_cache") or getattr(self.config, "use_cache", False)
        self.makes_cache = may_cache and wants_cache and given.get("use_cache") is not False

    def obstacle(self) -> str | None:
        """Why this call can't be right if it is packed."""
        config, name, (rows, length) = self.config, self.backbone.cls.__name__, self.tokens.shape
        if self.has_cache or self.given.get("use_cache"):
            return "a cache would join packed samples: pass neither a cache nor use_cache=True"
        if not (self.backbone.is_known and self.blocks):
            return f"use_in doesn't know how this version of {name} mixes tokens: don't pack"
        if any(hasattr(block, "_kernel_repo") for block in self.blocks):
            return f"a hub kernel replaces whole blocks of {name}: to pack, pass use_kernels=False"
        if "indexed_attention" in (getattr(config, "layer_types", None) or ()) and rows > 1:
            return f"{name} keeps packed samples apart only in one row: flatten the batch"
        floor = config.log_scaling_n_floor if config.model_type == "inkling_text" else None
        if floor is not None and length > floor:
            return f"{name} scales attention by the column: pack rows of at most {floor} tokens"
        return None

    def needs_no_host(self) -> bool:
        """Whether attention and each block can cut by what the call has, plus a `seq_idx`."""
        positions, mask = self.given.get("position_ids"), self.given.get("attention_mask")
        has_text_row = positions is not None and (positions.dim() == 2 or len(positions) == 4)
        is_cut = self.has("seq_idx") and "position_ids" not in self.backbone.parameters
        keeps_mask = mask is None or (getattr(mask, "ndim", 0) != 2 and self.has(*marks.EXPLICIT))
        if not ((has_text_row or is_cut) and keeps_mask) or self.makes_cache or self.obstacle():
            return False
        needs = {block._causal_conv1d.mark_for(block, self.tokens.device) for block in self.blocks}
        if self.config._attn_implementation not in ("sdpa", "eager", "flex_attention"):
            needs.add("cu_seq_lens_q")
        return needs <= {"seq_idx"} or (None not in needs and all(map(self.has, FLASH_MARKS)))

    def packed(self, starts: Tensor, bounds: Any = None) -> dict[str, Any]:
        packing = Packing(starts, self.given.get("cu_seq_lens_q"), bounds)
        name = "attention_mask" if self.config.model_type in WITHOUT_KEYWORDS else KEYWORD
        return {**self.given, "use_cache": False, KEYWORD: packing, name: packing}

    def unpacked(self) -> dict[str, Any]:
        """Drops the marks, as a scan in PyTorch raises on them. An inner model needn't search."""
        unmarked = {name: value for name, value in self.given.items() if name not in MARKS}
        return {**unmarked, KEYWORD: None} if self.is_outer else unmarked

    def on_host(self) -> dict[str, Any]:
        found = marks.find(self.given, self.tokens, self.has_cache or self.makes_cache)
        values = torch.cat([torch.stack(found[1:]), found.starts.flatten()]).cpu()  # The one sync.
        is_packed, is_tree, has_gap, is_plain_mask = values[:4].tolist()
        if is_tree and not self.has_cache:
            raise ArgumentError(_TREE)
        if not is_packed:
            return self.unpacked()
        obstacle = self.obstacle()
        if has_gap:
            obstacle = "a packed batch can't have padding inside a sample: pad between samples"
        elif not (is_plain_mask or self.has(*marks.EXPLICIT)):
            obstacle = "beside a packed batch, attention_mask must be 2-D or causal in each sample"
        if obstacle:
            raise ArgumentError(obstacle)

        bounds = torch.cat([values[4:], values.new_ones(1)]).nonzero()[:, 0]
        offsets = bounds.to(self.tokens.device, torch.int32, non_blocking=True)
        longest = int(bounds.diff().max())
        self.given.update(zip(FLASH_MARKS, (offsets, offsets, longest, longest)))
        if is_plain_mask:
            self.given["attention_mask"] = None  # Attention ignores position_ids beside any mask.
        if "position_ids" in self.backbone.parameters:
            self.given["position_ids"] = marks.restarted(self.given, found.starts)
        return self.packed(found.starts, bounds)

    def traced(self) -> dict[str, Any]:
        """Cuts on the device if it can. Else it breaks the graph, or asserts there is no cut."""
        if self.needs_no_host():
            starts = marks.trusted(self.given, self.tokens)
            self.is_right = marks.agree(self.given, self.tokens, starts)
            torch._assert_async(self.is_right, "the marks must agree, and " + _TREE)
            return self.packed(starts)
        if not self.has_cache and torch.compiler.is_dynamo_compiling() and may_break_graph():
            return torch.compiler.disable(_Call.on_host)(self)
        found = marks.find(self.given, self.tokens, self.has_cache or self.makes_cache)
        advice = "packed samples or a tree need a graph break here: compile without fullgraph=True"
        self.is_right = ~(found.is_packed if self.has_cache else found.is_packed | found.is_tree)
        torch._assert_async(self.is_right, self.obstacle() or advice)
        return self.unpacked()

    def guarded(self, out: Any) -> Any:
        """ONNX drops asserts, so a wrong call indexes out of bounds, or else returns NaN."""
        if self.is_right is not None and is_exporting():
            is_wrong = ~self.is_right
            zero = out[0].new_zeros(1).index_select(0, is_wrong.long()[None])
            out[0].add_(zero[0]).masked_fill_(is_wrong, torch.nan)
        return out
