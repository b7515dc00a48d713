"""What the operator means, in float64 on the CPU. Imports nothing from the product.

Gradients come from autograd. Masks select rather than multiply, so no NaN crosses one.
"""

from itertools import pairwise

import torch
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path

ACTIVATIONS = {
    None: lambda total: total,
    "identity": lambda total: total,
    "silu": lambda total: total * torch.sigmoid(total),
    "swish": lambda total: total * torch.sigmoid(total),
    "relu": torch.relu,
}


def exact(tensor):
    """A float64 copy on the CPU, outside the graph."""
    return None if tensor is None else tensor.detach().cpu().to(torch.float64, copy=True)


def conv(
    x,
    weight,
    bias=None,
    seq_idx=None,
    initial_states=None,
    activation=None,
    cu_seqlens=None,
    dilation=1,
):
    """The output and the final states."""
    ragged = cu_seqlens is not None and seq_idx is None
    if initial_states is None:
        sequences = len(cu_seqlens) - 1 if ragged else len(x)
        initial_states = x.new_zeros(sequences, x.shape[1], (weight.shape[1] - 1) * dilation)
    if not ragged:
        return _conv_rows(x, weight, bias, seq_idx, initial_states, activation, dilation)

    offsets = cu_seqlens.tolist()
    outs, finals = [], [initial_states[:0]]
    for index, (begin, end) in enumerate(pairwise(offsets)):
        state = initial_states[index : index + 1]
        out, final = _conv_rows(x[..., begin:end], weight, bias, None, state, activation, dilation)
        outs.append(out)
        finals.append(final)
    outs.append(torch.zeros_like(x[..., offsets[-1] :]))
    return torch.cat(outs, dim=2), torch.cat(finals)


def _conv_rows(x, weight, bias, seq_idx, initial_states, activation, dilation):
    rows, _, length = x.shape
    history = initial_states.shape[2]
    inputs = torch.cat([initial_states, x], dim=2)
    if seq_idx is None or length == 0:
        ids = torch.zeros(rows, 1, history + length, dtype=torch.int64)
    else:
        ids = torch.cat([seq_idx[:, :1].expand(rows, history), seq_idx], dim=1).cpu()[:, None]
    own_id = ids[..., history:]

    total = torch.zeros_like(x) if bias is None else bias[:, None].expand_as(x)
    for tap in range(weight.shape[1]):
        window = slice(tap * dilation, tap * dilation + length)
        counts = (ids[..., window] == own_id) & (own_id >= 0)
        total = total + weight[:, tap, None] * torch.where(counts, inputs[..., window], 0)
    out = torch.where(own_id >= 0, ACTIVATIONS[activation](total), 0)

    if seq_idx is None:
        return out, inputs[..., length:]
    finals = [initial_states[:0]]
    for row_inputs, row_ids in zip(inputs, ids[:, 0], strict=True):
        real = (row_ids[history:] >= 0).nonzero()
        end = int(real[-1]) + 1 if len(real) else 0
        state, state_ids = row_inputs[None, :, end : end + history], row_ids[end : end + history]
        finals.append(torch.where(state_ids == state_ids[-1:], state, 0))
    return out, torch.cat(finals)


def _slots(sequences, conv_state_indices, pad_slot_id):
    """Each sequence's slot, negative for padding."""
    slots = range(sequences) if conv_state_indices is None else conv_state_indices.tolist()
    return [-1 if slot == pad_slot_id else slot for slot in slots]


