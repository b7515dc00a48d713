"""The code that each fusion replaces, written out. Imports nothing from the product.

`around(conv, x)` runs it with any unfused `conv`, and returns a tuple of outputs.
"""

import contextlib
import dataclasses

import torch

from support.oracle import assert_close, assert_same

PASSES = "forward", "backward", "decode", "draft"  # how the main kernels' names end


@dataclasses.dataclass(frozen=True)
class Fusion:
    streams = 1  # channels of x for each of the convolution's
    reads_padding = True  # so its result there is specified only for finite x
    normalised = (False,)  # for each output
    activation = "silu"  # of its models, and so of its fused kernels

    def __str__(self):
        return type(self).__name__.lower()

    def of(self, kernel):
        """The value of `fuse`."""
        return getattr(kernel, type(self).__name__)(**dataclasses.asdict(self))

    def outputs(self, result):
        assert isinstance(result, torch.Tensor)
        return (result,)


class Unfused(Fusion):
    reads_padding = False

    def of(self, kernel):
        return None

    def around(self, conv, x):
        return (conv(x),)


class Gated(Fusion):
    streams = 3
    activation = None

    def around(self, conv, x):
        b, c, v = x.chunk(3, dim=1)
        return (c * conv(b * v),)


class Residual(Fusion):
    def around(self, conv, x):
        return (x + conv(x),)


@dataclasses.dataclass(frozen=True)
class Split(Fusion):
    sizes: tuple
    l2norm: tuple | None = None
    eps: float = 1e-6
    reads_padding = False

    def __str__(self):
        parts = [f"{size}h{head}" if head else str(size) for size, head in self._parts]
        return "+".join(parts) + f"-eps={self.eps}" * (self.eps != Split.eps)

    @property
    def _parts(self):
        return list(zip(self.sizes, self.l2norm or [None] * len(self.sizes), strict=True))

    @property
    def normalised(self):
        return tuple(head is not None for _, head in self._parts)

    def outputs(self, result):
        assert type(result) is tuple
        return result

    def around(self, conv, x):
        parts = zip(conv(x).split(self.sizes, dim=1), self._parts, strict=True)
        return tuple(self._normalise(part, head) if head else part for part, (_, head) in parts)

    def _normalise(self, part, head):
        h = part.to(torch.promote_types(part.dtype, torch.float32)).unflatten(1, (-1, head))
        h = h * torch.rsqrt((h * h).sum(2, keepdim=True) + self.eps)
        return h.flatten(1, 2).to(part.dtype)


UNFUSED = Unfused()
# One of each for 8 channels, whichever kernels serve them.
SMALL = [Gated(), Residual(), Split((4, 3, 1), (2, None, 1), eps=0.1)]
QKV = Split((128, 128, 128), (128, 128, None))
# One of each, with the channels and the width that its fused kernels serve.
MODELS = [(Gated(), 16, 3), (Residual(), 16, 4), (QKV, 384, 4)]
# LFM2, LFM3, a Canon layer and Qwen3-Next, likewise.
REAL_MODELS = {
    "LFM2": (Gated(), 2048, 3),
    "LFM3": (Gated(), 2048, 7),
    "Canon": (Residual(), 4096, 4),
    "Qwen3-Next": (Split((2048, 2048, 4096), (128, 128, None)), 8192, 4),
}


def replaced(fusion, function, x, **arguments):
    """The outputs of the written-out code, and the final states if `function` returns them."""
    states = []

    def conv(inputs):
        results = function(inputs, **arguments)
        out, *others = results if isinstance(results, tuple) else [results]
        states.extend(others)
        return out

    return *fusion.around(conv, x), *states


def assert_replaces(fusion, outs, wanted, x=None):
    """New outputs, for which `x` is given, are also dense like it and have their own memory."""
    for index, (out, want) in enumerate(zip(outs, wanted, strict=True)):
        (assert_close if fusion.normalised[index] else assert_same)(out, want, f"output {index}")
    if x is None:
        return
    strides = torch.empty_like(x, device="cpu").stride()
    order = sorted(range(x.dim()), key=lambda axis: -strides[axis])
    for out in outs:
        assert (out.dtype, out.device) == (x.dtype, x.device)
        assert (out.transpose(1, -1) if x.stride(1) == 1 else out.permute(order)).is_contiguous()
    storages = [tensor.untyped_storage().data_ptr() for tensor in (x, *outs) if tensor.numel()]
    assert len(set(storages)) == len(storages)


def are_fused(launches):
    """Whether fused kernels did all the convolving. A composition launches unfused ones."""
    main = [each for each in launches if each.kernel.endswith(PASSES)]
    return bool(main) and all(each.keys.get("fusion") for each in main)


@contextlib.contextmanager
def on_fused_kernels(kernel, native):
    """Asserts that they serve every call in the block, unless the CPU's backend does."""
    with kernel.routes.record(native.device) as launches:
        yield
    assert native.checks_index_values or are_fused(launches), launches
