"""Lays each sequence's state and tokens out along one axis, so that every tap is a slice of it.

Values that must not count are dropped by selecting: a product with 0 would let a NaN through.
"""

import torch
from torch import Tensor

from .._core.calls import Conv
from .._core.modes import is_known
from .boundaries import ids_of_rows, safe_offsets, sequence_of_tokens, unpadded_lengths


def select(mask: Tensor | None, values: Tensor) -> Tensor:
    return values if mask is None else torch.where(mask, values, 0.0)


def nan_where(mask: Tensor, values: Tensor) -> Tensor:
    return torch.where(mask, torch.nan, values)


def concatenate(*parts: Tensor, like: Tensor) -> Tensor:
    """Joins along time, in the layout of `like`: a transposing copy is several times slower."""
    if is_known(like.stride(1) == 1):
        return torch.cat([part.transpose(1, 2) for part in parts], 1).transpose(1, 2)
    return torch.cat(parts, 2)


def zero_columns(like: Tensor, columns: int) -> Tensor:
    return like.new_zeros(like.shape[0], like.shape[1], columns)


class Batched:
    """One timeline for each batch entry: `columns` of state, then the tokens.

    Its `inputs` have an output at each position but the first `columns`.
    """

    def __init__(self, columns: int, seq_idx: Tensor | None = None) -> None:
        self.columns = columns
        self.ids = None
        if seq_idx is not None and not is_known(seq_idx.shape[1] == 0):
            state_ids = seq_idx.narrow(1, 0, 1).expand(-1, columns)
            self.ids = torch.cat([state_ids, seq_idx], 1).unsqueeze(1)

    def shifted(self, inputs: Tensor, lag: int) -> Tensor:
        """The value `lag` positions before each output."""
        return inputs.narrow(2, self.columns - lag, inputs.shape[2] - self.columns)

    def mask(self, lag: int) -> Tensor | None:
        """Where that value counts, or None for everywhere. With no lag: which outputs are real."""
        if self.ids is None:
            return None
        ids = self.shifted(self.ids, 0)
        return (self.shifted(self.ids, lag) == ids) & (ids >= 0)

    def join(self, states: Tensor | None, tokens: Tensor) -> Tensor:
        before = zero_columns(tokens, self.columns) if states is None else states.to(tokens.dtype)
        return concatenate(before, tokens, like=tokens)

    def tokens(self, outputs: Tensor) -> Tensor:
        """The outputs that belong to tokens."""
        return outputs

    def outputs(self, tokens: Tensor) -> Tensor:
        """The transpose of `tokens`."""
        return tokens

    def first_states(self, inputs: Tensor) -> Tensor:
        return inputs[..., : self.columns]

    def last_states(self, inputs: Tensor) -> Tensor:
        """The states just after each entry's last real token."""
        if self.ids is None:
            return inputs[..., inputs.shape[2] - self.columns :]
        positions, is_kept = self.last_columns()
        return select(is_kept, inputs.gather(2, positions.expand(-1, inputs.shape[1], -1)))

    def add_last_states(self, inputs: Tensor, states: Tensor) -> Tensor:
        """Adds the transpose of `last_states`."""
        if self.ids is None:
            before, last = inputs.split([inputs.shape[2] - self.columns, self.columns], 2)
            return concatenate(before, last + states, like=inputs)
        positions, is_kept = self.last_columns()
        return inputs.scatter_add(2, positions.expand_as(states), select(is_kept, states))

    def last_columns(self) -> tuple[Tensor, Tensor]:
        """The positions of the last states' columns, and whether each is of the last sequence.

        In a row of only padding they are those of the first state, which passes through.
        """
        assert self.ids is not None
        lengths = unpadded_lengths(self.shifted(self.ids, 0)[:, 0]).unsqueeze(1)
        positions = lengths + torch.arange(self.columns, device=lengths.device)
        ids = self.ids.gather(2, positions)
        return positions, ids == ids[..., -1:]


class Varlen(Batched):
    """One timeline: state, tokens, state, tokens, and at the end a state of zeros and padding.

    No position is gathered or written twice, which keeps the gradients deterministic.
    """

    def __init__(self, columns: int, cu_seqlens: Tensor, tokens: int) -> None:
        super().__init__(columns)
        self.offsets = safe_offsets(cu_seqlens, tokens)
        self.sequences = cu_seqlens.shape[0] - 1
        self.sequence_of = sequence_of_tokens(self.offsets, tokens)
        device = cu_seqlens.device
        self._outputs = torch.arange(tokens, device=device) + self.sequence_of * columns
        states = torch.arange(self.sequences * columns, device=device).view(self.sequences, columns)
        self._first = (states + self.offsets[:-1, None]).flatten()
        self._last = (states + self.offsets[1:, None]).flatten()
        is_real = torch.zeros(tokens + self.sequences * columns, dtype=torch.bool, device=device)
        self._is_real = is_real.scatter(0, self._outputs, self.sequence_of < self.sequences)

    def mask(self, lag: int) -> Tensor:
        return self._is_real

    def join(self, states: Tensor | None, tokens: Tensor) -> Tensor:
        inputs = tokens.new_zeros(1, tokens.shape[1], self.columns + self._is_real.shape[0])
        inputs = inputs.index_copy(2, self._outputs + self.columns, tokens)
        if states is None:
            return inputs
        return inputs.index_copy(2, self._first, self._flat(states.to(tokens.dtype)))

    def tokens(self, outputs: Tensor) -> Tensor:
        return outputs.index_select(2, self._outputs)

    def outputs(self, tokens: Tensor) -> Tensor:
        return self.shifted(self.join(None, tokens), 0)

    def first_states(self, inputs: Tensor) -> Tensor:
        return self._states_at(inputs, self._first)

    def last_states(self, inputs: Tensor) -> Tensor:
        return self._states_at(inputs, self._last)

    def add_last_states(self, inputs: Tensor, states: Tensor) -> Tensor:
        return inputs.index_add(2, self._last, self._flat(states))

    def _states_at(self, inputs: Tensor, positions: Tensor) -> Tensor:
        states = inputs[0].index_select(1, positions)
        return states.view(inputs.shape[1], self.sequences, self.columns).transpose(0, 1)

    def _flat(self, states: Tensor) -> Tensor:
        return states.transpose(0, 1).reshape(1, states.shape[1], self.sequences * self.columns)


def timeline_for(conv: Conv, has_states: bool) -> Batched:
    if conv.cu_seqlens is None or conv.seq_idx is not None:
        return Batched(conv.history(), conv.seq_idx)
    if has_states:
        return Varlen(conv.history(), conv.cu_seqlens, conv.x.shape[2])
    # Ids keep the sequences apart without a gap for each.
    return Batched(conv.history(), ids_of_rows(conv.cu_seqlens, conv.x))
