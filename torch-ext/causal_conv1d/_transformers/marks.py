"""Finds where a batch's samples start, from whichever marks it has, with no host sync."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._backends.boundaries import ids_of_rows
from .._core import checks

EXPLICIT = ("seq_idx", "cu_seq_lens_q", "cu_seqlens")


class Found(NamedTuple):
    starts: Tensor  # (batch, length). A run of padding is a sample of its own.
    is_packed: Tensor
    is_tree: Tensor  # The position ids go down, and not to their lowest value.
    has_gap: Tensor  # There is padding inside a sample.
    is_plain_mask: Tensor  # The mask says no more than `starts` does.


def has(given: dict[str, Any], *names: str) -> bool:
    return any(given.get(name) is not None for name in names)


def trusted(given: dict[str, Any], tokens: Tensor) -> Tensor:
    """The starts by one mark, for `agree` to check. `tokens` has the batch's shape and device."""
    return _starts(given, "seq_idx" if has(given, "seq_idx") else "position_ids", tokens)


def agree(given: dict[str, Any], tokens: Tensor, starts: Tensor) -> Tensor:
    """Whether each mark has these starts, and the position ids are no tree."""
    names = [name for name in ("position_ids", *EXPLICIT) if has(given, name)]
    is_right = torch.stack([_starts(given, name, tokens) == starts for name in names]).all()
    if "cu_seq_lens_q" in names:  # Attention and fla get it as it is, and take no padding.
        is_right = is_right & (given["cu_seq_lens_q"][-1].to(tokens.device) == tokens.numel())
    if names != ["position_ids"]:
        return is_right
    text = _by_token(given, "position_ids", tokens)
    return is_right & ((text.diff() > 0) | (text[:, 1:] == text.amin(1, keepdim=True))).all()


def _starts(given: dict[str, Any], name: str, tokens: Tensor) -> Tensor:
    ids, step = _by_token(given, name, tokens), int(name == "position_ids")
    ids = ids.flatten() if name.startswith("cu_") else ids  # Offsets must mark each row's start.
    return pad(ids.diff() != step, (1, 0), value=True).view(tokens.shape)


def _by_token(given: dict[str, Any], name: str, tokens: Tensor) -> Tensor:
    mark = given[name].to(tokens.device)
    if name == "position_ids":
        return text_row(mark)[..., -tokens.shape[1] :].expand_as(tokens)
    if name == "seq_idx":
        checks.check_tensor(name, mark, tokens.shape, mark, checks.INDICES)
        return mark
    checks.check_flat_offsets(name, mark, tokens[:, None], may_pad=True)
    return ids_of_rows(mark, tokens[:, None])


def _beside_padding(given: dict[str, Any], name: str, tokens: Tensor, real: Tensor) -> Tensor:
    """Offsets that end at the number of real tokens skip the padding, as FlashAttention's do."""
    ids = _by_token(given, name, tokens)
    if name == "seq_idx":
        return ids
    skipping = ids.flatten()[real.long().flatten().cumsum(0) - 1].view_as(ids)
    return torch.where(given[name][-1].to(real.device) == real.sum(), skipping, ids)


def find(given: dict[str, Any], tokens: Tensor, has_cache: bool) -> Found:
    """Position ids that skip ahead pack a batch only with no mask or cache, as in attention."""
    real, ids, is_plain_mask = _read_mask(given.get("attention_mask"), tokens)
    columns = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    # The column of the real token before each real one. `cummax` would do, but ONNX lacks it.
    ranks = (real.long().cumsum(1) - 1).clamp(min=0)
    by_rank = torch.zeros_like(ranks).scatter_add(1, ranks, columns * real)
    previous, follows = by_rank.gather(1, (ranks - 1).clamp(min=0)), real & (ranks > 0)

    cuts = jumps = branches = torch.zeros_like(follows)
    ids += [_beside_padding(given, name, tokens, real) for name in EXPLICIT if has(given, name)]
    for each in ids:
        cuts = cuts | (each != each.gather(1, previous))
    if has(given, "position_ids"):
        rows, text = given["position_ids"], _by_token(given, "position_ids", tokens)
        steps = text - text.gather(1, previous)
        is_lowest = text == torch.where(real, text, text.max()).amin(1, keepdim=True)
        if rows.dim() == 3 and len(rows) == 3:
            # Time, height and width, with no row for text. Inside an image time stands still.
            is_text = (rows == rows[0]).all(0)[:, -tokens.shape[1] :].to(tokens.device)
            amid_text = is_text & is_text.roll(1, 1) & is_text.roll(-1, 1)
            steps = torch.where(is_text.all() | (is_lowest & ((steps < 0) | amid_text)), steps, 1)
        jumps, branches = steps > 1, (steps <= 0) & ~is_lowest & ~cuts
        cuts = cuts | ((steps <= 0) & is_lowest)

    ignores_jumps = has_cache or has(given, "attention_mask")
    is_packed = (follows & (cuts if ignores_jumps else cuts | jumps)).any()
    continues = follows & ~(cuts | jumps)
    gaps = continues & (previous != columns - 1)
    continues = continues | pad(~real[:, 1:] & ~real[:, :-1], (1, 0))
    return Found(~continues, is_packed, (follows & branches).any(), gaps.any(), is_plain_mask)


def text_row(positions: Tensor) -> Tensor:
    return positions[0] if positions.dim() == 3 else positions


def _read_mask(mask: Any, tokens: Tensor) -> tuple[Tensor, list[Tensor], Tensor]:
    """Returns which tokens are real, the samples' ids of a 4-D mask, and `is_plain_mask`."""
    length = tokens.shape[1]
    is_plain = tokens.new_full((), int(mask is None), dtype=torch.bool)  # jit.trace needs an int.
    if isinstance(mask, Tensor) and mask.dim() == 2:
        return mask[:, -length:].to(tokens.device, torch.bool), [], ~is_plain
    if not isinstance(mask, Tensor) or mask.shape[1:] != (1, length, length):
        return torch.ones_like(tokens, dtype=torch.bool), [], is_plain
    sees = (mask if mask.dtype == torch.bool else mask == 0)[:, 0].to(tokens.device)
    real, first = sees.diagonal(0, 1, 2), sees.int().argmax(2)
    blocks = ((first[:, :, None] == first[:, None]) & real[:, None]).tril()
    is_plain = ((sees == blocks) | ~real[:, :, None]).all()
    return real.expand_as(tokens), [(first * is_plain).expand_as(tokens)], is_plain


def restarted(given: dict[str, Any], starts: Tensor) -> Tensor:
    """Position ids at which attention cuts exactly at `starts`: the given ones, if they do."""
    columns = torch.arange(starts.shape[1], device=starts.device)
    text = columns - (columns * starts).cummax(1)[0]
    if (positions := given.get("position_ids")) is None:
        return text
    own = text_row(positions).to(text.device)
    text = torch.where(((own.diff() != 1) == starts[:, 1:]).all(), own, text)
    if positions.dim() < 3 or len(positions) == 1:
        return text
    return torch.cat([text[None], positions[-3:].to(text.device).expand(3, *text.shape)])
