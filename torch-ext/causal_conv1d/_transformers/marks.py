"""Finds where a batch's samples start, from whichever marks it has, with no host sync."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._backends.timeline import ids_of_rows
from .._core import checks

OFFSETS = ("cu_seq_lens_q", "cu_seqlens")
EXPLICIT = ("seq_idx", *OFFSETS)


class Found(NamedTuple):
    starts: Tensor  # (batch, length). A run of padding is a sample of its own.
    is_packed: Tensor
    is_tree: Tensor  # The position ids go down, and not to their lowest value.
    has_gap: Tensor  # There is padding inside a sample.
    is_plain_mask: Tensor  # The mask says no more than `starts` does.


def find(given: dict[str, Any], tokens: Tensor, cuts_at_jumps: bool) -> Found:
    """`tokens` has the batch's shape and device. Ids that jump ahead cut where attention would."""
    real, ids, is_plain_mask = _read_mask(given.get("attention_mask"), tokens)
    columns = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    latest = columns if real is None else columns.masked_fill(~real, -1).cummax(1)[0]
    previous = pad(latest[:, :-1], (1, 0), value=-1)  # The real token before each one.
    follows = previous >= 0 if real is None else real & (previous >= 0)
    previous = previous.clamp(min=0)

    if (seq_idx := given.get("seq_idx")) is not None:
        checks.check_tensor("seq_idx", seq_idx, tokens.shape, seq_idx, checks.INDICES)
        ids.append(seq_idx.to(tokens.device))
    for name in OFFSETS:
        if given.get(name) is not None:
            offsets = given[name].to(tokens.device)
            checks.check_flat_offsets(name, offsets, tokens[:, None], may_pad=True)
            ids.append(ids_of_rows(offsets, tokens[:, None]))
    cuts = jumps = branches = torch.zeros_like(follows)
    for each in ids:
        cuts = cuts | (each != each.gather(1, previous))

    if (positions := given.get("position_ids")) is not None:
        rows = positions.to(tokens.device)[..., -tokens.shape[1] :]
        text = text_row(rows).expand_as(tokens)
        steps = text - text.gather(1, previous)
        counted = text if real is None else torch.where(real, text, text.amax())
        is_lowest = text == counted.amin(1, keepdim=True)
        if rows.dim() == 3 and len(rows) == 3:
            # Time, height and width, with no row for text. Inside an image time stands still.
            is_text = (rows == rows[0]).all(0)
            amid_text = is_text & is_text.roll(1, 1) & is_text.roll(-1, 1)
            steps = torch.where(is_text.all() | (is_lowest & ((steps < 0) | amid_text)), steps, 1)
        jumps, branches = steps > 1, (steps <= 0) & ~is_lowest & ~cuts
        cuts = cuts | ((steps <= 0) & is_lowest)

    is_packed = (follows & (cuts | jumps if cuts_at_jumps else cuts)).any()
    continues = follows & ~(cuts | jumps)
    gaps = continues & (previous != columns - 1)
    if real is not None:
        continues = continues | pad(~real[:, 1:] & ~real[:, :-1], (1, 0))
    return Found(~continues, is_packed, (follows & branches).any(), gaps.any(), is_plain_mask)


def text_row(positions: Tensor) -> Tensor:
    return positions[0] if positions.dim() == 3 else positions


def _read_mask(mask: Any, tokens: Tensor) -> tuple[Tensor | None, list[Tensor], Tensor]:
    """Returns which tokens are real, the samples' ids if it has any, and whether that is all."""
    length, is_plain = tokens.shape[1], tokens.new_full((), mask is None, dtype=torch.bool)
    if isinstance(mask, Tensor) and mask.dim() == 2:
        return mask[:, -length:].to(tokens.device, torch.bool), [], ~is_plain
    if not isinstance(mask, Tensor) or mask.shape[1:] != (1, length, length):
        return None, [], is_plain
    sees = (mask if mask.dtype == torch.bool else mask == 0)[:, 0].to(tokens.device)
    real, first = sees.diagonal(0, 1, 2), sees.byte().argmax(2)
    blocks = ((first[:, :, None] == first[:, None]) & real[:, None]).tril()
    is_plain = ((sees == blocks) | ~real[:, :, None]).all()
    return real.expand_as(tokens), [(first * is_plain).expand_as(tokens)], is_plain


def restarted(positions: Tensor | None, starts: Tensor) -> Tensor:
    """Position ids at which attention cuts exactly at `starts`: the given ones, if they do."""
    columns = torch.arange(starts.shape[1], device=starts.device)
    text = columns - (columns * starts).cummax(1)[0]
    if positions is None:
        return text
    given = text_row(positions).to(text.device)
    text = torch.where(((given.diff() != 1) == starts[:, 1:]).all(), given, text)
    if positions.dim() < 3 or len(positions) == 1:
        return text
    return torch.cat([text[None], positions[-3:].to(text.device).expand(3, *text.shape)])
