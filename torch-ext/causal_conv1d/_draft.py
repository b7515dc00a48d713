"""The convolution of draft tokens, for speculative decoding."""

from __future__ import annotations

from typing import Any, SupportsIndex

from torch import Tensor

from ._checks import activation_code, as_integer
from ._fusions import Gated, Residual, Split
from ._torch import pool


def causal_conv1d_draft(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted: Tensor | None = None,
    parents: Tensor | None = None,
    windows: Tensor | None = None,
    window_indices: Tensor | None = None,
    dilation: SupportsIndex = 1,
    fuse: Gated | Residual | Split | None = None,
    pad_slot_id: SupportsIndex | None = None,
    out: Tensor | tuple[Tensor, ...] | None = None,
) -> Any:
    """Convolves draft tokens, so that decoding can resume from whichever of them is accepted.

    It has no gradient. The arguments that are not listed are as in `causal_conv1d_update`.

    Args:
        x: (B, D, L), or with `cu_seqlens` (1, D, T).
        conv_state: (slots, D, S), changed in place. The history is at the front of a slot, so the
            other functions take `conv_state[..., :H]`.
        cu_seqlens: (N + 1,) offsets that cut `x` into N sequences.
        num_accepted: (N,), how many tokens of the last call were kept, and 1 after a prefill. The
            slot then holds all but the oldest of the history and the new tokens.
        parents: (B, L) or (1, T). Makes each sequence a tree: token t follows the token
            `parents[..., t]` of its sequence. The first token follows the history.
        windows: (rows, steps, D, H). Entry [row, t] gets the state just after token t.
        window_indices: (N,), each sequence's row of `windows`. A negative one gets none.

    Returns:
        The output, with the shape and dtype of `x`.
    """
    code = activation_code(activation)
    if type(dilation) is not int:
        dilation = as_integer("dilation", dilation)
    sequences = cu_seqlens, conv_state_indices, num_accepted
    tree = parents, None, None, None
    tensors = x, conv_state, weight, bias, *sequences, *tree, windows, window_indices
    return pool.run("draft", (*tensors, code, dilation), fuse, pad_slot_id, out)


def draft_with_links(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    *,
    first_child: Tensor,
    next_sibling: Tensor,
    parents_out: Tensor,
    conv_state_indices: Tensor | None = None,
    num_accepted: Tensor | None = None,
    windows: Tensor | None = None,
    window_indices: Tensor | None = None,
    pad_slot_id: SupportsIndex | None = None,
) -> Tensor:
    """For SGLang, which gives a tree as links and wants its parents back from the same launch.

    All three are (B, L). The root, and any token that no link reaches, gets the parent 0. A link
    that names no later token is ignored, as SGLang ends its lists with -1.
    """
    sequences = None, conv_state_indices, num_accepted
    tree = None, first_child, next_sibling, parents_out
    tensors = x, conv_state, weight, bias, *sequences, *tree, windows, window_indices
    return pool.run("draft", (*tensors, activation_code(activation), 1), None, pad_slot_id, None)
