"""Stand-ins for the functions that transformers' models call, under the same names."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn

from .. import _functions
from .._backends import formulas
from .._backends.boundaries import ids_of_rows
from .._core import checks
from .._core.activations import CODES, IDENTITY
from .._core.calls import Conv
from .._core.fusion import UNFUSED
from .._core.modes import is_exporting, is_known
from .._fusions import Gated
from .._ops import ops
from .packing import BUILD


def causal_conv1d_fn(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **kwargs: Any,
) -> Tensor:
    """`hidden_states` may start with inputs from a cache. They join the first sequence."""
    x = hidden_states
    seq_idx, offsets = _boundaries(x, kwargs, is_checked=False)
    if offsets is not None:
        seq_idx = ids_of_rows(offsets, x)
    elif isinstance(seq_idx, Tensor) and seq_idx.dim() == 2:
        cached = x.shape[-1] - seq_idx.shape[1]
        # The function refuses ids that are too many, or none.
        if not (is_known(cached <= 0) or is_known(seq_idx.shape[1] == 0)):
            seq_idx = torch.cat([seq_idx[:, 0, None].expand(-1, cached), seq_idx], 1)

    if suits_kernel(x, weight):
        fused, activation = _split(activation)
        out = _functions.causal_conv1d_fn(
            x, weight, bias, seq_idx, activation=fused, dilation=dilation
        )
    elif seq_idx is None:
        padded = nn.functional.pad(x.to(weight.dtype), ((weight.shape[1] - 1) * dilation, 0))
        out = torch.conv1d(padded, weight[:, None], bias, dilation=dilation, groups=len(weight))
    else:
        conv = Conv(x, weight, bias, seq_idx, None, None, IDENTITY, dilation, fuse=UNFUSED)
        out, _ = formulas.conv(conv, with_final=False)
    return _activate(out, activation).to(x.dtype)


def causal_conv1d_update(
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    if suits_kernel(hidden_states, weight):
        fused, later = _split(activation)
        out = _functions.causal_conv1d_update(hidden_states, conv_state, weight, bias, fused)
        return _activate(out, later)
    joined = torch.cat([conv_state, hidden_states], 2)
    conv_state.copy_(joined[..., hidden_states.shape[2] :])
    return causal_conv1d_fn(joined, weight, bias, activation)[..., conv_state.shape[2] :]


def causal_conv1d_forward(
    conv1d: nn.Conv1d,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **kwargs: Any,
) -> Any:
    """Takes the cache's state as initial states, where transformers would join it to the input."""
    x, weight, bias = hidden_states, conv1d.weight.squeeze(1), conv1d.bias
    dilation, fuse = kwargs.get("dilation", 1), kwargs.get("fuse")
    history = (weight.shape[1] - 1) * dilation
    is_served = suits_kernel(x, weight)
    # After `use_in` the backbone checks the offsets, against the padding mask too.
    seq_idx, cu_seqlens = _boundaries(x, kwargs, is_checked=hasattr(conv1d, BUILD))
    if cu_seqlens is not None and not (is_served and is_known(x.shape[0] == 1)):
        seq_idx, cu_seqlens = ids_of_rows(cu_seqlens, x), None
    if not is_served:
        if cache is not None:
            x = cache.update_conv_state(x, layer_idx, state_idx, conv_kernel_size=history + 1)
        out = causal_conv1d_fn(x, weight, bias, activation, dilation, seq_idx=seq_idx)
        return out[..., -hidden_states.shape[2] :]

    fused, later = _split(activation)
    options = {"activation": fused, "dilation": dilation, "fuse": fuse}
    state = None if cache is None else cache.get_conv_state(layer_idx, state_idx)
    is_decode = x.shape[2] == 1 and not torch.is_grad_enabled()  # An update has no gradient.
    if state is not None and is_decode and not cache.is_recording_past(layer_idx):
        out = _functions.causal_conv1d_update(x, state, weight, bias, **options)
        cache.increase_count(layer_idx, state_idx)
        return _activate(out, later)

    initial_states = None if state is None else _initial_states(state, history, cu_seqlens)
    out = _functions.causal_conv1d_fn(
        x, weight, bias, seq_idx, initial_states, cu_seqlens=cu_seqlens, **options
    )
    if cache is not None:
        _advance(cache, layer_idx, state_idx, x, history + 1, fuse)
    return _activate(out, later)