def update(
    x,
    conv_state,
    weight,
    bias=None,
    activation=None,
    cache_seqlens=None,
    conv_state_indices=None,
    dilation=1,
    pad_slot_id=None,
):
    """The output and the new pool. A slot past the pool gives NaN, as on a GPU."""
    tokens = x if x.dim() == 3 else x[..., None]
    out, pool = torch.zeros_like(tokens), conv_state.clone()
    length, columns = tokens.shape[2], pool.shape[2]
    history = (weight.shape[1] - 1) * dilation
    for row, slot in enumerate(_slots(len(x), conv_state_indices, pad_slot_id)):
        if slot >= len(pool):
            out[row] = torch.nan
        if not 0 <= slot < len(pool):
            continue
        # A ring, turned so that its oldest column comes first, is a shifting state.
        ring = cache_seqlens is not None and columns > 0
        position = int(cache_seqlens[row]) if ring else 0
        state = pool[slot].roll(-(position % columns), 1) if ring else pool[slot]
        past = state[None, :, columns - history :]
        out[row] = _conv_rows(tokens[row, None], weight, bias, None, past, activation, dilation)[0]
        state = torch.cat([state, tokens[row]], dim=1)[:, length:]
        pool[slot] = state.roll((position + length) % columns, 1) if ring else state
    return out.reshape(x.shape), pool


def prefill(
    x, conv_state, cu_seqlens, conv_state_indices, has_initial_state=None, pad_slot_id=None, **conv
):
    """The output and the new pool. Each sequence is an update of its slot, with `conv`."""
    out, pool = torch.zeros_like(x), conv_state.clone()
    slots = _slots(len(cu_seqlens) - 1, conv_state_indices, pad_slot_id)
    for index, (begin, end) in enumerate(pairwise(cu_seqlens.tolist())):
        if begin == end or slots[index] < 0:
            continue
        state = pool[slots[index] :][:1]  # It is empty past the pool, which gives NaN.
        if has_initial_state is not None and not has_initial_state[index]:
            state.zero_()
        out[..., begin:end], state[:] = update(x[..., begin:end], state, **conv)
    return out, pool


def draft(
    x,
    conv_state,
    weight,
    bias=None,
    activation=None,
    cu_seqlens=None,
    conv_state_indices=None,
    num_rejected=None,
    num_accepted=None,
    parents=None,
    windows=None,
    window_indices=None,
    dilation=1,
    pad_slot_id=None,
):
    """The output and the new pool. It fills `windows`, as a copy would lose their overlap.

    Without `num_rejected` the pool has the engines' layout. A sequence that has a wrong parent, or
    doesn't fit its slot or its windows, gives NaN, as on a GPU.
    """
    out, pool = torch.zeros_like(x), conv_state.clone()
    history, columns = (weight.shape[1] - 1) * dilation, pool.shape[2]
    places = [(batch, 0, x.shape[2]) for batch in range(len(x))]
    if cu_seqlens is not None:
        places = [(0, begin, end) for begin, end in pairwise(cu_seqlens.tolist())]
    slots = _slots(len(places), conv_state_indices, pad_slot_id)
    for index, (slot, (batch, begin, end)) in enumerate(zip(slots, places, strict=True)):
        if slot < 0 or begin == end:
            continue
        length = end - begin
        # The history begins at `start`, and the new tokens end at `stop`.
        if num_rejected is not None:
            rejected = num_rejected if isinstance(num_rejected, int) else int(num_rejected[index])
            start, stop = columns - history - rejected, columns
        elif num_accepted is not None:
            start, stop = int(num_accepted[index]) - 1, history + length - 1
        else:
            start, stop = 0, history
        row = index if window_indices is None else int(window_indices[index])
        tree = range(-1, length) if parents is None else parents[batch, begin:end].tolist()
        fits = slot < len(pool) and 0 <= start <= columns - history and stop <= columns
        fits = fits and all(0 <= tree[token] < token for token in range(1, length))
        if windows is not None:
            fits = fits and row < len(windows) and length <= windows.shape[1]
        if not fits:
            out[batch, :, begin:end] = torch.nan
            continue

        past, tokens = pool[slot, :, start : start + history], x[batch, :, begin:end]
        paths = []  # for each token, the last H inputs up to and including it
        for token in range(length):
            before = paths[tree[token]] if token else past
            inputs = torch.cat([before, tokens[:, token, None]], dim=1)
            total = (weight * inputs[:, ::dilation]).sum(1) + (0 if bias is None else bias)
            out[batch, :, begin + token] = ACTIVATIONS[activation](total)
            paths.append(inputs[:, 1:])
            if windows is not None and row >= 0:
                windows[row, token] = paths[token]
        kept = min(stop, history + length)
        inputs = torch.cat([past, tokens], dim=1)
        pool[slot, :, stop - kept : stop] = inputs[:, history + length - kept :]
    return out, pool


