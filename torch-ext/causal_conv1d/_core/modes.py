"""Tells an eager call from one that PyTorch traces or transforms.

Torch has no public way to ask most of this, or only a slower one, so its private functions are
gathered here. Each has a fallback, in case a release of torch drops it.
"""

import operator
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, is_inference_mode_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling


def _private(path: str, fallback: Any) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        return fallback


# Without one of these, every call counts as traced and goes through the registered ops.
_may_be_in_functorch = _private("_C._are_functorch_transforms_active", lambda: True)
_may_be_in_jit_trace = _private("_C._is_tracing", lambda: True)
_may_have_dispatch_mode = _private("_C._len_torch_dispatch_stack", lambda: True)

_is_in_functorch = _private("_C._are_functorch_transforms_active", lambda: False)
_is_legacy_batched = _private("_C._functorch.is_legacy_batchedtensor", lambda tensor: False)
is_zero_tensor = _private("Tensor._is_zerotensor", lambda tensor: False)
_is_forward_ad_enabled = _private("_C._is_fwd_grad_enabled", lambda: False)
_saved_tensor_hooks = _private("_C._autograd._top_saved_tensors_default_hooks", lambda _: ())
_creation_meta = _private("_C._autograd._get_creation_meta", None)
# The registered ops would drop a tangent, so without the level, forward-mode AD counts as active.
_forward_ad: Any = (
    forward_ad if hasattr(forward_ad, "_current_level") else types.SimpleNamespace(_current_level=0)
)

any_requires_grad = _private(
    "_C._any_requires_grad",
    lambda *values: any(getattr(value, "requires_grad", False) for value in values),
)
# The number of the backward pass that is running, or -1.
backward_id = _private("_C._current_graph_task_id", lambda: -1)
# Takes a sequence of tensors. Kernels write through pointers, which autograd cannot see.
mark_changed = _private("_C._increment_version", torch.autograd.graph.increment_version)
dispatch_modes = _private("utils._python_dispatch._get_current_dispatch_mode_stack", list)

EAGER_TYPES = (Tensor, torch.nn.Parameter)


def is_eager(x: object) -> bool:
    """Whether `x` holds real values and nothing traces the call, so it needs no registered op."""
    return not (
        is_dynamo_compiling()
        or type(x) not in EAGER_TYPES
        or _may_have_dispatch_mode()
        or _may_be_in_functorch()
        or _forward_ad._current_level >= 0
        or _may_be_in_jit_trace()
    )


# How a call must run, for all that is watching to see it. An enum's members are slower to look up.
DIRECT = "straight to the backend"
AUTOGRAD = "eagerly, with a backward attached"
OP = "as a registered op, for a compiler, a dispatch mode or a tensor subclass"
TRANSFORM = "as PyTorch's own ops, for torch.func and forward-mode AD"
ONNX = "as the ops that ONNX has"


def mode_of(call: Any) -> str:
    if is_eager(call.x):
        if is_grad_enabled() and any_requires_grad(*call, *getattr(call, "outs", None) or ()):
            return AUTOGRAD
        return DIRECT
    if is_transformed():
        return TRANSFORM
    return ONNX if is_exporting_onnx() else OP


def is_transformed() -> bool:
    """Whether torch.func or forward-mode AD is active. They see only through PyTorch's own ops."""
    return _is_in_functorch() or _forward_ad._current_level >= 0


def is_exporting() -> bool:
    """Under torch.compile, `torch.compiler.is_exporting()` is true too before torch 2.13."""
    return getattr(torch.compiler, "_is_exporting_flag", False) or torch.jit.is_tracing()


def may_break_graph() -> bool:
    """Only for code that Dynamo is tracing: whether it does so without `fullgraph`."""
    current = _private("_dynamo.symbolic_convert.InstructionTranslator.current_tx", object)()
    return not (getattr(current, "one_graph", True) or current.error_on_graph_break)


# What `torch.compiler.assume_constant_result` does, without importing Dynamo.
may_break_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_exporting_onnx() -> bool:
    """The cheap tests come first, as the first use of `torch.onnx` imports it."""
    if is_dynamo_compiling() or not (torch.compiler.is_exporting() or _may_be_in_jit_trace()):
        return False
    return torch.onnx.is_in_onnx_export()


def is_tracing_onnx() -> bool:
    """Whether the exporter is that of `dynamo=False`, which loses a write to a view or an alias."""
    return not is_dynamo_compiling() and torch.jit.is_tracing() and torch.onnx.is_in_onnx_export()


def is_batched(douts: Sequence[Tensor], dfinal: Tensor | None) -> bool:
    """Whether a backward runs under `is_grads_batched`, which uses an older kind of vmap."""
    gradients = douts if dfinal is None else (*douts, dfinal)
    return not is_dynamo_compiling() and any(map(_is_legacy_batched, gradients))


def may_be_checkpointed() -> bool:
    """A checkpoint sets hooks, or is an `autograd.Function`, in which forward-mode AD is off.

    Its second run is in a backward. For code that Dynamo traces, it tells of the time of tracing.
    """
    return (
        _saved_tensor_hooks(True) is not None
        or not (_is_forward_ad_enabled() or is_inference_mode_enabled())
        or backward_id() != -1
    )


may_be_checkpointed._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_known(condition: Any) -> bool:
    """Whether a condition on sizes holds. False if they are unbacked: known only at run time."""
    if condition is False or condition is True:
        return condition
    if isinstance(condition, Tensor):  # Sizes are tensors under torch.jit.trace.
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # It imports SymPy.

    return guard_or_false(condition)


def require_same_shape(buffer: Tensor, result: Tensor) -> None:
    """Checks unbacked sizes at run time, for a buffer that no op sees. `copy_` would broadcast."""
    if torch.compiler.is_compiling():
        for size, wanted in zip(buffer.shape, result.shape):
            torch._check(size == wanted)


def as_index(value: Any) -> int:
    """`operator.index`. Dynamo traces a NumPy integer as a tensor, and an op needs a constant."""
    if is_dynamo_compiling() and getattr(value, "ndim", None) == 0:
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        value = torch.as_tensor(value)
        if not (value.is_floating_point() or value.is_complex()):
            return guard_scalar(value.item())  # type: ignore[return-value]
    is_array = not isinstance(value, Tensor) and getattr(value, "ndim", 0) > 0
    if is_array or not hasattr(value, "__index__"):  # Dynamo would raise an error of its own.
        raise TypeError
    return operator.index(value)


def address_of(tensor: Tensor) -> int:
    """Where a tensor's first element lies, or 0 if it is empty, traced or has no memory."""
    if is_dynamo_compiling() or type(tensor) not in EAGER_TYPES or is_transformed():
        return 0
    try:
        return tensor.data_ptr()
    except RuntimeError:  # It has no storage.
        return 0


def is_freed(tensor: Tensor) -> bool:
    """Whether a tensor has elements and an empty storage, as sharded parameters do between uses."""
    if is_dynamo_compiling() or type(tensor) not in EAGER_TYPES:
        return False
    try:
        is_empty = (tensor.is_cuda or tensor.is_cpu) and tensor.untyped_storage().nbytes() == 0
    except NotImplementedError:  # A transform's wrapper has no storage of its own.
        return False
    return is_empty and tensor.numel() > 0 and not is_zero_tensor(tensor)


def is_sealed_view(tensor: Tensor) -> bool:
    """Whether autograd refuses a write through a view, as it does after unbind or no_grad."""
    if is_dynamo_compiling() or tensor._base is None or _creation_meta is None:
        return False
    return _creation_meta(tensor).name != "DEFAULT"
