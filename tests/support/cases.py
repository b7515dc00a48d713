"""A case describes one call; its `check` makes the call and compares it with the oracle.

A call with `fuse` is compared with the code that it replaces.
"""

import dataclasses
import math
import zlib
from functools import partial
from itertools import accumulate

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from support import oracle
from support.fusions import UNFUSED, Fusion, Split, assert_replaces, replaced
from support.memory import LAYOUTS, Memory, poisoned_allocations, twin
from support.oracle import assert_as_close, assert_close, assert_same, exact

# A GPU plans small inputs apart. With this route, they reach the kernels of large ones.
LARGE_PLANS = {"fill_threads": 0}


@dataclasses.dataclass(frozen=True)
class Case:
    shape: tuple  # of the convolution, so a gated x has three times its channels
    layout: str = "cl"
    dtype: torch.dtype = torch.bfloat16
    width: int = 4
    dilation: int = 1
    activation: str | None = "silu"
    bias: bool = True
    weight_dtype: torch.dtype | None = None  # these three default to `dtype`
    bias_dtype: torch.dtype | None = None
    state_dtype: torch.dtype | None = None
    index_dtype: torch.dtype = torch.int32
    state_layout: str = "cl"
    side_layout: str = "cf"  # of the weight, the bias and the indices
    lengths: tuple | None = None  # of the sequences in cu_seqlens
    fusion: Fusion = UNFUSED
    large_plans: bool = False  # for a wide case, as heads of 128 make a fused one

    def __str__(self):
        words = [type(self).__name__.lower(), "x".join(map(str, self.shape)), str(self.layout)]
        for field in dataclasses.fields(self)[2:]:
            value = getattr(self, field.name)
            if isinstance(value, tuple) and len(value) > 8:
                value = f"[{len(value)}]"
            if value != field.default:
                words.append(f"{field.name}={value}")
        return "-".join(words).replace("torch.", "").replace(" ", "")

    @property
    def history(self):
        return (self.width - 1) * self.dilation

    @property
    def is_fused(self):
        return self.fusion != UNFUSED

    @property
    def stands_in_for_large(self):
        """Narrow cases run with LARGE_PLANS, and wider ones with their own."""
        return self.large_plans or (self.shape[1] < 64 and not self.is_fused)

    def check(self, kernel, device, margin=0):
        memory = Memory(device, zlib.crc32(str(self).encode()), margin)
        with poisoned_allocations(device):
            self._check(kernel, memory)

    def _values(self, memory, *shape):
        values = memory.values(*shape)
        # The tolerance scales with the largest result, so among very few none may cancel to ~0.
        return values.abs() + 0.25 if self.shape[1] < 4 else values

    def _floats(self, memory, shape, dtype, layout, unread=None):
        """Random values, with NaN where `unread` says that nothing may depend on them."""
        values = self._values(memory, *shape)
        if unread is not None and layout in LAYOUTS:
            values.masked_fill_(unread, torch.nan)
        return memory.place(values, dtype or self.dtype, layout)

    def _x(self, memory, padding):
        """NaN at padding, unless the fusion reads it."""
        shape = self.shape[0], self.fusion.streams * self.shape[1], *self.shape[2:]
        unread = None if self.fusion.reads_padding else padding
        return self._floats(memory, shape, self.dtype, self.layout, unread)

    def _indices(self, memory, values, dtype=None):
        if values is None:
            return None
        return memory.place(values, dtype or self.index_dtype, self.side_layout)

    def _offsets(self, memory):
        offsets = None if self.lengths is None else [0, *accumulate(self.lengths)]
        return self._indices(memory, offsets)

    def _filter(self, memory):
        channels = self.shape[1]
        weight = self._values(memory, channels, self.width) / self.width**0.5
        arguments = {
            "weight": memory.place(weight, self.weight_dtype or self.dtype, self.side_layout),
            "activation": self.activation,
            "dilation": self.dilation,
        }
        if self.bias:
            arguments["bias"] = self._floats(memory, [channels], self.bias_dtype, self.side_layout)
        return arguments

    def _compare(self, outs, wanted, x):
        """`x` is None if the outputs were given."""
        if self.is_fused:
            return assert_replaces(self.fusion, outs, wanted, x)
        assert_close(outs, wanted, "out")
        if x is not None:
            assert (outs[0].dtype, outs[0].device) == (x.dtype, x.device)
            assert outs[0].stride() == torch.empty_like(x).stride()


