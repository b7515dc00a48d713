"""Runs a backbone, the model that holds the layers, so that a packed batch is right or raises."""

from __future__ import annotations

import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from .._core.checks import ArgumentError
from .._core.modes import may_break_graph
from . import marks
from .packing import IN_PACKED_CALL, KEYWORD, MARKS, Packing

# The models whose every way of mixing tokens is tested. Another may have one that we don't cut.
_KNOWN = """bailing_hybrid bamba falcon_h1 falcon_mamba glm5_next granitemoehybrid inkling inkling2
    inkling2_loop jamba kimi_linear lara_mini lfm2 lfm2_moe lfm3 liquid_codec mamba mamba2
    nemotron_h olmo_hybrid qwen3_5 qwen3_5_moe qwen3_next qwen4 qwen4_exp qwen4_moe zamba zamba2"""
WITHOUT_KEYWORDS = ("mamba", "falcon_mamba")  # Not even their heads hand any down.
_CACHES = ("cache", "past_key_values", "cache_params")
_TREE = "position_ids that go down must start a sample, at their lowest value: a tree needs a cache"


class Backbone:
    """The forward of a backbone, which finds the samples and gives every part its own mark."""

    def __init__(self, cls: Any) -> None:
        self.cls, self.parameters = (
            cls,
            inspect.getfullargspec(inspect.unwrap(cls.forward)).args[1:],
        )
        file = next(base for base in cls.__mro__ if "forward" in vars(base)).__module__
        self.is_known = file in {f"transformers.models.{n}.modeling_{n}" for n in _KNOWN.split()}

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(self.parameters, args)), **kwargs}
        tokens = self._tokens(given)
        if tokens is None:
            return self.cls.forward(model, *args, **kwargs)
        if torch.compiler.is_compiling():
            return self.cls.forward(model, **self._traced(model, given, tokens))
        is_traced = tokens.is_meta or sys.modules["transformers.utils"].is_tracing(tokens)
        given = (self._traced if is_traced else self._on_host)(model, given, tokens)
        before = IN_PACKED_CALL.set(given.get(KEYWORD) is not None)
        try:
            return self.cls.forward(model, **given)
        finally:
            IN_PACKED_CALL.reset(before)

    def _tokens(self, given: dict[str, Any]) -> Tensor | None:
        """A tensor with the batch's shape and device, or None if there is nothing to find."""
        mask, positions = given.get("attention_mask"), given.get("position_ids")
        is_custom_mask = mask is not None and getattr(mask, "ndim", None) != 2
        # With a cache, such a mask is generate's or a draft tree's, and the ids may be anything.
        is_implied = not _has(given, _CACHES) if is_custom_mask else positions is not None
        is_found = KEYWORD in given or isinstance(mask, Packing)
        if is_found or not (is_implied or _has(given, marks.EXPLICIT)):
            return None
        if "input_ids" in self.parameters:
            x = given.get("input_ids" if given.get("inputs_embeds") is None else "inputs_embeds")
            length = 1 if x is None else x.shape[1]
        else:  # Liquid Codec's ids count upsampled steps.
            x, length = (
                given.get(self.parameters[0]),
                1 if positions is None else positions.shape[-1],
            )
        return None if length == 1 else x.new_empty((), dtype=torch.float32).expand(len(x), length)

    def _on_host(self, model: Any, given: dict[str, Any], tokens: Tensor) -> dict[str, Any]:
        found = self._find(model, given, tokens)
        values = torch.cat([torch.stack(found[1:]), found.starts.flatten()]).cpu()  # The one sync.
        is_packed, is_tree, has_gap, is_plain_mask = values[:4].tolist()
        if is_tree and not _has(given, _CACHES):
            raise ArgumentError(_TREE)
        if not is_packed:
            return _unpacked(model, given)
        obstacle = self._obstacle(model, given, tokens)
        if has_gap:
            obstacle = "a packed batch can't have padding inside a sample: pad between samples"
        elif not (is_plain_mask or _has(given, marks.EXPLICIT)):
            obstacle = "beside a packed batch, attention_mask must be 2-D or causal in each sample"
        if obstacle:
            raise ArgumentError(obstacle)

        bounds = [*values[4:].nonzero()[:, 0].tolist(), tokens.numel()]
        offsets = torch.tensor(bounds, dtype=torch.int32, device=tokens.device)
        longest = max(end - start for start, end in zip(bounds, bounds[1:]))
        flash = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
        flash |= {"max_length_q": longest, "max_length_k": longest}  # type: ignore[dict-item]
        packed = self._packed(model, given, found.starts, Packing(found.starts, offsets, bounds))
        if is_plain_mask and packed.get("attention_mask") is given.get("attention_mask"):
            packed["attention_mask"] = None  # Attention ignores position_ids beside any mask.
        return packed | flash

    def _traced(self, model: Any, given: dict[str, Any], tokens: Tensor) -> dict[str, Any]:
        """Cuts on the device where that is enough. Else it leaves the graph, or asserts."""
        offsets, mask = given.get("cu_seq_lens_q"), given.get("attention_mask")
        needs = {
            block._causal_conv1d.mark_for(block, tokens.device)
            for block in model._convolving_blocks
        }
        if model.config._attn_implementation not in ("sdpa", "eager", "flex_attention"):
            needs.add("cu_seq_lens_q")
        has_marks = needs <= {"seq_idx"} or (offsets is not None and None not in needs)
        keeps_mask = mask is None or (_has(given, marks.EXPLICIT) and getattr(mask, "ndim", 0) != 2)
        obstacle = self._obstacle(model, given, tokens)
        is_enough = has_marks and keeps_mask and not (obstacle or self._makes_cache(model, given))
        may_leave = torch.compiler.is_dynamo_compiling() and may_break_graph()
        if may_leave and not (is_enough or _has(given, _CACHES)):
            return torch.compiler.disable(self._on_host)(model, given, tokens)

        found = self._find(model, given, tokens)
        if not _has(given, _CACHES):
            torch._assert_async(~found.is_tree, _TREE)
        if not is_enough:
            advice = "a packed batch needs a graph break here: compile without fullgraph=True"
            torch._assert_async(~found.is_packed, obstacle or advice)
            return _unpacked(model, given)
        if offsets is not None:
            alone = marks.find({"cu_seq_lens_q": offsets}, tokens, False).starts
            torch._assert_async(
                (alone == found.starts).all(), "cu_seq_lens_q must cut every sample"
            )
        return self._packed(model, given, found.starts, Packing(found.starts, offsets, None))

    def _find(self, model: Any, given: dict[str, Any], tokens: Tensor) -> marks.Found:
        is_bare = not _has(given, ("attention_mask", *_CACHES))
        return marks.find(given, tokens, is_bare and not self._makes_cache(model, given))

    def _packed(
        self, model: Any, given: dict[str, Any], starts: Tensor, packing: Packing
    ) -> dict[str, Any]:
        packed = {**given, "use_cache": False, KEYWORD: packing}
        if model.config.model_type in WITHOUT_KEYWORDS:
            packed["attention_mask"] = packing
        positions = given.get("position_ids")
        is_cut = not _has(given, ("attention_mask", *marks.EXPLICIT)) and positions.dim() == 2
        if "position_ids" in self.parameters and not is_cut:
            packed["position_ids"] = marks.restarted(positions, starts)
        return packed

    def _makes_cache(self, model: Any, given: dict[str, Any]) -> bool:
        is_checkpointed = getattr(model, "gradient_checkpointing", False) and model.training
        if "use_cache" not in self.parameters or (is_checkpointed and torch.is_grad_enabled()):
            return False
        config, use_cache = (
            getattr(model.config, "text_config", model.config),
            given.get("use_cache"),
        )
        return getattr(config, "use_cache", False) if use_cache is None else use_cache

    def _obstacle(self, model: Any, given: dict[str, Any], tokens: Tensor) -> str | None:
        """Why this call can't be right if it is packed."""
        config, name = getattr(model.config, "text_config", model.config), self.cls.__name__
        if _has(given, _CACHES) or given.get("use_cache"):
            return "a cache would join packed samples: pass neither a cache nor use_cache=True"
        if not self.is_known:
            return f"use_in doesn't know how {name} mixes tokens: don't pack, or don't call use_in"
        if any(hasattr(block, "_kernel_repo") for block in model._convolving_blocks):
            return f"a hub kernel replaces whole blocks of {name}: to pack, pass use_kernels=False"
        if "indexed_attention" in (getattr(config, "layer_types", None) or ()) and len(tokens) > 1:
            return f"{name} keeps packed samples apart only in one row: flatten the batch"
        floor = config.log_scaling_n_floor if config.model_type == "inkling_text" else None
        if floor is not None and tokens.shape[1] > floor:
            return f"{name} scales attention by the column: pack rows of at most {floor} tokens"
        return None


def _has(given: dict[str, Any], names: tuple[str, ...]) -> bool:
    return any(given.get(name) is not None for name in names)


def _unpacked(model: Any, given: dict[str, Any]) -> dict[str, Any]:
    """A scan in PyTorch raises on any mark. The keyword tells an inner model not to look again."""
    unmarked = {name: value for name, value in given.items() if name not in MARKS}
    return unmarked | {KEYWORD: None} if hasattr(model.config, "text_config") else unmarked
