"""The calls of vLLM and SGLang in a Qwen3-Next layer, and the bytes that each must move."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal

import torch
from fused_workloads import PROMPTS

WIDTH, DRAFTS = 4, 4
HISTORY = WIDTH - 1
SLIDING_COLUMNS = DRAFTS + HISTORY - 1  # those that a chain's windows share
FIRST_CHILD, NEXT_SIBLING = (1, 3, -1, -1), (-1, 2, -1, -1)

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Step:
    engine: Literal["vLLM", "SGLang"]
    which: Literal["prefill", "decode", "drafts", "tree", "chain"]
    size: str
    lengths: tuple[int, ...]  # of the sequences
    channels: int = 8192
    pitch: int = 12288  # x is the start of a projection with this many channels

    @property
    def name(self) -> str:
        return f"{self.engine.lower()}-{self.which}-{self.size}"

    @property
    def function(self) -> str:
        return "causal_conv1d_fn" if self.which == "prefill" else "causal_conv1d_update"

    @property
    def columns(self) -> int:
        """Of a slot. A call writes all of them."""
        return HISTORY + (DRAFTS - 1 if self.which == "drafts" else 0)

    @property
    def bytes_moved(self) -> int:
        windows = {"tree": DRAFTS * HISTORY, "chain": SLIDING_COLUMNS}.get(self.which, 0)
        values = 2 * sum(self.lengths) + len(self.lengths) * (HISTORY + self.columns + windows)
        return values * self.channels * torch.bfloat16.itemsize

    def draw(self, device: str, seed: int, dtype: torch.dtype = torch.bfloat16) -> Arguments:
        """The keyword arguments of the engine's function."""
        generator, count = torch.Generator(device).manual_seed(seed), len(self.lengths)

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, dtype=dtype, device=device)

        def indices(values: Any) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        x = normal(sum(self.lengths), self.pitch)[:, : self.channels]
        pool = normal(2 * count + 1, self.columns, self.channels).mT
        if self.engine == "SGLang":
            pool = pool.contiguous()
        # Slot 0 is vLLM's null block.
        slots = torch.randperm(2 * count, generator=generator, device=device)[:count].int() + 1
        offsets = indices([0, *accumulate(self.lengths)])
        # Small weights keep x finite, though vLLM's update overwrites it in every replay.
        shared = {"weight": normal(self.channels, WIDTH) / 8, "bias": None, "activation": "silu"}
        if self.which == "prefill":
            return shared | {
                "x": x.T,
                "conv_states": pool,
                "query_start_loc": offsets,
                "cache_indices": slots,
                "has_initial_state": torch.ones(count, dtype=torch.bool, device=device),
                **({"seq_lens_cpu": list(self.lengths)} if self.engine == "SGLang" else {}),
            }
        shared |= {"x": x, "conv_state": pool, "conv_state_indices": slots}
        if self.which == "drafts":
            return shared | {
                "num_accepted_tokens": indices([1 + row % DRAFTS for row in range(count)]),
                "query_start_loc": offsets,
                "max_query_len": DRAFTS,
            }
        if self.which == "decode":
            return shared
        shared |= {
            "x": x.unflatten(0, (count, DRAFTS)).mT,
            "intermediate_state_indices": indices(range(count)),
        }
        if self.which == "chain":
            windows = (
                normal(count, self.channels, SLIDING_COLUMNS).unfold(2, HISTORY, 1).transpose(1, 2)
            )
            return shared | {"intermediate_conv_window": windows}
        return shared | {
            "intermediate_conv_window": normal(count, DRAFTS, self.channels, HISTORY),
            "retrieve_next_token": indices([FIRST_CHILD] * count),
            "retrieve_next_sibling": indices([NEXT_SIBLING] * count),
            "retrieve_parent_token": indices([[-1] * DRAFTS] * count),
        }


BATCHES = 1, 16, 64, 256


def steps_of(engine: Literal["vLLM", "SGLang"], verify: Literal["drafts", "tree"]) -> list[Step]:
    return [
        *(Step(engine, "prefill", size, lengths) for size, lengths in PROMPTS.items()),
        *(Step(engine, "decode", str(batch), (1,) * batch) for batch in BATCHES),
        *(Step(engine, verify, str(batch), (DRAFTS,) * batch) for batch in BATCHES),
    ]


STEPS = steps_of("vLLM", "drafts") + steps_of("SGLang", "tree")
# They have a mean of their own, so that in the other each engine has as many rows.
CHAINS = [Step("SGLang", "chain", str(batch), (DRAFTS,) * batch) for batch in BATCHES]