def for_oracle(arguments):
    """Keyword arguments with every tensor on the CPU, and floats in float64."""

    def convert(tensor):
        return exact(tensor) if tensor.is_floating_point() else tensor.cpu()

    converted = tree_map_only(torch.Tensor, convert, dict(arguments))
    if arguments.get("windows") is not None:  # A plain copy of sliding ones wouldn't overlap.
        converted["windows"] = twin(arguments["windows"], exact)
    return converted


def on_the_oracle(name, arguments):
    """The output of a call on a pool, and the new values of the arguments that it writes."""
    arguments = for_oracle(arguments)
    out, pool = getattr(oracle, name)(**arguments)
    windows = {} if arguments.get("windows") is None else {"windows": arguments["windows"]}
    return out, {"conv_state": pool, **windows}


def assert_does(wanted, out, arguments):
    """Compares a call's output and its arguments with what `on_the_oracle` gave before it."""
    assert_close(out, wanted[0], "out")
    assert_same({name: arguments[name] for name in wanted[1]}, wanted[1])


def learned(arguments):
    """Makes each float of a convolution require a gradient, and returns them by name."""
    names = "x", "weight", "bias", "initial_states"
    return {name: arguments[name].requires_grad_() for name in names if name in arguments}


def beside_the_oracle(conv, arguments, upstream, channels=slice(None)):
    """The results and gradients of `conv` on some channels, by name, and then the oracle's.

    `upstream` has the gradient of the output, and may have that of the final states.
    """

    def picked(tensor):
        return tensor[:, channels] if tensor.dim() == 3 else tensor[channels]

    leaves = learned(arguments)
    results = tree_leaves(conv(**arguments, return_final_states=len(upstream) == 2))
    results += torch.autograd.grad(results, list(leaves.values()), upstream)

    leaves = learned({name: exact(picked(leaf)) for name, leaf in leaves.items()})
    wanted = oracle.conv(**arguments | leaves)[: len(upstream)]
    wanted += oracle.gradients(wanted, list(leaves.values()), map(exact, map(picked, upstream)))
    names = ["out", "final_states"][: len(upstream)] + [f"d{name}" for name in leaves]
    return dict(zip(names, map(picked, results))), dict(zip(names, wanted))


def assert_new_states(states, x):
    assert (states.dtype, states.device) == (x.dtype, x.device)
    assert states.stride(1) == 1 or states.shape[1] == 1 or states.numel() == 0


