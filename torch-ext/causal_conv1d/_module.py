"""The convolution as a module, for new models."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from ._core import checks
from ._core.activations import activation_code
from ._core.checks import ArgumentError, check_range
from ._core.fusion import Fusion
from ._core.modes import is_known, is_tracing_onnx, is_transformed
from ._functions import causal_conv1d_fn, causal_conv1d_update
from ._fusions import Split, as_fusion


class CausalConv1d(nn.Conv1d):
    """A causal depthwise convolution of tokens, with the parameters of a depthwise `nn.Conv1d`.

    `activation`, `dilation` and `fuse` are as in `causal_conv1d_fn`. With `fuse=Gated()`, the input
    has 3 times `channels`. It is an `nn.Conv1d` because transformers initialises a module by its
    class, and leaves the memory of an unknown one unset.
    """

    def __init__(
        self,
        channels: int,
        kernel_size: int = 4,
        *,
        bias: bool = True,
        activation: str | None = None,
        dilation: int = 1,
        fuse: Fusion | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        channels = check_range("channels", channels, 1)
        kernel_size = check_range("kernel_size", kernel_size, 1, checks.MAX_WIDTH)
        widest = checks.MAX_HISTORY // max(kernel_size - 1, 1)
        dilation = check_range("dilation", dilation, 1, widest)
        activation_code(activation)
        fuse = None if fuse is None else as_fusion(fuse)
        if isinstance(fuse, Split) and sum(fuse.sizes) != channels:
            raise ArgumentError(
                f"the sizes of fuse must add up to the {channels} channels, got {fuse.sizes}"
            )
        history = (kernel_size - 1) * dilation
        geometry: dict[str, Any] = {"padding": history, "dilation": dilation, "groups": channels}
        super().__init__(
            channels, channels, kernel_size, **geometry, bias=bias, device=device, dtype=dtype
        )
        self.channels, self.activation, self.fuse = channels, activation, fuse

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "groups" not in state:  # It was pickled without the attributes of an `nn.Conv1d`.
            sizes = {name: state.pop(name) for name in ("channels", "kernel_size", "dilation")}
            state = vars(CausalConv1d(**sizes, device="meta")) | state
        super().__setstate__(state)

    def new_state(self, batch: int) -> Tensor:
        """The zero state of `batch` sequences, with the device and dtype of the weight."""
        check_range("batch", batch, 0)  # Its result would freeze a traced size.
        shape: Any = (batch, self.channels, self.padding[0])
        like_weight: dict[str, Any] = {"device": self.weight.device, "dtype": self.weight.dtype}
        return torch.empty_permuted(shape, (0, 2, 1), **like_weight).zero_()

    def forward(
        self,
        x: Tensor,
        state: Tensor | None = None,
        *,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> Any:
        """Returns a tensor with the axes of `x`, or with `fuse=Split(...)` a tuple of them.

        Args:
            x: (B, L, D), or (T, D) for a batch of one.
            state: the inputs before `x`, from `new_state`. It is advanced in place, and must not
                require grad.
            seq_idx: (B, L) or (T,) ids of packed sequences.
            cu_seqlens: (N + 1,) offsets that cut a batch of one into N sequences, with N states.
        """
        is_flat = isinstance(x, Tensor) and x.dim() == 2
        channels = self.channels * (1 if self.fuse is None else self.fuse._slices)
        axes = ("tokens",) if is_flat else ("batch", "length")
        checks.check_tensor("x", x, (*axes, channels), x)
        if is_flat:
            rows = state.shape[0] if isinstance(state, Tensor) and state.dim() == 3 else 1
            if cu_seqlens is None and is_known(rows > 1):  # A decode step of shape (B, D).
                raise ArgumentError(
                    f"a 2-D x is one sequence, but state has {rows}: "
                    "for one token of each, pass x[:, None]"
                )
            x = x[None]
            if isinstance(seq_idx, Tensor) and seq_idx.dim() == 1:
                seq_idx = seq_idx[None]

        def as_tokens(out: Tensor) -> Tensor:
            return out.transpose(1, 2).squeeze(0) if is_flat else out.transpose(1, 2)

        out = self._convolve(x.transpose(1, 2), state, seq_idx, cu_seqlens)
        return tuple(map(as_tokens, out)) if isinstance(out, tuple) else as_tokens(out)

    def extra_repr(self) -> str:
        return (
            f"{self.channels}, kernel_size={self.kernel_size[0]}, bias={self.bias is not None}, "
            f"activation={self.activation!r}, dilation={self.dilation[0]}, fuse={self.fuse}"
        )

    def _convolve(
        self, x: Tensor, state: Tensor | None, seq_idx: Tensor | None, cu_seqlens: Tensor | None
    ) -> Any:
        weight, bias = self.weight.squeeze(1), self.bias
        options: dict[str, Any] = {
            "activation": self.activation,
            "dilation": self.dilation[0],
            "fuse": self.fuse,
        }
        if state is None:
            return causal_conv1d_fn(x, weight, bias, seq_idx, cu_seqlens=cu_seqlens, **options)

        if seq_idx is not None and cu_seqlens is not None:
            raise ArgumentError("seq_idx and cu_seqlens must not both be given with a state")
        self._check_state(state, x, cu_seqlens)
        is_packed = seq_idx is not None or cu_seqlens is not None
        has_gradients = torch.is_grad_enabled() or is_transformed()
        if not (is_packed or has_gradients) and is_known(x.shape[2] == 1):
            return causal_conv1d_update(x, state, weight, bias, **options)
        if has_gradients and is_tracing_onnx():  # It would lose the write to the alias below.
            return torch.no_grad()(self._convolve)(x, state, seq_idx, cu_seqlens)
        if has_gradients:
            state = state.detach()  # This alias joins the graph, in place of the caller's tensor.
        return causal_conv1d_fn(
            x, weight, bias, seq_idx, state, True, state, cu_seqlens=cu_seqlens, **options
        )[0]

    def _check_state(self, state: Tensor, x: Tensor, cu_seqlens: Tensor | None) -> None:
        sequences = x.shape[0] if cu_seqlens is None else checks.check_offsets(cu_seqlens, x)
        shape = (sequences, self.channels, self.padding[0])
        checks.check_tensor("state", state, shape, x, written=True)
        has_tangent = is_transformed() and forward_ad.unpack_dual(state).tangent is not None
        if state.requires_grad or has_tangent:
            raise ArgumentError(
                "state must not require grad or have a tangent, as it is overwritten. To learn "
                "a state, pass it to causal_conv1d_fn as initial_states."
            )
        if state.dtype != x.dtype and state.dtype.itemsize <= x.dtype.itemsize:
            raise ArgumentError(
                f"state must hold the {x.dtype} values of x exactly, got {state.dtype}"
            )
