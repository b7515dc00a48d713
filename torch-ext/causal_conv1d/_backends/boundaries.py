"""Offsets and ids of sequences, in PyTorch's own ops and with no host sync."""

import torch
from torch import Tensor

from .._core.modes import is_exporting_onnx


def safe_offsets(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """Makes wrong offsets harmless, since on a GPU nothing has checked them."""
    offsets = torch.nn.functional.pad(cu_seqlens[1:].long().clamp(0, tokens), (1, 0))
    # ONNX has no cummax, and its runtimes check indices.
    return offsets if is_exporting_onnx() else offsets.cummax(0).values


def offsets_are_wrong(cu_seqlens: Tensor, tokens: int, is_padding: Tensor | None = None) -> Tensor:
    """Those of the padding after the last live sequence don't count: engines leave them stale."""
    offsets = cu_seqlens.long()
    is_wrong = (offsets[1:] < offsets[:-1]) | (offsets[1:] > tokens)
    if is_padding is not None:
        live = (~is_padding).long()
        is_wrong = is_wrong & (live.cumsum(0) - live < live.sum())
    return is_wrong.any() | (offsets[0] != 0)


def sequence_of_tokens(offsets: Tensor, tokens: int) -> Tensor:
    """Tokens past the last offset get the number of sequences."""
    positions = torch.arange(tokens, device=offsets.device)
    if is_exporting_onnx():  # ONNX has no searchsorted.
        return (offsets[1:, None] <= positions).sum(0)
    return torch.searchsorted(offsets[1:], positions, right=True)


def ids_of_rows(offsets: Tensor, x: Tensor) -> Tensor:
    """The `seq_idx` for offsets that count through all the rows of `x`."""
    batch_size, _, length = x.shape
    ids = sequence_of_tokens(safe_offsets(offsets, batch_size * length), batch_size * length)
    return torch.where(ids < offsets.shape[0] - 1, ids, -1).view(batch_size, length)


def unpadded_lengths(seq_idx: Tensor) -> Tensor:
    """(batch, 1): the tokens of each row, up to the last that is not padding."""
    counts = torch.arange(seq_idx.shape[1], device=seq_idx.device) + 1
    return torch.where(seq_idx >= 0, counts, 0).amax(1, keepdim=True)
