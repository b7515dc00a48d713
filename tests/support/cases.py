"""A case describes one call; its `check` makes the call and compares it with the oracle."""

import dataclasses
import math
import zlib
from itertools import accumulate

import torch
from torch.utils._pytree import tree_leaves

from support import oracle
from support.memory import LAYOUTS, Memory, poisoned_allocations
from support.oracle import assert_close, assert_same, exact

# A GPU plans small inputs apart. With this route, they reach the kernels of large ones.
LARGE_PLANS = {"fill_threads": 0}


@dataclasses.dataclass(frozen=True)
class Case:
    shape: tuple  # of x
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
    def stands_in_for_large(self):
        """Narrow cases run with LARGE_PLANS, and wider ones with their own."""
        return self.shape[1] < 64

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
        if unread is not None and not _overlaps(layout):
            values.masked_fill_(unread, torch.nan)
        return memory.place(values, dtype or self.dtype, layout)

    def _x(self, memory, padding):
        return self._floats(memory, self.shape, self.dtype, self.layout, padding)

    def _indices(self, memory, values, dtype=None):
        if values is None:
            return None
        return memory.place(values, dtype or self.index_dtype, self.side_layout)

    def _offsets(self, memory):
        return (
            None if self.lengths is None else self._indices(memory, [0, *accumulate(self.lengths)])
        )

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


def _overlaps(layout):
    return layout not in LAYOUTS


def for_oracle(arguments):
    """Keyword arguments with every tensor on the CPU, and floats in float64."""

    def convert(value):
        if not isinstance(value, torch.Tensor):
            return value
        return exact(value) if value.is_floating_point() else value.cpu()

    return {name: convert(value) for name, value in arguments.items()}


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


def assert_like(out, x):
    assert (out.dtype, out.device) == (x.dtype, x.device)
    assert out.stride() == torch.empty_like(x).stride()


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
        wanted = oracle.conv(**exact_arguments)[: 2 if self.final else 1]

        given = self._given_states(memory, state_shape)
        results = self._call(kernel, arguments, given)
        assert_close(results[0], wanted[0], "out")
        assert_like(results[0], x)
        upstream = [self._dout(memory, padding, exact_arguments)]
        if self.final:
            upstream.append(self._check_final(memory, results[1], wanted[1], given, x))

        gradients = torch.autograd.grad(results, list(leaves.values()), upstream)
        wanted = oracle.gradients(wanted, list(exact_leaves.values()), map(exact, upstream))
        assert_close(dict(zip(leaves, gradients)), wanted, "gradients")
        memory.assert_unchanged(but=given)

    def _given_states(self, memory, shape):
        return self._states(memory, shape) if self.final in ("given", "aliased") else None

    def _call(self, kernel, arguments, given, **options):
        """The output, and the final states if there are any."""
        if self.final == "aliased":
            arguments["initial_states"] = given.copy_(arguments["initial_states"])
        results = kernel.causal_conv1d_fn(
            **arguments, return_final_states=bool(self.final), final_states_out=given, **options
        )
        return results if self.final else (results,)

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

    def _dout(self, memory, padding, exact_arguments):
        layout = self.dout_layout or self.layout
        values = self._values(memory, *self.shape)
        if self.activation == "relu":  # at the kink, rounding picks the gradient
            total, _ = oracle.conv(**exact_arguments | {"activation": None})
            values.masked_fill_(total.abs() < 1e-5, 0)
        if padding is not None and not _overlaps(layout):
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

    def _given_outs(self, memory, x, shapes):
        if self.out in (None, "x"):
            return [x] if self.out else []
        return [memory.randn(shape, self.dtype, self.out) for shape in shapes]

    def _check(self, kernel, memory):
        arguments = self.arguments(memory)
        wanted, want_written = self._wanted(kernel, arguments)
        given = self._given_outs(memory, arguments["x"], [want.shape for want in wanted])
        before = [out.to("cpu", copy=True) for out in given]
        outs = self._call(kernel, arguments, given)
        if given:
            assert all(out is each for out, each in zip(outs, given, strict=True))
            padding, outs = self._padding(), [out.cpu() for out in outs]
            for out, old in zip(outs, before):
                assert_same(out.where(padding, 0), old.where(padding, 0), "the padding of out")
            outs, wanted = (
                [each.cpu().where(~padding, 0) for each in tensors] for tensors in (outs, wanted)
            )
        self._compare(outs, wanted, arguments["x"])
        for name, want in want_written.items():
            assert_same(arguments[name], want, name)
        memory.assert_unchanged(but=[*given, *(arguments[name] for name in want_written)])

    def function(self, kernel):
        return getattr(kernel, f"causal_conv1d_{self.name}")

    def _wanted(self, kernel, arguments):
        """The outputs, and the new values of the arguments that are written."""
        out, pool = getattr(oracle, self.name)(**for_oracle(arguments))
        return [out], {"conv_state": pool}

    def _call(self, kernel, arguments, given):
        return [self.function(kernel)(**arguments, out=given[0] if given else None)]

    def _compare(self, outs, wanted, x):
        assert_close(outs[0], wanted[0], "out")
        if not self.out:
            assert_like(outs[0], x)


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
