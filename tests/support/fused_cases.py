"""Cases with `fuse`. Each compares the call with the code that it replaces.

A case's shape is the convolution's, so a gated `x` has three times its channels.
"""

import contextlib
import dataclasses
from functools import partial

import torch

from support import oracle
from support.cases import Conv, Prefill, Update, for_oracle, learned
from support.draft_cases import Draft
from support.fusions import Fusion, Split
from support.memory import twin
from support.oracle import assert_as_close, assert_close, assert_same, exact

PASSES = "forward", "backward", "decode", "draft"  # how the main kernels' names end


def replaced(fusion, function, x, **arguments):
    """The outputs of the written-out code, and the final states if `function` returns them."""
    states = []

    def conv(inputs):
        results = function(inputs, **arguments)
        out, *others = results if isinstance(results, tuple) else [results]
        states.extend(others)
        return out

    return *fusion.around(conv, x), *states


def assert_dense_like(out, x):
    """On the axes where a stride means something."""
    assert (out.dtype, out.device) == (x.dtype, x.device)
    strides = torch.empty_like(x, device="cpu").stride()
    order = sorted(range(x.dim()), key=lambda axis: -strides[axis])
    assert (out.transpose(1, -1) if x.stride(1) == 1 else out.permute(order)).is_contiguous()


def assert_same_values(fusion, outs, wanted):
    for index, (out, want) in enumerate(zip(outs, wanted, strict=True)):
        compare = assert_close if fusion.normalised[index] else assert_same
        compare(out, want, f"output {index}")


def assert_replaces(fusion, outs, wanted, x):
    assert_same_values(fusion, outs, wanted)
    for out in outs:
        assert_dense_like(out, x)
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


@dataclasses.dataclass(frozen=True)
class Fused:
    fusion: Fusion | None = None
    large_plans: bool = False

    @property
    def stands_in_for_large(self):
        """Heads of 128 make a case wide, so its width can't decide."""
        return self.large_plans

    def _tokens(self, memory, channels, layout, padding):
        """NaN at padding, unless the fusion reads it."""
        shape = self.shape[0], channels, *self.shape[2:]
        unread = None if self.fusion.reads_padding else padding
        return self._floats(memory, shape, self.dtype, layout, unread)

    def _x(self, memory, padding):
        return self._tokens(memory, self.fusion.streams * self.shape[1], self.layout, padding)


@dataclasses.dataclass(frozen=True)
class FusedConv(Fused, Conv):
    unused: int | None = None  # an output that gets no gradient

    def _check(self, kernel, memory):
        arguments, padding, state_shape = self._arguments(memory)
        exact_arguments = for_oracle(arguments)
        x, leaves, exact_leaves = arguments["x"], learned(arguments), learned(exact_arguments)
        given = self._given_states(memory, state_shape)
        conv = partial(kernel.causal_conv1d_fn, return_final_states=bool(self.final))
        buffer = None if given is None else torch.empty_like(given)
        wanted = replaced(self.fusion, conv, **arguments, final_states_out=buffer)

        result, *states = self._call(kernel, arguments, given, fuse=self.fusion.of(kernel))
        outs = self.fusion.outputs(result)
        assert_replaces(self.fusion, outs, wanted[: len(outs)], x)
        layout = self.dout_layout or self.layout
        upstream = [self._tokens(memory, out.shape[1], layout, padding) for out in outs]
        if self.final:
            upstream.append(self._check_final(memory, states[0], wanted[-1], given, x))

        def used(tensors):
            return [each for index, each in enumerate(tensors) if index != self.unused]

        ideal = replaced(self.fusion, self._exact_conv, **exact_arguments)[: len(upstream)]
        for name, *gradients in zip(
            leaves,
            torch.autograd.grad(used([*outs, *states]), list(leaves.values()), used(upstream)),
            torch.autograd.grad(used(wanted), list(leaves.values()), used(upstream)),
            oracle.gradients(used(ideal), list(exact_leaves.values()), map(exact, used(upstream))),
            strict=True,
        ):
            assert_as_close(*gradients, f"the gradient of {name}")
        memory.assert_unchanged(but=given)

    def _exact_conv(self, x, **arguments):
        """Its input is rounded by definition, which decides the side of a ReLU's kink."""
        return oracle.conv(x + (x.to(self.dtype) - x).detach(), **arguments)


class FusedPool(Fused):
    def _wanted(self, kernel, arguments):
        names = [name for name in ("conv_state", "windows") if arguments.get(name) is not None]
        written = {name: twin(arguments[name]) for name in names}
        return replaced(self.fusion, self.function(kernel), **arguments | written), written

    def _call(self, kernel, arguments, given):
        out = None if not given else tuple(given) if isinstance(self.fusion, Split) else given[0]
        fuse = self.fusion.of(kernel)
        return self.fusion.outputs(self.function(kernel)(**arguments, fuse=fuse, out=out))

    def _compare(self, outs, wanted, x):
        if self.out:
            assert_same_values(self.fusion, outs, wanted)
        else:
            assert_replaces(self.fusion, outs, wanted, x)


@dataclasses.dataclass(frozen=True)
class FusedUpdate(FusedPool, Update):
    """The shape has two axes or three."""


@dataclasses.dataclass(frozen=True)
class FusedPrefill(FusedPool, Prefill):
    """The shape is (1, channels, tokens)."""


@dataclasses.dataclass(frozen=True)
class FusedDraft(FusedPool, Draft):
    """The shape has three axes."""
