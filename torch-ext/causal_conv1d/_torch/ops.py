"""The registered ops, which stand for a call under compile, export, modes and subclasses.

They are defined here, not in C++, so that they exist and do the same on every backend. Only the ops
on a pool write in place: selective checkpointing and autograd need ops that return their results.
Saved programs hold these names and schemas, so a new argument goes last and has a default.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._arguments import OPS, changed_by, split_conv
from .._backends import BACKENDS, FAKE, Backend, fused
from .._fusions import split_fused
from .._ops import add_op_namespace_prefix, ops
from . import autograd, flops, fused_autograd, no_gradient, state_buffer
from .fused import MAX_OUTPUTS
from .modes import mark_changed

# A result's strides follow those of `x`, so a compiler must pass the ones that the fake saw.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)

_CONV_TENSORS = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor? seq_idx, Tensor? cu_seqlens, "
    "Tensor? initial_states"
)
_POOL_TENSORS = "Tensor x, Tensor(a!) conv_state, Tensor weight, Tensor? bias"
_POOL_OPS = {
    "update": f"{_POOL_TENSORS}, Tensor? cache_seqlens, Tensor? conv_state_indices",
    "prefill": (
        f"{_POOL_TENSORS}, Tensor cu_seqlens, Tensor? conv_state_indices, Tensor? has_initial_state"
    ),
    "draft": (
        f"{_POOL_TENSORS}, Tensor? cu_seqlens, Tensor? conv_state_indices, Tensor? num_accepted, "
        "Tensor? parents, Tensor? first_child, Tensor? next_sibling, Tensor(b!)? parents_out, "
        "Tensor(c!)? windows, Tensor? window_indices"
    ),
}
_ADDED = {"draft": ", bool history_at_front=True"}
_OPTIONS = "int activation, int dilation"
_FUSED_OPTIONS = f"{_OPTIONS}, int fusion, int[] sizes, int[] head_sizes, float eps"
_FUSED_OUTPUTS = ", ".join(["Tensor"] * MAX_OUTPUTS)


def _as_tensors(results: tuple[Any, ...]) -> tuple[Tensor, ...]:
    """A result that was not asked for is an empty tensor."""
    return tuple(results[0].new_empty(0) if result is None else result for result in results)


def _conv(backend: Backend, *arguments: Any) -> tuple[Tensor, ...]:
    return _as_tensors(backend.conv(*split_conv(*arguments)))


def _conv_backward(backend: Backend, *arguments: Any) -> tuple[Tensor, ...]:
    return _as_tensors(backend.conv_backward(*split_conv(*arguments)))


def _on_pool(op: str, backend: Backend, *arguments: Any) -> Tensor:
    (call,) = OPS[op](*arguments)
    state_buffer.refuse_second_run(call.conv_state, call.conv_state)
    out = getattr(backend, op)(*call)
    if backend is not FAKE:
        mark_changed(changed_by(op, arguments))
    return out


def _conv_varlen_states(backend: Backend, *arguments: Any) -> Tensor:
    return backend.varlen_states(*arguments)


def _padded(outs: list[Tensor]) -> tuple[Tensor | None, ...]:
    return *outs, *[None] * (MAX_OUTPUTS - len(outs))


def _conv_fused(backend: Backend, *arguments: Any) -> tuple[Tensor, ...]:
    fuse, conv, final_dtype = split_fused("forward", arguments)
    final_states = fused.new_final_states(conv, fuse, final_dtype)
    return _as_tensors((*_padded(fused.forward(backend, conv, fuse, final_states)), final_states))


def _conv_fused_backward(backend: Backend, *arguments: Any) -> tuple[Tensor, ...]:
    fuse, conv, *own = split_fused("backward", arguments)
    return _as_tensors(fused.backward(backend, conv, fuse, *own))


def _fused_on_pool(op: str, backend: Backend, *arguments: Any) -> tuple[Tensor, ...]:
    if type(arguments[-1]) is bool:
        arguments = *arguments[:-5], arguments[-1], *arguments[-5:-1]
    fuse, call = split_fused(op, arguments)
    state_buffer.refuse_second_run(call.conv_state, call.conv_state)
    outs = fused.on_pool(backend, op, call, fuse)
    if backend is not FAKE:
        mark_changed(changed_by(op, call))
    return _as_tensors(_padded(outs))


def _define(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
    torch.library.define(add_op_namespace_prefix(name), schema, tags=_TAGS)
    torch.library.impl(add_op_namespace_prefix(name), "default", kernel)
    torch.library.register_fake(add_op_namespace_prefix(name), fake)


def _define_on_backends(name: str, schema: str, run: Callable[..., Any]) -> None:
    _define(
        name,
        schema,
        kernel=lambda x, *others: run(BACKENDS[x.device], x, *others),
        fake=lambda *arguments: run(FAKE, *arguments),
    )


def _register_fused() -> None:
    _define_on_backends(
        "conv_fused",
        f"({_CONV_TENSORS}, ScalarType? final_dtype, {_FUSED_OPTIONS}) "
        f"-> ({_FUSED_OUTPUTS}, Tensor)",
        _conv_fused,
    )
    torch.library.register_autograd(
        add_op_namespace_prefix("conv_fused"),
        fused_autograd.backward,
        setup_context=fused_autograd.setup_context,
    )
    _define_on_backends(
        "conv_fused_backward",
        f"({_CONV_TENSORS}, Tensor[] douts, Tensor? dfinal_states, bool with_dinitial, "
        f"{_FUSED_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor)",
        _conv_fused_backward,
    )
    for op, tensors in _POOL_OPS.items():
        _define_on_backends(
            f"conv_fused_{op}",
            f"({tensors}, {_FUSED_OPTIONS}{_ADDED.get(op, '')}) -> ({_FUSED_OUTPUTS})",
            functools.partial(_fused_on_pool, op),
        )


def _register() -> None:
    _define_on_backends(
        "conv",
        f"({_CONV_TENSORS}, ScalarType? final_dtype, {_OPTIONS}) -> (Tensor, Tensor)",
        _conv,
    )
    torch.library.register_autograd(
        add_op_namespace_prefix("conv"), autograd.backward, setup_context=autograd.setup_context
    )
    _define_on_backends(
        "conv_backward",
        f"({_CONV_TENSORS}, Tensor dout, Tensor? dfinal_states, bool with_dinitial, {_OPTIONS}) "
        "-> (Tensor, Tensor, Tensor, Tensor)",
        _conv_backward,
    )
    for op, tensors in _POOL_OPS.items():
        _define_on_backends(
            f"conv_{op}",
            f"({tensors}, {_OPTIONS}{_ADDED.get(op, '')}) -> Tensor",
            functools.partial(_on_pool, op),
        )
    _define_on_backends(
        "conv_varlen_states",
        "(Tensor x, Tensor cu_seqlens, SymInt state_len) -> Tensor",
        _conv_varlen_states,
    )

    # A copy of the initial states. A compiler would drop a clone, and its backward would then
    # read what the final states have overwritten.
    _define(
        "snapshot",
        "(Tensor states, bool is_carried=False) -> Tensor",
        kernel=state_buffer.snapshot,
        fake=lambda states, is_carried=False: torch.empty_like(states),
    )
    torch.library.register_autograd(add_op_namespace_prefix("snapshot"), lambda _, d: (d, None))

    # A copy of `out` whose gradient to `source` raises. A compiler traces the backward along with
    # the forward, so the error must wait inside a second op.
    _define(
        "without_gradient",
        "(Tensor out, Tensor source) -> Tensor",
        kernel=lambda out, source: out.clone(),
        fake=lambda out, source: torch.empty_like(out),
    )
    _define(
        "refuse_gradient",
        "(Tensor dout) -> Tensor",
        kernel=no_gradient.refuse,
        fake=lambda dout: dout.new_empty(()),
    )
    torch.library.register_autograd(
        add_op_namespace_prefix("without_gradient"),
        lambda ctx, dout: (None, ops.refuse_gradient.default(dout).expand(ctx.source_shape)),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "source_shape", inputs[1].shape),
    )


def register() -> None:
    """Registrations outlive `sys.modules`, so a second import keeps those of the first."""
    if not hasattr(ops, "conv"):
        _register()
        _register_fused()
    flops.register()
