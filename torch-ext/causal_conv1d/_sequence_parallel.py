"""The convolution of sequences that are split across ranks."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from . import _checks
from ._autograd import gradients
from ._backends import BACKENDS
from ._dtensor import is_dtensor
from ._tensors import Inputs
from .causal_conv1d_interface import causal_conv1d_fn


def causal_conv1d_sequence_parallel(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    activation: str | None = None,
    *,
    dilation: int = 1,
    group: dist.ProcessGroup | None = None,
) -> Tensor:
    """`causal_conv1d_fn` where each rank of `group` holds a piece of the sequences, in rank order.

    A rank sends only its last H inputs, and their ids, to the next. Every rank must make the call
    with the same options, and run its backward. Pieces may have any lengths.

    Args:
        x: (B, D, L), this rank's piece.
        seq_idx: (B, L), its ids. A sequence that spans ranks has the same id on each.
        group: the ranks that share the sequences. All of them by default.

    Returns:
        This rank's piece of the output. The gradients of `weight` and `bias` cover only this piece:
        sum them over the ranks.
    """
    code = _checks.activation_code(activation)
    _checks.forward(x, weight, bias, seq_idx, None, None, None, code, dilation)
    if is_dtensor(x):
        raise TypeError("x must be this rank's piece, such as x.to_local(), got a DTensor")
    if dist.get_rank(group) < 0:
        raise ValueError(f"group must include the caller, got one without rank {dist.get_rank()}")
    if weight.shape[1] == 1 or dist.get_world_size(group) == 1:
        return causal_conv1d_fn(x, weight, bias, seq_idx, activation=activation, dilation=dilation)
    return _SplitConv.apply(x, weight, bias, seq_idx, code, dilation, group)


def _exchange(sent: Tensor | None, received: Tensor | None, step: int, group: Any) -> None:
    """Sends to the rank `step` further on, and receives from the one opposite, where they exist."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    sides = ((dist.isend, sent, rank + step), (dist.irecv, received, rank - step))
    transfers = [
        dist.P2POp(transfer, tensor, group=group, group_peer=peer)  # type: ignore[arg-type]
        for transfer, tensor, peer in sides
        if tensor is not None and 0 <= peer < ranks
    ]
    for request in dist.batch_isend_irecv(transfers) if transfers else ():
        request.wait()


def _columns_before(piece: Tensor, history: int, fill: int, group: Any) -> Tensor:
    before = piece.new_full((*piece.shape[:-1], history), fill)
    if piece.shape[-1] >= history:
        _exchange(piece[..., -history:].contiguous(), before, 1, group)
    else:  # A short piece passes on some of what it receives.
        _exchange(None, before, 1, group)
        _exchange(torch.cat([before, piece], -1)[..., -history:].contiguous(), None, 1, group)
    return before


def _return_gradient(dx: Tensor, dbefore: Tensor, group: Any) -> None:
    """The backward of `_columns_before`, added to `dx`."""
    length, history = dx.shape[-1], dbefore.shape[-1]
    dbefore = dbefore.contiguous()
    dsent = torch.zeros_like(dbefore)
    if length >= history:
        _exchange(dbefore, dsent, -1, group)
    else:
        _exchange(None, dsent, -1, group)
        dbefore[..., length:] += dsent[..., : history - length]
        _exchange(dbefore, None, -1, group)
    own = min(length, history)
    dx[..., length - own :] += dsent[..., history - own :]


class _SplitConv(torch.autograd.Function):
    """The columns from earlier ranks are the initial state. As a state carries no ids, with
    `seq_idx` the first H outputs come instead from a short convolution across the seam.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        ids: Tensor | None,
        activation: int,
        dilation: int,
        group: Any,
    ) -> Tensor:
        history = (weight.shape[1] - 1) * dilation
        before = _columns_before(x, history, 0, group)
        ctx.options, ctx.group, ctx.history = (activation, dilation), group, history
        convolve = BACKENDS[x.device].forward
        if ids is None:
            ctx.save_for_backward(x, weight, bias, None, None, before)
            return convolve(x, weight, bias, None, None, before, None, *ctx.options)

        seam_x = torch.cat([before, x[..., :history]], -1)
        seam_ids = torch.cat([_columns_before(ids, history, -1, group), ids[:, :history]], -1)
        ctx.save_for_backward(x, weight, bias, ids, None, None, seam_x, seam_ids)
        out = convolve(x, weight, bias, ids, None, None, None, *ctx.options)
        seam = convolve(seam_x, weight, bias, seam_ids, None, None, None, *ctx.options)
        out[..., :history] = seam[..., history:]
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        saved, history = ctx.saved_tensors, ctx.history
        inputs = Inputs(*saved[:6])
        if inputs.seq_idx is None:
            dx, dweight, dbias, dbefore = gradients(inputs, dout, None, True, *ctx.options)
        else:
            seam_inputs = inputs._replace(x=saved[6], seq_idx=saved[7])
            seam_dout = F.pad(dout[..., :history], (history, 0))
            seam = gradients(seam_inputs, seam_dout, None, False, *ctx.options)
            dout = dout.clone()
            dout[..., :history] = 0
            dx, dweight, dbias, _ = gradients(inputs, dout, None, False, *ctx.options)
            dx[..., :history] += seam.dx[..., history:]
            dweight, dbefore = dweight + seam.dweight, seam.dx[..., :history]
            dbias = None if dbias is None or seam.dbias is None else dbias + seam.dbias
        assert dbefore is not None
        _return_gradient(dx, dbefore, ctx.group)
        return dx, dweight, dbias, None, None, None, None
