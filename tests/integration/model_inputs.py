"""Tokens for a model, and the marks that pack them."""

import torch

NEW_TOKENS = 4
LENGTHS = [5, 1, 2, 9]  # Of the samples in a packed row.


def tokens(device, length=11, rows=2):
    generator = torch.Generator().manual_seed(length)
    return torch.randint(3, 95, (rows, length), generator=generator).to(device)


def marks_for(lengths, device, rows=1):
    """Every way to mark the samples of a packed batch."""
    lengths = torch.tensor(lengths)
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    ids = torch.repeat_interleave(lengths)
    positions = torch.arange(len(ids)) - offsets[ids]
    marks = {"position_ids": positions.view(rows, -1), "seq_idx": ids.int().view(rows, -1)}
    marks |= {"cu_seq_lens_q": offsets, "cu_seqlens": offsets}
    return {name: mark.to(device) for name, mark in marks.items()}
