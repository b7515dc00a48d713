"""What an inference engine does: a slot pool, captured graphs, padded rows and draft tokens."""

import dataclasses
import random
from itertools import accumulate

import pytest
import torch

from support import oracle
from support.graphs import capture
from support.memory import Memory
from support.oracle import assert_close, assert_same, exact

CHANNELS, SLOTS, DRAFTS = 32, 4, 3
DTYPE = torch.bfloat16


@dataclasses.dataclass
class Request:
    x: torch.Tensor  # (channels, length), on the host
    prompt: int
    slot: int = -1
    done: int = 0
    outs: list = dataclasses.field(default_factory=list)


class Engine:
    def __init__(self, kernel, memory, options, state_layout):
        self.kernel, self.memory, self.options = kernel, memory, options
        self.random = random.Random(0)
        columns = (options["weight"].shape[1] - 1) * options["dilation"] + DRAFTS
        self.pool = memory.place(
            torch.full((SLOTS, CHANNELS, columns), torch.nan), DTYPE, state_layout
        )
        self.x = memory.randn((SLOTS, CHANNELS, 1 + DRAFTS), DTYPE, "cl")
        self.slots, self.counts = self.indices([-1] * SLOTS), self.indices([0] * SLOTS)
        self.step = capture(
            lambda: kernel.causal_conv1d_update(
                self.x,
                self.pool,
                cache_seqlens=self.counts,
                conv_state_indices=self.slots,
                **options,
            ),
            memory.device,
        )

    def indices(self, values):
        return self.memory.place(values, torch.int32)

    def prefill(self, requests):
        chunks = [
            r.x[:, r.done : min(r.done + self.random.randint(0, 24), r.prompt)] for r in requests
        ]
        lengths = [chunk.shape[1] for chunk in chunks]
        out = self.kernel.causal_conv1d_prefill(
            self.memory.place(torch.cat(chunks, 1)[None], DTYPE, "cl_slice"),
            self.pool,
            cu_seqlens=self.indices([0, *accumulate(lengths)]),
            conv_state_indices=self.indices([request.slot for request in requests]),
            has_initial_state=self.memory.place([r.done > 0 for r in requests], torch.bool),
            **self.options,
        )
        for request, piece in zip(requests, out[0].cpu().split(lengths, dim=1)):
            request.outs.append(piece)
            request.done += piece.shape[1]

    def decode(self, requests):
        """Each request offers one true token and some drafts. The wrong ones are NaN."""
        x, slots, counts = torch.full(self.x.shape, torch.nan), [-1] * SLOTS, [0] * SLOTS
        rows, accepted = self.random.sample(range(SLOTS), len(requests)), []
        for row, request in zip(rows, requests):
            tokens = request.x[:, request.done :][:, : self.random.randint(1, 1 + DRAFTS)]
            accepted.append(tokens.shape[1])
            x[row, :, : accepted[-1]] = tokens
            # A prefilled slot has its oldest input in column 0, as a ring does at a count of 0.
            slots[row], counts[row] = request.slot, request.done - request.prompt
        for static, values in ((self.x, x), (self.slots, slots), (self.counts, counts)):
            static.copy_(torch.as_tensor(values))
        out = self.step().cpu()
        assert (out[torch.tensor(slots) < 0] == 0).all()
        for row, request, count in zip(rows, requests, accepted):
            request.outs.append(out[row, :, :count])
            request.done += count

    def serve(self, requests):
        waiting, running = list(requests), []
        while waiting or running:
            free = sorted(set(range(SLOTS)) - {request.slot for request in running})
            if waiting and free and self.random.random() < 0.7:
                running.append(waiting.pop())
                running[-1].slot = self.random.choice(free)
            if prompts := [request for request in running if request.done < request.prompt]:
                self.prefill(prompts)
            self.decode([request for request in running if request.done >= request.prompt])
            running = [request for request in running if request.done < request.x.shape[1]]


@pytest.mark.parametrize(
    ("width", "dilation", "state_layout"), [(4, 1, "cf"), (4, 3, "cl"), (7, 1, "cl")]
)
def test_each_request_gets_its_whole_sequence_result(kernel, target, width, dilation, state_layout):
    memory = Memory(target.device)
    weight, bias = memory.randn((CHANNELS, width)), memory.randn((CHANNELS,))
    options = {"weight": weight, "bias": bias, "activation": "silu", "dilation": dilation}
    lengths = [(1, 9), (70, 3), (2, 25), (33, 0), (17, 14), (3, 1), (48, 20), (5, 11), (9, 30)]
    requests = [Request(memory.values(CHANNELS, a + b).to(DTYPE), a) for a, b in lengths]
    Engine(kernel, memory, options, state_layout).serve(requests)
    for request in requests:
        out, x = torch.cat(request.outs, 1)[None], request.x[None]
        want, _ = oracle.conv(*map(exact, (x, weight, bias)), activation="silu", dilation=dilation)
        assert_close(out, want)
        if target.backend == "native":
            assert_same(out, kernel.causal_conv1d_fn(x.to(target.device), **options))


def test_a_replay_with_padded_rows(kernel, target):
    memory = Memory(target.device)
    x, pool, weight = (memory.randn(shape) for shape in ((4, 64), (8, 64, 4), (64, 4)))
    slots = memory.place([1, 2, 3, 4], torch.int32)
    replay = capture(
        lambda: kernel.causal_conv1d_update(x, pool, weight, conv_state_indices=slots),
        target.device,
        changes=[pool],
    )
    slots.copy_(torch.tensor([5, -1, 0, -1]))
    x[1::2] = torch.nan
    want, want_pool = oracle.update(*map(exact, (x, pool, weight)), conv_state_indices=slots)
    out = replay()
    assert (out[1::2] == 0).all()
    assert_close(out, want)
    assert_same(pool, want_pool)
