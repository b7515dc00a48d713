"""What the engines' functions do, in the oracle's terms. Imports nothing from the product.

Each changes its arguments as the engine does. A result holds NaN where the engine leaves it unset.
"""

import torch

from support import oracle
from support.oracle import exact


def _draft(x, pool, slots, pad, given, out=None, **options):
    """Each function is a draft on the engines' layout of a slot, which leaves padding alone."""
    tokens = x.view(*x.shape[:2], -1)
    offsets = options.get("cu_seqlens")
    if offsets is not None and slots is not None:  # Either may be a longer buffer.
        options["cu_seqlens"], slots = offsets[: len(slots) + 1], slots[: len(offsets) - 1]
    tensors = map(exact, (tokens, pool, given["weight"], given["bias"]))
    activation = "silu" if given["activation"] else None
    options |= {"conv_state_indices": slots, "pad_slot_id": pad}
    result, pool[:] = oracle.draft(*tensors, activation, **options)
    out, result = torch.full_like(x, torch.nan) if out is None else out, result.view(x.shape)
    return out.copy_(result.where(result != 0, out))  # Of random inputs, only padding gives 0.


def _prefill(x, out, pool, pad, query_start_loc, cache_indices, has_initial_state, **given):
    for index, length in enumerate(query_start_loc.diff()):
        slot = index if cache_indices is None else cache_indices[index]
        if length and slot != pad and (has_initial_state is None or not has_initial_state[index]):
            pool[slot, :, : given["weight"].shape[1] - 1] = 0
    _draft(x[None], pool, cache_indices, pad, given, out[None], cu_seqlens=query_start_loc)
    return out


def vllm_prefill(x, conv_states, null_block_id, **given):
    out = torch.full_like(x, torch.nan)
    return _prefill(x.to(conv_states.dtype), out, conv_states, null_block_id, **given)


def vllm_update(x, conv_state, conv_state_indices, num_accepted_tokens, out, **given):
    inputs, offsets = x.to(conv_state.dtype), given.get("query_start_loc")
    result = inputs if out is None else out
    tokens, target = (each if offsets is None else each.T[None] for each in (inputs, result))
    slots = conv_state_indices.view(len(conv_state_indices), -1)[:, 0]
    options = {"cu_seqlens": offsets, "num_accepted": num_accepted_tokens}
    _draft(tokens, conv_state, slots, 0, given, target, **options)
    return result.to(x.dtype)


def sglang_prefill(x, conv_states, pad_slot_id, output_split_size=0, **given):
    out = _prefill(x, torch.full_like(x, torch.nan), conv_states, pad_slot_id, **given)
    return out.unflatten(0, (-1, output_split_size)).mT.contiguous() if output_split_size else out


def sglang_update(x, conv_state, conv_state_indices, num_accept_tokens, pad_slot_id, **given):
    options = {"num_accepted": num_accept_tokens, "parents": given.get("retrieve_parent_token")}
    options["windows"] = given.get("intermediate_conv_window")
    options["window_indices"] = given.get("intermediate_state_indices")
    if options["parents"] is not None:
        for row in (conv_state_indices != pad_slot_id).nonzero()[:, 0]:
            links = given["retrieve_next_token"][row], given["retrieve_next_sibling"][row]
            options["parents"][row] = torch.tensor(oracle.linked_parents(*links))
    return _draft(x, conv_state, conv_state_indices, pad_slot_id, given, **options)


def dispatch_update(x, conv_state, weight, bias, **options):
    out, conv_state[:] = oracle.update(*map(exact, (x, conv_state, weight, bias)), **options)
    return x.copy_(out.where(out != 0, x))
