"""This kernel and its peers, each as a function that prepares one call of a workload."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from importlib.machinery import ExtensionFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from kernels import get_kernel
from workloads import Inputs, Workload

REPO_ID = "kernels-community/causal-conv1d"

Call = Callable[[], Any]
# Takes "forward", "backward" or "update". Gives None for a workload that it doesn't serve.
Contender = Callable[[Workload, Inputs, str], "Call | None"]


@cache
def load_kernel() -> ModuleType:
    os.environ.setdefault("LOCAL_KERNELS", f"{REPO_ID}={Path(__file__).resolve().parents[1]}")
    return get_kernel(REPO_ID, version=3)


def through_autograd(
    function: Callable[..., Any], workload: Workload, which: str, **tensors: Any
) -> Call:
    """The forward of `function`, or all that its backward launches."""
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    if which == "forward":
        return partial(function, **tensors)
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
    outputs = function(**leaves)
    out, *states = outputs if isinstance(outputs, tuple) else (outputs,)
    douts = [workload.draw_dout(out), *map(torch.randn_like, states)]
    return partial(torch.autograd.grad, outputs, list(leaves.values()), douts, retain_graph=True)


def through_interface(
    module: ModuleType, workload: Workload, inputs: Inputs, which: str, **options: Any
) -> Call:
    x, weight, bias, state = inputs.x, inputs.weight, inputs.bias, inputs.state
    if which == "update":
        tokens = x[..., 0] if workload.length == 1 else x
        indices = (inputs.cache_seqlens, inputs.slots)
        arguments = (tokens, state, weight, bias, workload.activation, *indices)
        return partial(module.causal_conv1d_update, *arguments, **options)
    if workload.sequences:
        options[workload.packing] = getattr(inputs, workload.packing)
    options.update(return_final_states=workload.states, activation=workload.activation)
    function = partial(module.causal_conv1d_fn, **options)
    tensors = {"x": x, "weight": weight, "bias": bias, "initial_states": state}
    return through_autograd(function, workload, which, **tensors)


def ours(workload: Workload, inputs: Inputs, which: str) -> Call:
    options = {"dilation": workload.dilation} if workload.dilation > 1 else {}
    return through_interface(load_kernel(), workload, inputs, which, **options)


def dao(workload: Workload, inputs: Inputs, which: str) -> Call | None:
    if not 2 <= workload.width <= 4 or workload.dilation > 1:
        return None
    if workload.sequences and workload.packing == "cu_seqlens":
        return None
    if workload.channel_last and which != "update":
        if workload.channels % 8 or workload.pitch % 8:
            return None
    elif workload.sequences or workload.states:
        return None
    if workload.sequences and workload.states:
        return None
    return through_interface(import_module("causal_conv1d"), workload, inputs, which)


@cache
def tuned_fla_update(channels: int, width: int, dtype: torch.dtype) -> Callable[..., Any]:
    """fla tunes once for all batch sizes. At B = 1 it may pick a plan that is slow at the rest."""
    update: Callable[..., Any] = import_module("fla.modules.causal_conv1d.ops").causal_conv1d_update
    large = Workload("", 256, channels, 1, width=width, dtype=dtype, state_columns=width).draw()
    update(large.x[..., 0], large.state, weight=large.weight, bias=large.bias, activation="silu")
    return update


def fla(workload: Workload, inputs: Inputs, which: str) -> Call | None:
    if not workload.channel_last or not 2 <= workload.width <= 4 or workload.dilation > 1:
        return None
    if workload.states or workload.pool or workload.ring:
        return None
    if which == "update" and (workload.length > 1 or workload.state_columns != workload.width):
        return None
    os.environ.setdefault("FLA_GLUON", "1")  # its fastest kernels
    ops = import_module("fla.modules.causal_conv1d.ops")
    x = inputs.x.mT
    shared = {"weight": inputs.weight, "bias": inputs.bias, "activation": workload.activation}
    if which == "update":
        update = tuned_fla_update(workload.channels, workload.width, workload.dtype)
        return partial(update, x=x[:, 0], cache=inputs.state, **shared)
    if inputs.cu_seqlens is not None:
        # Made here because making it reads the offsets on the host.
        chunks = import_module("fla.ops.utils").prepare_chunk_indices(inputs.cu_seqlens, 64)
        shared.update(cu_seqlens=inputs.cu_seqlens, chunk_indices=chunks)
    if which == "forward":
        return partial(ops.causal_conv1d_fwd, x=x, residual=None, **shared)
    dout = workload.draw_dout(inputs.x).mT
    return partial(ops.causal_conv1d_bwd, x=x, dy=dout, dht=None, **shared)


def shifted_products(
    workload: Workload, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor
) -> torch.Tensor:
    padded = F.pad(x, (workload.history, 0))
    total = bias[:, None].float()
    for tap in range(workload.width):
        start = tap * workload.dilation
        total = total + weight[:, tap, None].float() * padded[..., start : start + workload.length]
    return (F.silu(total) if workload.activation else total).to(x.dtype)


@cache
def compiled_for(workload: Workload) -> Callable[..., torch.Tensor]:
    torch.compiler.reset()  # or the workloads together pass the limit on recompilations
    return torch.compile(partial(shifted_products, workload), dynamic=False, fullgraph=True)


def compiled(workload: Workload, inputs: Inputs, which: str) -> Call | None:
    if which != "forward" or workload.sequences or workload.states or workload.width > 8:
        return None
    return partial(compiled_for(workload), inputs.x, inputs.weight, inputs.bias)


def conv1d(workload: Workload, inputs: Inputs, which: str) -> Call | None:
    if which == "update" or workload.sequences or workload.states:
        return None

    def function(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        padding, dilation = workload.history, workload.dilation
        out = F.conv1d(x, weight[:, None], bias, 1, padding, dilation, workload.channels)
        out = out[..., : workload.length]
        return F.silu(out) if workload.activation else out

    tensors = {"x": inputs.x, "weight": inputs.weight, "bias": inputs.bias}
    return through_autograd(function, workload, which, **tensors)


def installed_peers() -> dict[str, Contender]:
    found: dict[str, Contender] = {}
    # This project installs a module of that name too, but one in Python.
    if (spec := find_spec("causal_conv1d_cuda")) and isinstance(spec.loader, ExtensionFileLoader):
        found["Dao-AILab"] = dao
    if find_spec("fla"):
        found["fla"] = fla
    return {**found, "torch.compile": compiled, "F.conv1d": conv1d}
