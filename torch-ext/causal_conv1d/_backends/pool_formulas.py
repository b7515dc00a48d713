"""The ops that change a pool, in PyTorch's own ops. What formulas.py says holds here too."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core.calls import Draft, Prefill, Update
from .._core.modes import is_exporting_onnx, is_known
from .boundaries import offsets_are_wrong, safe_offsets, sequence_of_tokens
from .formulas import activate, precision, tap_sums, taps
from .timeline import Batched, Varlen, nan_where, select


def _given_or_own(indices: Tensor | None, count: int, device: torch.device) -> Tensor:
    return torch.arange(count, device=device) if indices is None else indices.long()


def _write_where(
    target: Tensor, indices: tuple[Tensor, ...], values: Tensor, is_written: Tensor
) -> None:
    """`target[indices] = values`, for the entries that are written. Every index is in range.

    Leaving entries out would need a sync, so they repeat one that is written, if any is.
    """
    if is_known(values.numel() == 0) or is_known(target.numel() == 0):
        return
    entries = torch.arange(is_written.shape[0], device=target.device)
    sources = torch.where(is_written, entries, is_written.int().argmax())
    is_written = is_written.view(-1, *[1] * (values.dim() - 1))
    values = torch.where(is_written, values.detach().to(target.dtype), target.detach()[indices])
    # The TorchScript tracer, which the older ONNX exporter uses, loses a write to an alias.
    target = target if is_exporting_onnx() else target.detach()
    target[tuple(index[sources] for index in indices)] = values[sources]


class _Slots:
    """The slots of a pool that a call's sequences use."""

    def __init__(self, pool: Tensor, indices: Tensor | None, count: int, dtype: torch.dtype):
        slots = _given_or_own(indices, count, pool.device)
        self.is_padding = slots < 0
        self.is_live = ~self.is_padding & (slots < pool.shape[0])
        # The output of a sequence that is not live.
        self.filler = torch.where(self.is_padding, 0.0, torch.nan).to(dtype)
        self._pool = pool.new_zeros(1, *pool.shape[1:]) if is_known(pool.shape[0] == 0) else pool
        self._slots = slots.clamp(0, self._pool.shape[0] - 1)
        self.states = self._pool.detach().index_select(0, self._slots).to(dtype)

    def write(self, states: Tensor, is_written: Tensor) -> None:
        _write_where(self._pool, (self._slots,), states, is_written)


def _rotate(states: Tensor, first: Tensor) -> Tensor:
    """Starts each state at its column `first`."""
    columns = torch.arange(states.shape[2], device=states.device)
    order = (first[:, None, None] + columns) % max(states.shape[2], 1)
    return states.gather(2, order.expand(states.shape))


def update(call: Update) -> Tensor:
    x, pool, counts = call.x, call.conv_state, call.cache_seqlens
    dtype = precision(x, pool, call.weight, call.bias)
    tokens = x.to(dtype) if x.dim() == 3 else x.to(dtype).unsqueeze(2)
    slots = _Slots(pool, call.conv_state_indices, x.shape[0], dtype)
    timeline = Batched(pool.shape[2])
    # Reduced first, so that adding to it cannot overflow.
    oldest = None if counts is None else counts.long() % max(timeline.columns, 1)
    states = slots.states if oldest is None else _rotate(slots.states, oldest)
    inputs = timeline.join(states, tokens)
    latest = timeline.last_states(inputs)
    if oldest is not None:
        latest = _rotate(latest, -oldest - tokens.shape[2])
    slots.write(latest, slots.is_live)

    out = activate(tap_sums(call, timeline, inputs), call.activation)
    out = torch.where(slots.is_live[:, None, None], out, slots.filler[:, None, None])
    return out if x.dim() == 3 else out.squeeze(2)


def prefill(call: Prefill) -> Tensor:
    x, pool, flags = call.x, call.conv_state, call.has_initial_state
    dtype = precision(x, pool, call.weight, call.bias)
    timeline = Varlen(pool.shape[2], call.cu_seqlens, x.shape[2])
    slots = _Slots(pool, call.conv_state_indices, timeline.sequences, dtype)
    is_read = None if flags is None else flags.bool()[:, None, None]
    inputs = timeline.join(select(is_read, slots.states), x.to(dtype))
    has_tokens = timeline.offsets[1:] > timeline.offsets[:-1]
    is_wrong = offsets_are_wrong(call.cu_seqlens, x.shape[2], slots.is_padding)
    slots.write(timeline.last_states(inputs), slots.is_live & has_tokens & ~is_wrong)

    def of_tokens(values: Tensor) -> Tensor:
        """Padding counts as one more sequence, with a value of 0."""
        return pad(values, (0, 1))[timeline.sequence_of]

    out = activate(timeline.tokens(tap_sums(call, timeline, inputs)), call.activation)
    return nan_where(is_wrong, torch.where(of_tokens(slots.is_live), out, of_tokens(slots.filler)))


def _parents_of_links(first_child: Tensor, next_sibling: Tensor) -> Tensor:
    """Each token looks back along its earlier siblings, for the parent of the first."""
    sought = torch.arange(first_child.shape[1], device=first_child.device).expand_as(first_child)
    parents = torch.zeros_like(sought)
    for token in reversed(range(first_child.shape[1])):
        is_child = (sought > token) & (first_child[:, token, None] == sought)
        is_sibling = (sought > token) & (next_sibling[:, token, None] == sought)
        parents = torch.where(is_child, token, parents)
        sought = torch.where(is_child, 0, torch.where(is_sibling, token, sought))
    return parents


