"""A call's shape and options, the bytes that it must move, and how this kernel makes it."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor

from .harness import Case
from .timing import Call

HEAD_SIZE = 128


@dataclass
class Inputs:
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    state: Tensor | None = None
    slots: Tensor | None = None
    resumed: Tensor | None = None
    cache_seqlens: Tensor | None = None
    cu_seqlens: Tensor | None = None
    seq_idx: Tensor | None = None


@dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    channels: int
    length: int
    channel_last: bool = True
    pitch: int = 0  # x is the middle of a tensor with this many channels
    width: int = 4
    dilation: int = 1
    has_bias: bool = True
    activation: str | None = "silu"
    fusion: Literal["gated", "residual", "split", None] = None
    dtype: torch.dtype = torch.bfloat16
    transposed_dout: bool = False  # the backward's `dout` has the other layout than `x`
    lengths: tuple[int, ...] = ()  # of the sequences that are packed into one batch entry
    packing: Literal["seq_idx", "cu_seqlens"] = "seq_idx"
    states: bool = False  # initial and final
    state_columns: int = 0  # makes it an update, or with `lengths` a prefill
    pool: int = 0  # slots that the call picks from at random
    pool_channel_last: bool = False  # as vLLM's is
    ring: bool = False  # the update's state is a ring

    def packed(self, sequences: int, last_sequence: int = 0) -> "Workload":
        """Cut at random tokens, but at none of the last `last_sequence`."""
        cuts = random.Random(0).sample(range(1, self.length - last_sequence), sequences - 1)
        offsets = [0, *sorted(cuts), self.length]
        return replace(self, lengths=tuple(end - begin for begin, end in pairwise(offsets)))

    @property
    def passes(self) -> tuple[str, ...]:
        if self.state_columns:
            return ("prefill",) if self.lengths else ("update",)
        if self.transposed_dout:
            return ("backward",)
        return ("forward", "step" if self.fusion else "backward")

    @property
    def history(self) -> int:
        return (self.width - 1) * self.dilation

    @property
    def x_channels(self) -> int:
        return 3 * self.channels if self.fusion == "gated" else self.channels

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        return self.channels // 4, self.channels // 4, self.channels // 2

    @property
    def state_shape(self) -> tuple[int, int, int]:
        is_varlen = self.lengths and self.packing == "cu_seqlens"
        columns = self.state_columns or (self.history if self.states else 0)
        return (len(self.lengths) if is_varlen else self.batch, self.channels, columns)

    def bytes_moved(self, which: str) -> int:
        if which == "step":
            return self.bytes_moved("forward") + self.bytes_moved("backward")
        x, out = (self.batch * self.length * each for each in (self.x_channels, self.channels))
        state = torch.Size(self.state_shape).numel()
        if self.ring:  # only the history is read, and only the new columns are written
            columns = self.history + min(self.length, self.state_columns)
            return (x + out + self.batch * self.channels * columns) * self.dtype.itemsize
        elements = 2 * x + out + 3 * state if which == "backward" else x + out + 2 * state
        return elements * self.dtype.itemsize

    def draw(self) -> Inputs:
        normal, pitch = partial(torch.randn, dtype=self.dtype), self.pitch or self.x_channels
        if self.channel_last:
            wide = normal(self.batch, self.length, pitch).mT
        else:
            wide = normal(self.batch, pitch, self.length)
        x = wide.narrow(1, (pitch - self.x_channels) // 16 * 8, self.x_channels)
        bias = normal(self.channels) if self.has_bias else None
        inputs = Inputs(x, normal(self.channels, self.width), bias)

        count, channels, columns = self.state_shape
        if self.states or self.pool_channel_last:
            inputs.state = normal(self.pool or count, columns, channels).mT
        elif self.state_columns:
            inputs.state = normal(self.pool or count, channels, columns)
        if self.pool:
            inputs.slots = torch.randperm(self.pool - 1)[:count].int() + 1  # 0 is vLLM's null block
            inputs.resumed = torch.ones(count, dtype=torch.bool)
        if self.ring:
            inputs.cache_seqlens = torch.randint(1000, (count,)).int()
        if self.lengths:
            inputs.cu_seqlens = torch.tensor([0, *accumulate(self.lengths)]).int()
            inputs.seq_idx = torch.repeat_interleave(inputs.cu_seqlens.diff())[None].int()
        return inputs

    def draw_dout(self, out: Tensor) -> Tensor:
        dout = torch.randn_like(out)
        if not self.transposed_dout:
            return dout
        return dout.contiguous() if self.channel_last else dout.mT.contiguous().mT


def call_of(
    function: Callable[..., Any], workload: Workload, which: str, **tensors: Tensor | None
) -> Call:
    """A call of `function`, or all that its backward launches, or for a step both."""
    given = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    if which not in ("backward", "step"):
        return partial(function, **given)
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in given.items()}
    outputs = function(**leaves)
    out, *others = [outputs] if isinstance(outputs, Tensor) else outputs
    douts = [workload.draw_dout(out), *map(torch.randn_like, others)]
    backward = partial(torch.autograd.grad, inputs=list(leaves.values()), grad_outputs=douts)
    if which == "step":
        return lambda: backward(function(**leaves))
    return partial(backward, outputs, retain_graph=True)


def function_and_options(
    workload: Workload, package: ModuleType, inputs: Inputs
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Only the options in use are named, so that the Dao-AILab package takes them too."""
    options: dict[str, Any] = {"activation": workload.activation}
    if workload.dilation > 1:
        options.update(dilation=workload.dilation)
    if workload.lengths:
        options[workload.packing] = getattr(inputs, workload.packing)
    if not workload.state_columns:
        return package.causal_conv1d_fn, options | {"return_final_states": workload.states}
    options.update(conv_state=inputs.state, conv_state_indices=inputs.slots)
    if workload.lengths:
        return package.causal_conv1d_prefill, options | {"has_initial_state": inputs.resumed}
    return package.causal_conv1d_update, options | {"cache_seqlens": inputs.cache_seqlens}


def fusion_of(workload: Workload, kernel: ModuleType) -> Any:
    if workload.fusion == "split":
        return kernel.Split(workload.qkv_sizes, l2norm=(HEAD_SIZE, HEAD_SIZE, None))
    return kernel.Gated() if workload.fusion == "gated" else kernel.Residual()


def through_package(workload: Workload, which: str, package: ModuleType, inputs: Inputs) -> Call:
    function, options = function_and_options(workload, package, inputs)
    x, initial_states = inputs.x, inputs.state if workload.states else None
    if workload.fusion:
        options.update(fuse=fusion_of(workload, package))
    elif which == "update" and workload.length == 1:
        x = x[..., 0]
    tensors = {"weight": inputs.weight, "bias": inputs.bias, "initial_states": initial_states}
    return call_of(partial(function, **options), workload, which, x=x, **tensors)


Peer = Callable[[Workload, str, Inputs], Call | None]


def case_of(workload: Workload, which: str, peers: Mapping[str, Peer], **options: Any) -> Case:
    ours = partial(through_package, workload, which)
    bound = {name: partial(peer, workload, which) for name, peer in peers.items()}
    options.setdefault("bytes_moved", workload.bytes_moved(which))
    return Case(workload.name, which, workload.draw, ours, bound, **options)


def cases_of(
    workloads: Iterable[Workload], peers: Mapping[str, Peer], **options: Any
) -> Iterator[Case]:
    for workload in workloads:
        yield from (case_of(workload, which, peers, **options) for which in workload.passes)