@dataclasses.dataclass(frozen=True)
class Conv(Case):
    """causal_conv1d_fn, forward and backward."""

    initial: bool = False
    final: str | None = None  # "new", "given", or "aliased" with the initial states
    ids: str | None = None  # the seq_idx: "packed", "padded", "scattered" or "rare"
    unpadded: tuple | None = None  # with `ids`, where each row's right padding begins
    dout_layout: str | None = None  # defaults to `layout`
    unused: int | None = None  # an output that gets no gradient

    def _seq_idx(self, memory):
        rows, _, length = self.shape
        if self.ids is None:
            return None
        if self.ids == "scattered":  # an id comes back after others, inside one window
            return torch.randint(-1, 3, (rows, length), generator=memory.generator)
        run = max(length / 3, 1) if self.ids == "rare" else max(self.history, length / 24, 3)
        ids = (torch.rand(rows, length, generator=memory.generator) < 1 / run).cumsum(1)
        if self.ids == "padded":
            ids = torch.where((ids + torch.arange(rows)[:, None]) % 3 == 1, -1 - ids % 2, ids)
        if self.unpadded:
            ids.masked_fill_(torch.arange(length) >= torch.tensor(self.unpadded)[:, None], -1)
        # These ids differ only in their upper halves.
        return ids * 2**32 if self.index_dtype == torch.int64 else ids

    def _arguments(self, memory):
        """Also where the padding is, and the shape of the states."""
        rows, channels, length = self.shape
        ids = self._seq_idx(memory)
        ragged = self.lengths is not None and ids is None
        padding = None if ids is None else ids[:, None] < 0
        if ragged:
            padding = torch.arange(length) >= sum(self.lengths)
        state_shape = len(self.lengths) if ragged else rows, channels, self.history

        arguments = {"x": self._x(memory, padding), **self._filter(memory)}
        arguments.update(seq_idx=self._indices(memory, ids), cu_seqlens=self._offsets(memory))
        if self.initial or self.final == "aliased":
            arguments["initial_states"] = self._states(memory, state_shape)
        return arguments, padding, state_shape

    def _check(self, kernel, memory):
        arguments, padding, state_shape = self._arguments(memory)
        exact_arguments = for_oracle(arguments)
        x, leaves, exact_leaves = arguments["x"], learned(arguments), learned(exact_arguments)
        given = self._states(memory, state_shape) if self.final in ("given", "aliased") else None
        conv = partial(kernel.causal_conv1d_fn, return_final_states=bool(self.final))
        wanted = ideal = replaced(self.fusion, self._exact_conv, **exact_arguments)
        if self.is_fused:
            buffer = None if given is None else torch.empty_like(given)
            wanted = replaced(self.fusion, conv, **arguments, final_states_out=buffer)

        if self.final == "aliased":
            arguments["initial_states"] = given.copy_(arguments["initial_states"])
        result = conv(**arguments, final_states_out=given, fuse=self.fusion.of(kernel))
        result, *states = result if self.final else [result]
        outs = self.fusion.outputs(result)
        self._compare(outs, wanted[: len(outs)], x)
        upstream = [self._dout(memory, out.shape, padding, exact_arguments) for out in outs]
        upstream += [self._check_final(memory, each, wanted[-1], given, x) for each in states]

        def used(tensors):
            return [tensors[index] for index in range(len(upstream)) if index != self.unused]

        def gradients(results):
            return torch.autograd.grad(used(results), list(leaves.values()), used(upstream))

        got = dict(zip(leaves, gradients([*outs, *states])))
        want = oracle.gradients(used(ideal), [*exact_leaves.values()], map(exact, used(upstream)))
        if self.is_fused:
            for name, peer, best in zip(got, gradients(wanted), want, strict=True):
                assert_as_close(got[name], peer, best, f"the gradient of {name}")
        else:
            assert_close(got, want, "gradients")
        memory.assert_unchanged(but=given)

    def _exact_conv(self, x, **arguments):
        """A fusion rounds its input by definition, which decides the side of a ReLU's kink."""
        return oracle.conv(x + (x.to(self.dtype) - x).detach() if self.is_fused else x, **arguments)

    def _check_final(self, memory, states, want, given, x):
        """Returns a gradient for them."""
        assert_same(states, want, "final_states")
        if given is None:
            assert_new_states(states, x)
        else:
            assert states is given
        return self._floats(memory, states.shape, states.dtype, self.state_layout)

    def _states(self, memory, shape):
        return self._floats(memory, shape, self.state_dtype, self.state_layout)

    def _dout(self, memory, shape, padding, exact_arguments):
        layout = self.dout_layout or self.layout
        values = self._values(memory, *shape)
        if self.activation == "relu" and not self.is_fused:  # At the kink, rounding picks the side.
            total, _ = oracle.conv(**exact_arguments | {"activation": None})
            values.masked_fill_(total.abs() < 1e-5, 0)
        if padding is not None and layout in LAYOUTS and not self.fusion.reads_padding:
            values.masked_fill_(padding, torch.nan)
        return memory.place(values, self.dtype, layout)


