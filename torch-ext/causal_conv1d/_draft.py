"""The convolution of draft tokens, for speculative decoding."""

from typing import Any, SupportsIndex

import torch
from torch import Tensor

from ._core.activations import activation_code
from ._core.calls import Draft
from ._core.checks import ArgumentError, as_integer
from ._core.fusion import Fusion
from ._core.modes import is_known
from ._functions import pool_options
from ._run import pool


def causal_conv1d_draft(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    num_rejected: Tensor | SupportsIndex | None = None,
    parents: Tensor | None = None,
    windows: Tensor | None = None,
    window_indices: Tensor | None = None,
    dilation: SupportsIndex = 1,
    fuse: Fusion | None = None,
    pad_slot_id: SupportsIndex | None = None,
    out: Tensor | tuple[Tensor, ...] | None = None,
) -> Any:
    """Convolves draft tokens, so that decoding can resume from whichever of them is accepted.

    It has no gradient. The arguments that are not listed are as in `causal_conv1d_update`.

    Args:
        x: (B, D, L), or with `cu_seqlens` (1, D, T).
        cu_seqlens: (N + 1,) offsets that cut `x` into N sequences.
        num_rejected: (N,) or one integer, how many tokens to forget from the last call that wrote
            the slot: 0 after a prefill or an update, and at most S - H. Required where S > H.
        parents: (B, L) or (1, T). Makes each sequence a tree: token t follows the token
            `parents[..., t]` of its sequence. The first token follows the history.
        windows: (rows, steps, D, H). Entry [row, t] gets the state just after token t.
        window_indices: (N,), each sequence's row of `windows`. A negative one gets none.

    Returns:
        The output, with the shape and dtype of `x`.
    """
    code, dilation = activation_code(activation), as_integer("dilation", dilation)
    counts = num_rejected
    if not isinstance(counts, Tensor):
        counts = _same_for_all(counts, x, conv_state, weight, cu_seqlens, dilation)
    indices = cu_seqlens, conv_state_indices, counts, parents, None, None, None
    tensors = x, conv_state, weight, bias, *indices, windows, window_indices
    pad_slot_id, outs, fuse = pool_options(pad_slot_id, out, fuse)
    return pool.run(Draft(*tensors, code, dilation, False, pad_slot_id, outs, fuse))


def _same_for_all(
    count: Any, x: Any, conv_state: Any, weight: Any, cu_seqlens: Any, dilation: int
) -> Tensor | None:
    """The counts for an integer or absent `num_rejected`. None stands for zeros."""
    if count is not None:
        count = as_integer("num_rejected", count)
    if getattr(conv_state, "ndim", 0) != 3 or getattr(weight, "ndim", 0) != 2 or dilation < 1:
        return None  # The call reports it.
    spare = conv_state.shape[2] - (weight.shape[1] - 1) * dilation
    if count is None and is_known(spare > 0):
        raise ArgumentError(
            "num_rejected must be given where a slot has more columns than the history, got None. "
            "The history has moved to the end of the slot: see CHANGELOG.md."
        )
    rows = x if cu_seqlens is None else cu_seqlens
    if count is None or is_known(count == 0) or is_known(spare < 0) or not getattr(rows, "ndim", 0):
        return None
    if is_known(count < 0) or is_known(count > spare):
        raise ArgumentError(f"num_rejected must be 0 to {spare}, got {count}")
    sequences = rows.shape[0] if cu_seqlens is None else torch.sym_max(rows.shape[0] - 1, 0)
    return torch.full((sequences,), count, device=conv_state.device)


def engine_draft(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    num_accepted: Tensor | None = None,
    fuse: Fusion | None = None,
    pad_slot_id: SupportsIndex | None = None,
    out: Tensor | tuple[Tensor, ...] | None = None,
    **fields: Any,
) -> Any:
    """`causal_conv1d_draft` on the pools of vLLM and SGLang, whose history is at the front.

    With a = `num_accepted` it begins at column a - 1, and the slot then holds all but the oldest of
    the history and the tokens. Without counts it is the first H columns, before and after.

    SGLang gives a tree as links, (B, L), and wants `parents_out` from the same launch. The root
    and any unreached token get the parent 0. A link that names no later token ends its list.
    """
    pad_slot_id, outs, fuse = pool_options(pad_slot_id, out, fuse)
    fields |= {"counts": num_accepted, "activation": activation_code(activation), "fuse": fuse}
    return pool.run(
        Draft(x, conv_state, weight, bias, **fields, pad_slot_id=pad_slot_id, outs=outs)
    )