def fits(name: str, function: Any) -> bool:
    """Whether a model file's function (a module, made by `kernels`) has our parameters."""
    if not isinstance(function, nn.Module):
        return False
    ours, theirs = (
        [(each.name, each.kind) for each in inspect.signature(one).parameters.values()]
        for one in (globals()[name], type(function).forward)
    )
    return ours == theirs[1:]


def suits_kernel(x: Tensor, weight: Tensor) -> bool:
    """Otherwise core ops run, as in transformers: in an export, or on a device such as MPS."""
    return (x.is_cuda or x.is_cpu) and weight.shape[-1] <= checks.MAX_WIDTH and not is_exporting()


def _split(activation: str | None) -> tuple[str | None, str | None]:
    """The activation for the kernel, and the one for after it."""
    return (activation, None) if activation in CODES else (None, activation)


def _activate(out: Tensor, name: str | None) -> Tensor:
    return out if name is None else sys.modules["transformers.activations"].ACT2FN[name](out)


def _boundaries(x: Tensor, keywords: Any, is_checked: bool) -> tuple[Any, Any]:
    """Returns `seq_idx` and offsets, of which at least one is None.

    Offsets that end early may leave out the inputs from a cache, or the padding as FlashAttention's
    do, and nothing here tells which columns those are. With one sample in each row that is no harm.
    """
    if keywords.get("initial_states") is not None or keywords.get("return_final_states"):
        raise TypeError(
            "the layer takes neither initial_states nor return_final_states: "
            "call the function causal_conv1d_fn"
        )
    name = "cu_seq_lens_q" if keywords.get("cu_seqlens") is None else "cu_seqlens"
    offsets = keywords.get(name)
    is_unpacked = isinstance(offsets, Tensor) and is_known(offsets.numel() == x.shape[0] + 1)
    if keywords.get("seq_idx") is not None or offsets is None or is_unpacked:
        return keywords.get("seq_idx"), None
    if not (is_checked and is_known(x.shape[0] == 1)):
        checks.check_flat_offsets(name, offsets, x)
    return None, offsets


def _initial_states(state: Tensor, history: int, cu_seqlens: Tensor | None) -> Tensor:
    """A cache that records its past may hold any number of columns."""
    state = state[..., max(state.shape[2] - history, 0) :]
    columns = history - state.shape[2]
    later_sequences = 0 if cu_seqlens is None else cu_seqlens.shape[0] - 2
    if columns or later_sequences:
        state = nn.functional.pad(state, (columns, 0, 0, 0, 0, later_sequences))
    if not torch.is_grad_enabled():
        return state
    # The backward needs these columns, which `_advance` overwrites. A compiler would drop a clone.
    return ops.snapshot.default(state) if torch.compiler.is_dynamo_compiling() else state.clone()


def _advance(
    cache: Any, layer_idx: int, state_idx: int, x: Tensor, columns: int, fuse: Gated | None
) -> None:
    """Leaves the cache as transformers would, but reads only the inputs that it keeps."""
    length, is_recording = x.shape[2], cache.is_recording_past(layer_idx)
    kept = x if is_recording else x[..., -columns:]
    if fuse is not None:
        kept, _ = fuse._prologue(kept)

    state = cache.get_conv_state(layer_idx, state_idx)
    if state is None or is_recording or length < columns:
        cache.update_conv_state(kept, layer_idx, state_idx=state_idx, conv_kernel_size=columns)
        uncounted = length - kept.shape[2]
    else:
        state.copy_(kept)
        uncounted = length
    if state_idx == 0:  # A layer counts its tokens once, however many states it has.
        cache.layers[layer_idx].cumulative_length_linear.add_(uncounted)