@dataclasses.dataclass(frozen=True)
class PoolCase(Case):
    spare_columns: int = 0  # of the state, beyond the history
    slots: tuple | None = None  # conv_state_indices
    pool: int | None = None  # how many slots; defaults to as few as will do
    pad_slot_id: int | None = None
    out: str | None = None  # the layout of a given one, or "x" for a call in place

    @property
    def sequence_lengths(self):
        return [math.prod(self.shape[2:])] * self.shape[0] if self.lengths is None else self.lengths

    @property
    def live_slots(self):
        """Each sequence's slot, negative for padding."""
        slots = range(len(self.sequence_lengths)) if self.slots is None else self.slots
        return [-1 if slot == self.pad_slot_id else slot for slot in slots]

    def _padding(self):
        """A mask that broadcasts to `x`."""
        padded = torch.tensor([slot < 0 for slot in self.live_slots] + [True])
        if self.lengths is None:
            return padded[:-1].view(-1, *[1] * (len(self.shape) - 1))
        lengths = [*self.lengths, self.shape[2] - sum(self.lengths)]
        return padded.repeat_interleave(torch.tensor(lengths))

    def _unread(self, pool_shape):
        """A mask of the pool's elements on which no result depends."""
        unread = torch.ones(pool_shape, dtype=torch.bool)
        for sequence, slot in enumerate(self.live_slots):
            if 0 <= slot < len(unread):
                self._mark_as_read(unread[slot], sequence)
        return unread

    def _mark_as_read(self, unread, sequence):
        unread.fill_(False)

    def arguments(self, memory):
        """All but `out`."""
        options = self._options(memory)
        least = len(self.live_slots) if self.slots is None else max([-1, *self.live_slots]) + 1
        slots = least if self.pool is None else self.pool
        pool_shape = slots, self.shape[1], self.history + self.spare_columns
        unread = self._unread(pool_shape)
        # In place, padding that holds NaN would hide a write to it.
        x = self._x(memory, None if self.out == "x" else self._padding())
        pool = self._floats(memory, pool_shape, self.state_dtype, self.state_layout, unread)
        return options | {
            "x": x,
            "conv_state": pool,
            **self._filter(memory),
            "conv_state_indices": self._indices(memory, self.slots),
            "pad_slot_id": self.pad_slot_id,
        }

    def _check(self, kernel, memory):
        arguments = self.arguments(memory)
        wanted, want_written = self._wanted(kernel, arguments)
        given = [arguments["x"]] if self.out == "x" else []
        if self.out not in (None, "x"):
            given = [memory.randn(want.shape, self.dtype, self.out) for want in wanted]
        before = [out.to("cpu", copy=True) for out in given]
        out = None if not given else tuple(given) if isinstance(self.fusion, Split) else given[0]
        outs = self.function(kernel)(**arguments, out=out, fuse=self.fusion.of(kernel))
        outs = self.fusion.outputs(outs)
        if given:
            assert all(out is each for out, each in zip(outs, given, strict=True))
            padding, outs = self._padding(), [out.cpu() for out in outs]
            for out, old in zip(outs, before):
                assert_same(out.where(padding, 0), old.where(padding, 0), "the padding of out")
            outs, wanted = tree_map(lambda each: each.cpu().where(~padding, 0), (outs, wanted))
        self._compare(outs, wanted, None if given else arguments["x"])
        for name, want in want_written.items():
            assert_same(arguments[name], want, name)
        memory.assert_unchanged(but=[*given, *(arguments[name] for name in want_written)])

    def function(self, kernel):
        return getattr(kernel, f"causal_conv1d_{self.name}")

    def _wanted(self, kernel, arguments):
        """The outputs, and the new values of the arguments that are written."""
        if not self.is_fused:
            out, written = on_the_oracle(self.name, arguments)
            return [out], written
        names = [name for name in ("conv_state", "windows") if arguments.get(name) is not None]
        written = {name: twin(arguments[name]) for name in names}
        return replaced(self.fusion, self.function(kernel), **arguments | written), written


@dataclasses.dataclass(frozen=True)
class Update(PoolCase):
    """causal_conv1d_update. The shape has two axes or three."""

    name = "update"
    ring: tuple | None = None  # cache_seqlens

    def _options(self, memory):
        return {"cache_seqlens": self._indices(memory, self.ring)}


@dataclasses.dataclass(frozen=True)
class Prefill(PoolCase):
    """causal_conv1d_prefill."""

    name = "prefill"
    resumed: tuple | None = None  # has_initial_state
    flag_dtype: torch.dtype = torch.bool

    def _mark_as_read(self, unread, sequence):
        if self.resumed is None or self.resumed[sequence]:
            unread.fill_(False)

    def _options(self, memory):
        return {
            "cu_seqlens": self._offsets(memory),
            "has_initial_state": self._indices(memory, self.resumed, self.flag_dtype),
        }


@dataclasses.dataclass(frozen=True)
class VarlenStates(Case):
    """causal_conv1d_varlen_states. The shape is (tokens, channels), so "cf" is contiguous."""

    state_len: int = 3

    def _check(self, kernel, memory):
        x = self._floats(memory, self.shape, self.dtype, self.layout)
        cu_seqlens = self._offsets(memory)
        states = kernel.causal_conv1d_varlen_states(x, cu_seqlens, self.state_len)
        assert_same(states, oracle.varlen_states(exact(x), cu_seqlens, self.state_len), "states")
        assert_new_states(states, x)
        memory.assert_unchanged()
