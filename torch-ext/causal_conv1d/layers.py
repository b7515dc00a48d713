"""Stateless layers that `kernels` puts in place of transformers' functions of the same names."""

import inspect
from typing import Any

from torch import nn

from . import _transformers

__all__ = ["causal_conv1d_fn", "causal_conv1d_forward", "causal_conv1d_update"]


def _layer(function: Any) -> type[nn.Module]:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    # `kernels` refuses a layer whose parameters differ from those of transformers' function.
    own, its = (list(inspect.signature(f).parameters.values()) for f in (forward, function))
    vars(forward)["__signature__"] = inspect.Signature([own[0], *its])
    forward.__qualname__ = f"{function.__name__}.forward"  # Pickles of a model find it by name.
    # An update has no gradient, but transformers maps it in training mode too.
    members = {"forward": forward, "has_backward": True, "can_torch_compile": True}
    return type(function.__name__, (nn.Module,), members)


causal_conv1d_forward = _layer(_transformers.convolution.causal_conv1d_forward)
causal_conv1d_fn = _layer(_transformers.convolution.causal_conv1d_fn)
causal_conv1d_update = _layer(_transformers.convolution.causal_conv1d_update)