def _columns_of_history(call: Draft, lengths: Tensor, spare: int) -> tuple[Tensor, Tensor]:
    """Where each sequence's history begins in its slot, before the call and after it."""
    counts = torch.zeros_like(lengths) if call.counts is None else call.counts.long()
    if not call.history_at_front:
        return spare - counts, spare - lengths
    return (counts, -lengths) if call.counts is None else (counts - 1, torch.full_like(lengths, -1))


def draft(call: Draft) -> Tensor:
    """Every input is an entry of one table, and a token's taps follow links back through it."""
    x, pool, device = call.x, call.conv_state, call.x.device
    dtype = precision(x, pool, call.weight, call.bias)
    batch_size, channels, length = x.shape
    tokens, columns = batch_size * length, pool.shape[2]
    history = (call.weight.shape[1] - 1) * call.dilation
    given_offsets = call.cu_seqlens
    if given_offsets is None:
        offsets = given_offsets = torch.arange(batch_size + 1, device=device) * length
    else:
        offsets = safe_offsets(given_offsets, tokens)
    begins, lengths, sequences = offsets[:-1], offsets[1:] - offsets[:-1], offsets.shape[0] - 1
    if is_known(sequences == 0) or is_known(tokens == 0):
        zeros = x.new_zeros(x.shape, dtype=dtype)
        return nan_where(offsets_are_wrong(given_offsets, tokens), zeros)
    slots = _Slots(pool, call.conv_state_indices, sequences, dtype)
    spare = columns - history
    read_columns, write_columns = _columns_of_history(call, lengths, spare)
    fits_slot = (read_columns >= 0) & (read_columns <= spare) & (write_columns + lengths <= spare)
    has_wrong_offsets = offsets_are_wrong(given_offsets, tokens, slots.is_padding)
    is_live = slots.is_live & fits_slot & ~has_wrong_offsets
    if call.windows is not None:
        rows, sizes = _given_or_own(call.window_indices, sequences, device), call.windows.shape
        is_live = is_live & (rows < sizes[0]) & (lengths <= sizes[1])

    # The table holds the tokens, and then every column of each sequence's slot.
    table = torch.cat([x.to(dtype).mT.flatten(0, 1), slots.states.mT.flatten(0, 1)])
    entries = torch.arange(table.shape[0], device=device)
    ends = read_columns.clamp(0, spare) + history
    history_ends = tokens + torch.arange(sequences, device=device) * columns + ends

    sequence_of = sequence_of_tokens(offsets, tokens)
    is_real = sequence_of < sequences
    sequence_of = sequence_of.clamp(max=sequences - 1)
    steps = entries[:tokens] - begins[sequence_of]
    parents = steps - 1
    if call.parents is not None:
        parents = call.parents.flatten().long()
        is_wrong = (steps > 0) & ((parents < 0) | (parents >= steps))
        wrong_before = pad(is_wrong.long().cumsum(0), (1, 0))
        is_live = is_live & (wrong_before[offsets[1:]] == wrong_before[begins])
    is_token_live = is_real & is_live[sequence_of]
    if call.first_child is not None and call.next_sibling is not None:
        linked = _parents_of_links(call.first_child, call.next_sibling)
        parents = linked.flatten()
        assert call.parents_out is not None
        call.parents_out.copy_(torch.where(is_live[:, None], linked, call.parents_out))
    parents = begins[sequence_of] + parents.clamp(min=0).minimum(steps - 1)
    before_tokens = torch.where(steps > 0, parents, history_ends[sequence_of] - 1)
    before = torch.cat([before_tokens, entries[tokens:] - 1])
    by_lag = [entries[:tokens]]
    for _ in range(history):
        by_lag.append(before[by_lag[-1]])

    sums = table.new_zeros(()) if call.bias is None else call.bias.to(dtype)
    for lag, tap in taps(call, dtype):
        sums = torch.addcmul(sums, tap.squeeze(1), table[by_lag[lag]])
    is_spoilt = is_real & ~slots.is_padding[sequence_of] | has_wrong_offsets
    filler = torch.where(is_spoilt, torch.nan, 0.0).to(dtype)
    out = torch.where(is_token_live[:, None], activate(sums, call.activation), filler[:, None])

    if call.windows is not None and history > 0:
        rows = rows[sequence_of]
        places = rows.clamp(0, sizes[0] - 1), steps.clamp(0, sizes[1] - 1)
        windows = table[torch.stack(by_lag[history - 1 :: -1], 1)].mT
        writes = [(call.windows, windows)]
        if call.windows.stride(1) == call.windows.stride(3):
            # In deterministic mode a GPU rewrites the whole target, so it must not overlap itself.
            writes = [(call.windows[..., at], windows[..., at]) for at in range(history)]
        for target, values in writes:
            _write_where(target, places, values, is_token_live & (rows >= 0))

    # The step of the input that each column gets. It is negative for one from the history.
    sources = torch.arange(columns, device=device) - (write_columns + history)[:, None]
    is_replaced = (sources >= -history) & (sources < lengths[:, None])
    sources = sources + torch.where(sources < 0, history_ends[:, None], begins[:, None])
    states = table[sources.clamp(0, table.shape[0] - 1)].mT
    slots.write(torch.where(is_replaced[:, None], states, slots.states), is_live & (lengths > 0))
    return out.view(batch_size, length, channels).mT


def run(call: Any) -> Tensor:
    formulas: Any = {Update: update, Prefill: prefill, Draft: draft}
    return formulas[type(call)](call)
