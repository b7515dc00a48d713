"""The registered ops, which stand for a call under compile, export, modes and subclasses.

They are defined here, not in C++, so that they exist and do the same on every backend. Only the ops
on a pool write in place: selective checkpointing and autograd need ops that return their results.
Saved programs hold these names and schemas, so a new argument goes last and has a default.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .._backends import BACKENDS, FAKE
from .._core.calls import Backward, Conv, Draft, PoolCall, Prefill, Update
from .._core.fusion import UNFUSED
from .._core.kinds import KINDS
from .._core.modes import is_known
from .._core.results import Gradients
from .._fusions import MAX_PARTS, from_arguments
from .._ops import add_op_namespace_prefix, ops
from . import flops, state_buffer
from .dtensor import is_dtensor

# Tests add "cpu", whose tensors stand in for a GPU's under the emulator.
FUSING_DEVICE_TYPES = ("cuda",)

_CONV = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor? seq_idx, Tensor? cu_seqlens, "
    "Tensor? initial_states"
)
_POOL = "Tensor x, Tensor(a!) conv_state, Tensor weight, Tensor? bias"
_OWN_PARAMETERS: dict[type, str] = {
    Conv: f"{_CONV}, ScalarType? final_dtype",
    Backward: f"{_CONV}, Tensor[] douts, Tensor? dfinal_states, bool with_dinitial",
    Update: f"{_POOL}, Tensor? cache_seqlens, Tensor? conv_state_indices",
    Prefill: f"{_POOL}, Tensor cu_seqlens, Tensor? conv_state_indices, Tensor? has_initial_state",
    Draft: f"{_POOL}, Tensor? cu_seqlens, Tensor? conv_state_indices, Tensor? num_accepted, "
    "Tensor? parents, Tensor? first_child, Tensor? next_sibling, Tensor(b!)? parents_out, "
    "Tensor(c!)? windows, Tensor? window_indices",
}
_FUSION = ", int fusion, int[] sizes, int[] head_sizes, float eps"
_FUSION_NAMES = "fusion", "sizes", "head_sizes", "eps"
_ADDED_PARAMETERS: dict[type, str] = {Draft: ", bool history_at_front=True"}


class _Op(NamedTuple):
    name: str
    kind: type
    parameters: str
    fields: tuple[str, ...]  # the name of each parameter in a call
    results: int  # A compiler takes no list from an op that writes, so unused ones are empty.


def _op(kind: type, is_fused: bool) -> _Op:
    """Such as `conv` and `conv_fused`, or `conv_update` and `conv_fused_update`."""
    name = f"conv{'_fused' * is_fused}_{KINDS[kind].name}".removesuffix("_forward")
    own, added = _OWN_PARAMETERS[kind], _ADDED_PARAMETERS.get(kind, "")
    own = own if is_fused else own.replace("Tensor[] douts", "Tensor dout")
    parameters = f"{own}, int activation, int dilation{_FUSION * is_fused}{added}"
    fields = re.findall(r"(\w+)(?:=\w+)?(?:,|$)", parameters.replace("num_accepted", "counts"))
    outputs = MAX_PARTS if is_fused else 1
    results = {Conv: outputs + 1, Backward: len(Gradients._fields)}.get(kind, outputs)
    return _Op(name, kind, parameters, tuple(fields), results)


_OPS = {kind: (_op(kind, False), _op(kind, True)) for kind in _OWN_PARAMETERS}
_ALL_OPS = [op for pair in _OPS.values() for op in pair]


def may_fuse(call: Conv | PoolCall) -> bool:
    """Whether a fused kernel may serve the call. If not, a compiler should see each step."""
    x = call.x
    return (
        call.fuse is not UNFUSED
        and call.fuse._arguments() is not None
        and x.device.type in FUSING_DEVICE_TYPES
        and x.dtype in (torch.bfloat16, torch.float16)
        and not is_dtensor(x)
        and is_known(x.stride(1) == 1)
    )


def run(call: Any) -> list[Tensor]:
    """Runs a checked call as its op. Of the options, that takes only a fusion."""
    flops.register(_FLOP_FORMULAS)
    op = _OPS[type(call)][0 if call.fuse is UNFUSED else 1]
    values = dict(zip(type(call)._fields + _FUSION_NAMES, (*call, *call.fuse._arguments())))
    if isinstance(call, Backward):
        values["dout"] = call.douts[0]
    results = getattr(ops, op.name).default(*[values[name] for name in op.fields])
    if op.results == 1 or isinstance(call, Backward):
        return [results] if op.results == 1 else list(results)
    outs = list(results[: len(call.fuse._sizes(call.x))])
    return outs if values.get("final_dtype") is None else [*outs, results[-1]]


def _call_of(op: _Op, arguments: tuple[Any, ...]) -> Any:
    values = dict(zip(op.fields, arguments))
    if "fusion" in values:
        values["fuse"] = from_arguments(*map(values.pop, _FUSION_NAMES))
    if "dout" in values:
        values["douts"] = [values.pop("dout")]
    return op.kind(**values)


def _kernel(op: _Op, is_fake: bool, *arguments: Any) -> Any:
    call = _call_of(op, arguments)
    if op.kind in (Update, Prefill, Draft):
        state_buffer.refuse_second_run(call.conv_state, call.conv_state)
    backend = FAKE if is_fake else BACKENDS[call.x.device]
    if op.kind is Backward:
        results: list[Any] = list(backend.gradients(call))
    else:  # A compiler keeps its own account of a fake tensor's version.
        results = (backend.serve(call) or backend.composed(call)) if is_fake else backend.run(call)
    states = [results.pop()] if getattr(call, "final_dtype", None) is not None else []
    results += [None] * (op.results - len(results) - len(states)) + states
    results = [call.x.new_empty(0) if result is None else result for result in results]
    return tuple(results) if op.results > 1 else results[0]


def _count_flops(op: _Op, *arguments: Any, out_val: object) -> int:
    return flops.count(_call_of(op, arguments))


_FLOP_FORMULAS = {op.name: functools.partial(_count_flops, op) for op in _ALL_OPS}


def refuse_gradient(*_: object) -> NoReturn:
    raise RuntimeError(
        "causal_conv1d_draft, causal_conv1d_update and causal_conv1d_prefill have no gradient. To "
        "train in chunks, call causal_conv1d_fn with initial_states and return_final_states=True."
    )


def _define(schema: str, kernel: Any, fake: Any, backward: Any = None, set_up: Any = None) -> None:
    name, signature = schema.split("(", 1)
    # A result's strides follow those of `x`, so a compiler must pass the ones that the fake saw.
    tags = torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides
    torch.library.define(add_op_namespace_prefix(name), f"({signature}", tags=tags)
    torch.library.impl(add_op_namespace_prefix(name), "default", kernel)
    torch.library.register_fake(add_op_namespace_prefix(name), fake)
    if backward is not None:
        torch.library.register_autograd(
            add_op_namespace_prefix(name), backward, setup_context=set_up
        )


def _define_call(op: _Op, save: Callable[..., None], backward: Callable[..., Gradients]) -> None:
    def set_up(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        conv = _call_of(op, inputs)
        save(ctx, conv, len(conv.fuse._sizes(conv.x)))

    def gradients(ctx: Any, *upstream: Any) -> tuple[Any, ...]:
        by_field = dict(zip(("x", "weight", "bias", "initial_states"), backward(ctx, upstream)))
        return tuple(map(by_field.get, op.fields))

    results = "Tensor" if op.results == 1 else f"({', '.join(['Tensor'] * op.results)})"
    kernel, fake = functools.partial(_kernel, op, False), functools.partial(_kernel, op, True)
    schema = f"{op.name}({op.parameters}) -> {results}"
    _define(schema, kernel, fake, gradients if op.kind is Conv else None, set_up)


def register(save: Callable[..., None], backward: Callable[..., Gradients]) -> None:
    """Takes the two halves of the convolution's gradient, from autograd.py."""
    if hasattr(ops, "conv"):  # Registrations outlive `sys.modules`, and so a second import.
        return
    for op in _ALL_OPS:
        _define_call(op, save, backward)
    flops.register(_FLOP_FORMULAS)
    _define(
        "conv_varlen_states(Tensor x, Tensor cu_seqlens, SymInt state_len) -> Tensor",
        kernel=lambda x, *others: BACKENDS[x.device].varlen_states(x, *others),
        fake=FAKE.varlen_states,
    )
    # A copy of the initial states. A compiler would drop a clone, and its backward would then read
    # what the final states have overwritten.
    _define(
        "snapshot(Tensor states, bool is_carried=False) -> Tensor",
        kernel=state_buffer.snapshot,
        fake=lambda states, is_carried=False: torch.empty_like(states),
        backward=lambda ctx, dout: (dout, None),
    )
    # A copy of `out` whose gradient to `source` raises. A compiler traces the backward along with
    # the forward, so the error waits inside a second op.
    _define("refuse_gradient(Tensor dout) -> Tensor", refuse_gradient, lambda d: d.new_empty(()))
    _define(
        "without_gradient(Tensor out, Tensor source) -> Tensor",
        kernel=lambda out, source: out.clone(),
        fake=lambda out, source: torch.empty_like(out),
        backward=lambda ctx, dout: (None, ops.refuse_gradient.default(dout).expand(ctx.shape)),
        set_up=lambda ctx, inputs, output: setattr(ctx, "shape", inputs[1].shape),
    )
