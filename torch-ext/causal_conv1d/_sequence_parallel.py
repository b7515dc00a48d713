"""The convolution of sequences that are split across ranks."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ._backends import BACKENDS
from ._core import checks
from ._core.activations import activation_code
from ._core.calls import Backward, Conv, replace
from ._core.fusion import UNFUSED
from ._core.results import Gradients, widened
from ._functions import causal_conv1d_fn
from ._run import autograd
from ._run.dtensor import is_dtensor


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
    code, dilation = activation_code(activation), checks.as_integer("dilation", dilation)
    conv = Conv(x, weight, bias, seq_idx, None, None, code, dilation, fuse=UNFUSED)
    checks.forward(conv)
    if is_dtensor(x):
        raise TypeError("x must be this rank's piece, such as x.to_local(), got a DTensor")
    if dist.get_rank(group) < 0:
        raise ValueError(f"group must include the caller, got one without rank {dist.get_rank()}")
    if weight.shape[1] == 1 or dist.get_world_size(group) == 1:
        return causal_conv1d_fn(x, weight, bias, seq_idx, activation=activation, dilation=dilation)
    return _ConvAcrossRanks.apply(group, *conv)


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


def _return_gradient(dbefore: Tensor, length: int, group: Any) -> Tensor:
    """The backward of `_columns_before`. Returns the gradient of the piece's last columns."""
    history = dbefore.shape[-1]
    dbefore = dbefore.contiguous()
    dsent = torch.zeros_like(dbefore)
    if length >= history:
        _exchange(dbefore, dsent, -1, group)
    else:
        _exchange(None, dsent, -1, group)
        dbefore[..., length:] += dsent[..., : history - length]
        _exchange(dbefore, None, -1, group)
    return dsent[..., max(history - length, 0) :]


def _gradients(conv: Conv, dout: Tensor) -> Gradients:
    fields: Any = *conv.inputs(), conv.activation, conv.dilation, [dout]
    return autograd.gradients(Backward(*fields))


def _with_history(before: Tensor, piece: Tensor, begin: int, end: int) -> Tensor:
    """The piece's columns `begin:end`, after the H columns that precede them."""
    return torch.cat([before[..., begin:], piece[..., max(begin - before.shape[-1], 0) : end]], -1)


class _Halo(NamedTuple):
    """The H columns that precede this rank's piece."""

    x: Tensor
    seq_idx: Tensor | None

    def excerpt(self, conv: Conv, begin: int, end: int) -> Conv:
        """A short convolution whose outputs, past the first H, are `begin:end` of the piece's."""
        ids = conv.seq_idx
        if ids is not None and self.seq_idx is not None:
            ids = _with_history(self.seq_idx, ids, begin, end)
        return replace(conv, x=_with_history(self.x, conv.x, begin, end), seq_idx=ids)

    def gradients(self, conv: Conv, dout: Tensor, begin: int, end: int) -> Gradients:
        """What the outputs `begin:end` add to the gradients of their excerpt, not yet rounded."""
        excerpt = self.excerpt(conv, begin, end)
        dout = F.pad(widened(dout[..., begin:end]), (conv.history(), 0))
        return _gradients(replace(excerpt, x=widened(excerpt.x)), dout)


class _ConvAcrossRanks(torch.autograd.Function):
    """The halo is the initial state. As a state carries no ids, with `seq_idx` the first H outputs
    come instead from a short convolution across the ranks' boundary.

    A gradient with terms from both sides of a boundary is added up in float32, and rounded once.
    """

    @staticmethod
    def forward(ctx: Any, group: Any, *fields: Any) -> Tensor:
        conv = Conv(*fields)
        history, ids, serve = conv.history(), conv.seq_idx, BACKENDS[conv.x.device].serve
        halo = _Halo(
            _columns_before(conv.x, history, 0, group),
            None if ids is None else _columns_before(ids, history, -1, group),
        )
        ctx.save_for_backward(*halo, *conv.inputs())
        ctx.options, ctx.group = (conv.activation, conv.dilation), group
        if ids is None:
            return serve(replace(conv, initial_states=halo.x))[0]
        (out,) = serve(conv)
        out[..., :history] = serve(halo.excerpt(conv, 0, history))[0][..., history:]
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        halo_x, halo_ids, *tensors = ctx.saved_tensors
        halo, conv = _Halo(halo_x, halo_ids), Conv(*tensors, *ctx.options)
        history, length = conv.history(), conv.x.shape[2]
        if conv.seq_idx is None:
            head = halo.gradients(conv, dout, 0, history)
            dx, dweight, dbias, _ = _gradients(replace(conv, initial_states=halo.x), dout)
        else:
            # The filter's gradients have its dtype, and autograd rounds them.
            bias = None if conv.bias is None else widened(conv.bias)
            conv = replace(conv, weight=widened(conv.weight), bias=bias)
            head = halo.gradients(conv, dout, 0, history)
            later_dout = dout.clone()
            later_dout[..., :history] = 0
            dx, dweight, dbias, _ = _gradients(conv, later_dout)
            dweight = dweight + head.dweight
            dbias = None if dbias is None or head.dbias is None else dbias + head.dbias
            # The first H inputs reach the first 2 H outputs.
            first = halo.gradients(conv, dout, 0, 2 * history).dx
            dx[..., :history] = first[..., history : 2 * history]

        begin = max(length - history, 0)
        tail = halo.gradients(conv, dout, begin, length).dx[..., history:]
        dx[..., begin:] = tail + _return_gradient(head.dx[..., :history], length, ctx.group)
        return None, dx, dweight, dbias, *(None for _ in Conv._fields[3:])