def linked_parents(first_child, next_sibling):
    """The parents in one tree, from lists. They are 0 for the root and for an unreached token."""
    parents = [0] * len(first_child)
    for token, (child, sibling) in enumerate(zip(first_child, next_sibling, strict=True)):
        if token < child < len(parents):
            parents[child] = token
        if token < sibling < len(parents):
            parents[sibling] = parents[token]
    return parents


def varlen_states(x, cu_seqlens, state_len):
    states = x.new_zeros(len(cu_seqlens) - 1, x.shape[1], state_len)
    for index, (begin, end) in enumerate(pairwise(cu_seqlens.tolist())):
        kept = min(end - begin, state_len)
        states[index, :, state_len - kept :] = x[end - kept : end].T
    return states


def gradients(outputs, inputs, output_gradients):
    """As torch.autograd.grad, with zeros for an input that reaches no output."""
    loss = sum(tensor[:0].sum() for tensor in inputs)
    for output, gradient in zip(outputs, output_gradients, strict=True):
        loss = loss + (output * gradient).sum()
    return torch.autograd.grad(loss, inputs)


def _for_each_tensor(compare):
    """Lets `got` and `want` be tuples, lists or dicts of equally many tensors, too."""

    def compare_each(got, want, name="result"):
        for (path, one), other in zip(tree_leaves_with_path(got), tree_leaves(want), strict=True):
            compare(one, other, name + keystr(path))

    return compare_each


@_for_each_tensor
def assert_close(got, want, name):
    """|got - want| <= eps * |want| + 2e-5 * max|want|, and the same non-finite elements."""
    assert got.shape == want.shape, f"{name} has shape {got.shape}, not {want.shape}"
    eps = torch.finfo(got.dtype).eps
    got, want = exact(got), exact(want)
    size = want.abs().nan_to_num(nan=0, posinf=0)
    allowed = eps * size + 2e-5 * (size.max() if size.numel() else 0)
    right = torch.where(want.isfinite(), (got - want).abs() <= allowed, ~got.isfinite())
    _assert_all(right, got, want, name)


def assert_as_close(got, peer, want, name="result"):
    """As close to `want` as `peer` is, where both round on the way.

    An error may be twice the peer's largest, or what `assert_close` allows the largest element.
    """
    assert (got.shape, got.dtype) == (peer.shape, peer.dtype), f"{name} is {got.shape} {got.dtype}"
    eps = torch.finfo(got.dtype).eps
    got, peer, want = exact(got), exact(peer), exact(want)
    if want.numel():
        allowed = max(2 * (peer - want).abs().max(), (eps + 2e-5) * want.abs().max())
        _assert_all((got - want).abs() <= allowed, got, want, name)


@_for_each_tensor
def assert_same(got, want, name):
    """Equal once `want` is rounded to the dtype of `got`. A NaN equals a NaN."""
    assert got.shape == want.shape, f"{name} has shape {got.shape}, not {want.shape}"
    got, want = got.detach().cpu(), want.detach().cpu().to(got.dtype)
    _assert_all((got == want) | (got.isnan() & want.isnan()), got, want, name)


def _assert_all(right, got, want, name):
    if right.all():
        return
    wrong = (~right).nonzero()
    first = tuple(wrong[0].tolist())
    raise AssertionError(
        f"{name} {tuple(got.shape)}: {len(wrong)} of {got.numel()} elements are wrong, within "
        f"{wrong.amin(0).tolist()} to {wrong.amax(0).tolist()}; "
        f"at {first} got {got[first].item()}, want {want[first].item()}"
    )
