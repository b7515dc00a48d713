"""A native backend makes no copy of `x`, whatever its layout and the other arguments' types."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from memory import Memory

SHAPE = 1, 512, 4096


def bytes_allocated(device, call):
    """Counts what was freed again, too."""
    if device == "cuda":
        before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
        call()
        return torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = profiler.profiler.kineto_results.events()
    return sum(max(event.nbytes(), 0) for event in events if event.name() == "[memory]")


@pytest.mark.large
@pytest.mark.parametrize("layout", ["cf", "cf_odd", "cl", "cl_slice", "cl_odd"])
@pytest.mark.parametrize(("width", "dilation"), [(4, 1), (7, 1), (4, 3), (7, 2)])
def test_no_copy_of_x(kernel, native, layout, width, dilation):
    memory, (_, channels, length) = Memory(native.device), SHAPE
    x = memory.randn(SHAPE, layout=layout).requires_grad_()
    weight = memory.randn((channels, width), torch.float32)
    states = memory.randn((2, channels, (width - 1) * dilation), torch.float32)
    cu_seqlens = memory.place([0, 100, length], torch.int64)
    seq_idx = memory.place(torch.arange(length)[None] // 100, torch.int64)
    options = {"weight": weight, "activation": "silu", "dilation": dilation}
    ragged = options | {"cu_seqlens": cu_seqlens}
    out = kernel.causal_conv1d_fn(x, initial_states=states.clone(), **ragged)
    calls = {  # Each returns one tensor as large as x.
        "forward": lambda: kernel.causal_conv1d_fn(x, **options),
        "seq_idx": lambda: kernel.causal_conv1d_fn(x, seq_idx=seq_idx, **options),
        "states": lambda: kernel.causal_conv1d_fn(x, return_final_states=True, **ragged),
        "backward": lambda: torch.autograd.grad(out, x, x.detach()),
        "update": lambda: kernel.causal_conv1d_update(x, conv_state=states, **options),
        "prefill": lambda: kernel.causal_conv1d_prefill(x, conv_state=states, **ragged),
    }
    for name, call in calls.items():
        assert x.nbytes <= bytes_allocated(native.device, call) < 2 * x.nbytes, name


def test_a_failed_allocation_names_its_possible_causes(kernel, native):
    x = torch.zeros(1, 8, device=native.device)
    cu_seqlens = torch.tensor([0, 1], device=native.device)
    with pytest.raises(torch.OutOfMemoryError, match=r"could not allocate.*out of memory, unless"):
        kernel.causal_conv1d_varlen_states(x, cu_seqlens, 2**59)
