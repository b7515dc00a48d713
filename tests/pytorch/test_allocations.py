"""A native backend makes no copy of `x`, whatever its layout and the other arguments' types."""

import pytest
import torch

from support.cases import Prefill, Update
from support.draft_cases import Draft
from support.memory import Memory, bytes_allocated

SHAPE = 1, 512, 4096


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


SERVED = {"slots": (2, 0, 1), "pad_slot_id": 0}
RAGGED = {"lengths": (4, 1, 3), **SERVED}


@pytest.mark.parametrize(
    "case",
    [
        Update((3, 16), "cf", out="x", **SERVED),
        Update((3, 16, 2), state_layout="cf", out="cl", **SERVED),
        Prefill((1, 16, 40), resumed=(1, 0, 1), out="cl", **RAGGED),
        Prefill((1, 16, 40), state_layout="cf", out="cl", **RAGGED),
        Draft((1, 16, 9), spare_columns=3, accepted=(2, 1, 4), out="x", **RAGGED),
        Draft((3, 16, 4), state_layout="cf", tree="random", windows="cf", out="cl", **SERVED),
    ],
    ids=str,
)
def test_a_call_with_out_allocates_nothing(kernel, native, case):
    memory = Memory(native.device)
    arguments, function = case.arguments(memory), case.function(kernel)
    out = arguments["x"] if case.out == "x" else memory.randn(case.shape, layout=case.out)
    assert bytes_allocated(native.device, lambda: function(**arguments, out=out)) == 0
    assert bytes_allocated(native.device, lambda: function(**arguments)) == out.nbytes


def test_the_pytorch_backend_accumulates_in_place(kernel, device, layout):
    """It needs `x` and the sums in float32, and the output, however many taps there are."""
    memory = Memory(device)
    x, weight = memory.randn(SHAPE, layout=layout), memory.randn((SHAPE[1], 4))
    with kernel._backends.forced("pytorch"):
        allocated = bytes_allocated(
            device, lambda: kernel.causal_conv1d_fn(x, weight, activation="silu")
        )
    assert allocated < 6 * x.nbytes


def asks_for_a_retry(error):
    """As accelerate and Lightning decide it."""
    words = ("CUDA out of memory.", "HIP out of memory.", "DefaultCPUAllocator: can't allocate")
    return len(error.args) == 1 and any(each in error.args[0] for each in words)


@pytest.mark.parametrize("name", ["expanded", "training", "update", "prefill", "varlen_states"])
def test_running_out_of_memory_gives_torchs_own_error(kernel, native, name):
    weight = torch.zeros(8, 4, device=native.device, requires_grad=name == "training")
    x = torch.zeros(1, 8, 1, device=native.device).expand(1, 8, 2**55)
    pool, offsets = x.new_zeros(1, 8, 3), torch.tensor([0, 1], device=native.device)
    calls = {
        "update": lambda: kernel.causal_conv1d_update(x, pool, weight),
        "prefill": lambda: kernel.causal_conv1d_prefill(x, pool, weight, cu_seqlens=offsets),
        "varlen_states": lambda: kernel.causal_conv1d_varlen_states(pool[0].T, offsets, 2**59),
    }
    with pytest.raises(torch.OutOfMemoryError, match=r"[Tt]ried to allocate") as error:
        calls.get(name, lambda: kernel.causal_conv1d_fn(x, weight))()
    assert asks_for_a_retry(error.value)


@pytest.mark.gpu
def test_a_contiguous_batch_that_does_not_fit_can_be_retried_smaller(kernel):
    torch.cuda.empty_cache()
    x, weight = torch.ones(64, 1024, 1024, device="cuda"), torch.ones(1024, 2, device="cuda")
    room = torch.cuda.memory_reserved() + x.nbytes // 2
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate") as error:
            kernel.causal_conv1d_fn(x, weight)
        assert asks_for_a_retry(error.value)
        assert kernel.causal_conv1d_fn(x[:8], weight)[-1, -1, -1] == 2
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize(
    "message",
    ["holding 0 bytes, could not allocate 64 more on cuda:0", "launch failed: out of memory"],
    ids=["freed since", "launch"],
)
def test_a_shortage_that_torch_does_not_see_again_still_asks_for_a_retry(
    kernel, monkeypatch, message
):
    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)
    with pytest.raises(torch.OutOfMemoryError) as error:
        kernel._backends.native._raise_allocation_error(torch.device("cuda", 0), message)
    assert asks_for_a_retry(error.value)


def test_another_cause_of_a_failed_allocation_keeps_its_own_error(kernel, monkeypatch):
    def stopped_device(size, **_):
        if size == 64:
            raise RuntimeError("CUDA error: device-side assert triggered")

    monkeypatch.setattr(torch, "empty", stopped_device)
    message = "holding 4096 bytes, could not allocate 64 more on cuda:0"
    with pytest.raises(RuntimeError, match="device-side assert") as error:
        kernel._backends.native._raise_allocation_error(torch.device("cuda", 0), message)
    assert error.type is RuntimeError


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.skipif(bool(torch.version.hip), reason="ROCm aborts the process at an assert")
def test_an_earlier_device_side_assert_is_not_called_out_of_memory(in_new_process):
    in_new_process("""
        import contextlib, os
        x, weight = torch.ones(64, 1024, 1024, device="cuda"), torch.ones(1024, 2, device="cuda")
        kernel = load()
        kernel.causal_conv1d_fn(x[:1], weight)
        with contextlib.suppress(RuntimeError):
            weight[torch.tensor([5000], device="cuda")]
            torch.cuda.synchronize()
        for each in (x, x[:1].expand_as(x), x[:1]):  # The last one's memory is in torch's cache.
            try:
                kernel.causal_conv1d_fn(each, weight)
                raise AssertionError("no error")
            except RuntimeError as error:
                assert not isinstance(error, torch.OutOfMemoryError), error
                assert "device-side assert" in str(error), error
        os._exit(0)  # Torch may fail to free memory on a stopped device.
    """)
