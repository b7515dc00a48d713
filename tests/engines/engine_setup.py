"""What the engines need to run here. Each suite calls `prepare` before it imports its engine."""

import os

import torch
from huggingface_hub import constants as hub


def prepare():
    # Otherwise the engines send usage statistics, and probe a public address to learn their own.
    os.environ.update(
        VLLM_NO_USAGE_STATS="1",
        DO_NOT_TRACK="1",
        VLLM_HOST_IP="127.0.0.1",
        SGLANG_HOST_IP="127.0.0.1",
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        GLOO_SOCKET_IFNAME="lo",
    )
    hub.HF_HUB_OFFLINE = hub.HF_HUB_DISABLE_TELEMETRY = True  # It has read its variables already.
    os.environ.update(CAUSAL_CONV1D_PLUGIN="1", VLLM_TRITON_FORCE_FIRST_CONFIG="1")
    if not torch.cuda.is_available():
        # vLLM keeps Triton on without a GPU only if none is meant to be visible.
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
        _repair_interpreter()


def _repair_interpreter():
    """In 3.6 it can't index with a scalar under NumPy 2.4, and hands grid functions no tensors."""
    from triton.runtime import interpreter

    patch_tensor, run = interpreter._patch_lang_tensor, interpreter.InterpretedFunction.run

    def patch_tensor_and_index(tensor, *others):
        patch_tensor(tensor, *others)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    def run_with_fixed_grid(self, *arguments, grid, **keywords):
        if callable(grid):
            grid = grid(dict(zip(self.arg_names, arguments)) | keywords)
        return run(self, *arguments, grid=grid, **keywords)

    interpreter._patch_lang_tensor = patch_tensor_and_index
    interpreter.InterpretedFunction.run = run_with_fixed_grid
