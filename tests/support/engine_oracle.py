"""What the engines' functions do, token by token in float64. Imports nothing from the product.

Each changes its arguments as the engine does. A result holds NaN where the engine leaves it unset.
"""

from itertools import pairwise

import torch

from support import oracle


def _sequence(x, slot, weight, bias, activation, accepted=None, parents=None):
    """Advances `slot`, (D, S), over `x`, (D, n). Returns the outputs and each token's window."""
    history, length = weight.shape[1] - 1, x.shape[1]
    start = 0 if accepted is None else int(accepted) - 1
    before = slot[:, start : start + history].double()
    taps = []
    for step in range(length):
        earlier = taps[parents[step] if parents else step - 1][:, 1:] if step else before
        taps.append(torch.cat([earlier, x[:, step, None]], 1))
    taps = torch.stack(taps)
    total = (taps * weight).sum(2) + (0 if bias is None else bias)
    kept = torch.cat([before, x], 1)[:, length if accepted is None else 1 :]
    slot[:, : kept.shape[1]] = kept
    return oracle.ACTIVATIONS["silu" if activation else None](total).T, taps[..., 1:]


def _filters(given):
    return given["weight"], given["bias"], given["activation"]


def _prefill(x, out, pool, pad, given):
    slots, flags = given["cache_indices"], given["has_initial_state"]
    for index, (begin, end) in enumerate(pairwise(given["query_start_loc"].tolist())):
        slot = index if slots is None else int(slots[index])
        if begin < end and slot != pad:
            if flags is None or not flags[index]:
                pool[slot, :, : given["weight"].shape[1] - 1] = 0
            out[:, begin:end] = _sequence(x[:, begin:end], pool[slot], *_filters(given))[0]
    return out


def _columns(x):
    return x if x.dim() == 3 else x[..., None]


def vllm_prefill(x, conv_states, null_block_id, **given):
    out = torch.full_like(x, torch.nan)
    return _prefill(x.to(conv_states.dtype), out, conv_states, null_block_id, given)


def vllm_update(x, conv_state, conv_state_indices, num_accepted_tokens, out, **given):
    inputs = x.to(conv_state.dtype)
    result = inputs if out is None else out
    if (offsets := given.get("query_start_loc")) is None:
        rows = zip(_columns(inputs), _columns(result))
    else:
        rows = [(inputs[a:b].T, result[a:b].T) for a, b in pairwise(offsets.tolist())]
    for index, (slots, (tokens, target)) in enumerate(zip(conv_state_indices, rows)):
        if (slot := int(slots.flatten()[0])) != 0 and tokens.shape[1]:
            accepted = None if num_accepted_tokens is None else num_accepted_tokens[index]
            target[:] = _sequence(tokens, conv_state[slot], *_filters(given), accepted)[0]
    return result.to(x.dtype)


def sglang_prefill(x, conv_states, pad_slot_id, output_split_size=0, **given):
    out = _prefill(x, torch.full_like(x, torch.nan), conv_states, pad_slot_id, given)
    return out.unflatten(0, (-1, output_split_size)).mT.contiguous() if output_split_size else out


def _parents(children, siblings):
    parents = [0] * len(children)
    for token, (child, sibling) in enumerate(zip(children.tolist(), siblings.tolist())):
        if child >= 0:
            parents[child] = token
        if sibling >= 0:
            parents[sibling] = parents[token]
    return parents


def sglang_update(x, conv_state, conv_state_indices, num_accept_tokens, pad_slot_id, **given):
    out = torch.full_like(x, torch.nan)
    for row, tokens in enumerate(_columns(x)):
        slot = row if conv_state_indices is None else int(conv_state_indices[row])
        if slot == pad_slot_id:
            continue
        accepted, parents = None if num_accept_tokens is None else num_accept_tokens[row], None
        if "retrieve_next_token" in given:
            links = given["retrieve_next_token"][row], given["retrieve_next_sibling"][row]
            parents = _parents(*links)
            given["retrieve_parent_token"][row] = torch.tensor(parents)
        results = _sequence(tokens, conv_state[slot], *_filters(given), accepted, parents)
        _columns(out)[row] = results[0]
        if "intermediate_conv_window" in given:
            windows = given["intermediate_conv_window"][given["intermediate_state_indices"][row]]
            for target, window in zip(windows, results[1]):
                target[:] = window
    return out


def dispatch_update(x, conv_state, cache_seqlens, conv_state_indices, **given):
    weight, bias, activation = _filters(given)
    tensors = map(oracle.exact, (x, conv_state, weight, bias))
    out, conv_state[:] = oracle.update(*tensors, activation, cache_seqlens, conv_state_indices)
    is_live = conv_state_indices >= 0
    x[is_live] = out[is_live].to(x.dtype)
    return x


FUNCTIONS = {
    "vllm": (vllm_prefill, vllm_update),
    "sglang": (sglang_prefill, sglang_update),
    "_sglang_dispatch": (None, dispatch_update),
}


def run(call, dtype):
    """Returns the result and the arguments after it."""
    arguments = call.arguments("cpu", dtype)
    return FUNCTIONS[call.adapter][call.function.endswith("update")](**arguments), arguments
