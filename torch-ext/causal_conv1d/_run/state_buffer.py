"""Fills the caller's `final_states_out` where autograd may be watching."""

import weakref

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from .._core import modes
from .._core.checks import ArgumentError
from .._core.modes import address_of, is_eager, is_sealed_view, may_be_checkpointed

# The states that a checkpointed function may have advanced, each with its `backward_id` then.
_advanced: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()


def is_carried(buffer: Tensor, initial_states: Tensor | None) -> bool:
    """Whether the buffer holds the initial states too."""
    if initial_states is None:
        return False
    return buffer is initial_states or 0 != address_of(buffer) == address_of(initial_states)


def refuse_second_run(buffer: Tensor, initial_states: Tensor | None) -> None:
    """Call before a write. Raises if a checkpoint reruns a call that advanced its state in place.

    A state that the checkpointed function makes itself is new in each run, and so passes.
    """
    if is_dynamo_compiling() or not may_be_checkpointed():  # A compiled op asks at run time.
        return
    if is_carried(buffer, initial_states) and address_of(buffer):
        storage, now = buffer.untyped_storage(), modes.backward_id()
        if now != -1 and _advanced.get(storage, now) != now:
            raise ArgumentError(
                "final_states_out, or a state that is advanced in place, has overwritten the "
                "initial_states that a checkpoint now needs. In a checkpointed function, work on "
                "a clone of the state and return it."
            )
        _advanced[storage] = now


def snapshot(states: Tensor, is_carried: bool = False) -> Tensor:
    """The op of that name."""
    if is_carried:
        refuse_second_run(states, states)
    return states.clone()


def fill(buffer: Tensor, final_states: Tensor, is_carried: bool) -> Tensor:
    """Returns `buffer`, or another tensor if it is not to carry the gradient of `final_states`."""
    modes.require_same_shape(buffer, final_states)
    if not (torch.is_grad_enabled() and (buffer.requires_grad or final_states.requires_grad)):
        return buffer.copy_(final_states)
    if _stays_out(buffer, is_carried):
        return _fill_outside_graph(buffer, final_states)
    if is_sealed_view(buffer):  # An unrecorded write would leave its base a false history.
        raise ArgumentError(
            "final_states_out must be a view that autograd can write to, got one from unbind, "
            "chunk, split or no_grad of a tensor with a gradient. Index that tensor instead."
        )
    if buffer.requires_grad and is_eager(buffer) and _is_whole(buffer):
        # A buffer that is used again must not lead into the freed graph of an earlier step.
        base = _base_of(buffer).detach_()
        if base is not buffer:  # A view keeps its old history until a write through another one.
            view = base.as_strided(buffer.shape, buffer.stride(), buffer.storage_offset())
            view.copy_(final_states)
            return buffer
    return buffer.copy_(final_states)


def _base_of(buffer: Tensor) -> Tensor:
    return buffer if buffer._base is None else buffer._base


def _is_whole(buffer: Tensor) -> bool:
    return buffer.numel() == _base_of(buffer).numel()


def _stays_out(buffer: Tensor, is_carried: bool) -> bool:
    """Autograd lets nothing write to a leaf that requires grad, or through a sealed view.

    A slice would draw its whole cache into the graph, which is called for only if the gradient is
    to reach the next chunk that way.
    """
    if is_compiling():  # A compiler loses the base of a view that is an input of the graph.
        return buffer.is_leaf if buffer.requires_grad else not (buffer._base is None or is_carried)
    if buffer.requires_grad:
        return _base_of(buffer).is_leaf
    return is_sealed_view(buffer) or not (_is_whole(buffer) or is_carried)


def _fill_outside_graph(buffer: Tensor, final_states: Tensor) -> Tensor:
    if is_eager(buffer):
        return buffer.detach().copy_(final_states)
    # A compiler would rebuild such an alias from the buffer, without its gradient.
    with torch.no_grad():
        buffer.copy_(final_states)
    return final_states
