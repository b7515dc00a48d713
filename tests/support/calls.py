"""A valid call of each function with every argument given, for tests to spoil."""

import pytest
import torch

from support.fusions import UNFUSED

ROWS, SLOTS = 2, 5
NAMES = ["fn", "ragged", "backward", "update", "prefill", "draft", "varlen_states"]
POOL_NAMES = ["update", "prefill", "draft"]
ERRORS = (RuntimeError, ValueError, TypeError, IndexError)


class Call(dict):
    """A function's keyword arguments. Calling it calls the function, with any changes to them."""

    def __init__(self, function, memory, arguments):
        super().__init__(arguments)
        self.function, self.memory = function, memory

    def __call__(self, **changes):
        return self.function(**self | changes)

    @property
    def tensors(self):
        return {name: value for name, value in self.items() if isinstance(value, torch.Tensor)}

    def refuses(self, message, error=ERRORS, **changes):
        """The changed call must raise, and write nothing. Returns the whole message."""
        with pytest.raises(error, match=message) as caught:
            self(**changes)
        self.memory.assert_unchanged()
        return str(caught.value)


def valid_call(
    kernel, memory, name, fusion=UNFUSED, channels=8, width=4, dilation=1, length=12, layout="cl"
):
    def indices(*values):
        return memory.place(values, torch.int32)

    history = (width - 1) * dilation
    rows = 1 if name in ("ragged", "prefill") else ROWS
    shape, state_shape = (rows, channels, length), (ROWS, channels, history)
    conv = {
        "x": memory.randn((rows, fusion.streams * channels, length), layout=layout),
        "weight": memory.randn((channels, width)),
        "bias": memory.randn((channels,)),
    }
    options = {"activation": fusion.activation, "dilation": dilation}
    if fusion != UNFUSED:
        options["fuse"] = fusion.of(kernel)
    initial = {"initial_states": memory.randn(state_shape)}
    final = {"return_final_states": True, "final_states_out": memory.randn(state_shape)}
    ids = {"seq_idx": indices(*[[0] * length] * rows)}
    offsets = {"cu_seqlens": indices(0, 5, length)}
    pool = {
        "conv_state": memory.randn((SLOTS, channels, history + 1)),
        "conv_state_indices": indices(3, 1),
    }
    backward = {
        "dout": memory.randn(shape),
        "dfinal_states": memory.randn(state_shape),
        "dx": memory.randn(shape),
        "return_dinitial_states": True,
        "silu_activation": True,
    }
    if name == "draft":
        pool |= {
            "conv_state": memory.randn((SLOTS, channels, history + length - 1)),
            "num_rejected": indices(0, length - 1),
            "parents": indices(*[[token // 2 for token in range(length)]] * rows),
            "windows": memory.windows((SLOTS, length, channels, history)),
            "window_indices": indices(0, 2),
        }
    arguments = {
        "fn": conv | options | initial | final | ids,
        "ragged": conv | options | initial | final | offsets,
        "backward": conv | initial | ids | backward,
        "update": conv | options | pool | {"cache_seqlens": indices(0, 9)},
        "prefill": conv | options | pool | offsets | {"has_initial_state": indices(1, 0)},
        "draft": conv | options | pool,
        "varlen_states": {"x": memory.randn((length, channels)), "state_len": 3} | offsets,
    }[name]
    if name == "backward":
        return Call(kernel.cpp_functions.causal_conv1d_bwd_function, memory, arguments)
    return Call(getattr(kernel, f"causal_conv1d_{name.replace('ragged', 'fn')}"), memory, arguments)


def leaves(memory, shape, dtype, layout="cl", width=4, dilation=1, sequences=None, fusion=UNFUSED):
    """x, weight, bias and initial_states. `shape` is the convolution's."""
    rows, channels, length = shape
    states = sequences or rows, channels, (width - 1) * dilation
    shapes = (rows, fusion.streams * channels, length), (channels, width), (channels,), states
    return [memory.randn(shape, dtype, layout).requires_grad_() for shape in shapes]


def flat_conv(kernel, fusion, **options):
    """Takes `leaves`, and returns the outputs followed by the final states."""
    options = {"activation": fusion.activation, "fuse": fusion.of(kernel)} | options

    def conv(x, weight, bias, states):
        out, final = kernel.causal_conv1d_fn(
            x, weight, bias, initial_states=states, return_final_states=True, **options
        )
        return *fusion.outputs(out), final

    return conv
