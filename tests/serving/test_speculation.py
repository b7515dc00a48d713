"""Prefill, drafts, rollback and decode give what one unbroken run does.

Every rejected token is NaN, so it shows if it reaches an accepted one.
"""

import random
from itertools import accumulate

import pytest
import torch

from support import oracle
from support.fusions import MODELS, UNFUSED, Gated, are_fused
from support.memory import Memory
from support.oracle import assert_close, assert_same, exact

PROMPTS, SLOTS = (1, 19, 6), (3, 1, 2)  # Slot 0 pads a batch.
MOST = 4  # tokens in a chain
LENGTH = 48  # more than any request gets to

# The fusion, channels, width and dilation.
FORMS = [(UNFUSED, 16, 4, 1), (UNFUSED, 6, 7, 1), (UNFUSED, 8, 4, 3), (Gated(), 16, 7, 1)]
FORMS += [(*model, 1) for model in MODELS]

each_form = pytest.mark.parametrize("form", FORMS, ids=lambda form: "-".join(map(str, form)))
each_layout = pytest.mark.parametrize("layout", ["cl", "cf"])


class Requests:
    """Hands out each request's true tokens, and gathers the outputs of those that are accepted."""

    def __init__(self, kernel, device, form):
        self.kernel, self.memory, self.random = kernel, Memory(device), random.Random(0)
        self.fusion, self.channels, width, dilation = form
        self.history = (width - 1) * dilation
        self.x = self.memory.randn((3, self.fusion.streams * self.channels, LENGTH), layout="cl")
        self.options = {
            "weight": self.memory.randn((self.channels, width)),
            "bias": self.memory.randn((self.channels,)),
            "activation": self.fusion.activation,
            "dilation": dilation,
            "fuse": self.fusion.of(kernel),
        }
        self.slots = {"conv_state_indices": self.indices([*SLOTS, 0]), "pad_slot_id": 0}
        self.outs = [[] for _ in PROMPTS]

    def indices(self, values):
        return self.memory.place(values, torch.int32)

    def new_pool(self, columns, layout):
        junk = torch.full((len(SLOTS) + 1, self.channels, columns), torch.nan)
        return self.memory.place(junk, self.x.dtype, layout)

    def _joined(self, result):
        return torch.cat(self.fusion.outputs(result), 1)

    def step(self, function, pool, lengths, accepted, ragged=True, **options):
        """`accepted` lists the places of the true tokens in each request. Padding comes last."""
        chunks = [self.x.new_full((self.x.shape[1], length), torch.nan) for length in lengths]
        for chunk, x, outs, places in zip(chunks, self.x, self.outs, accepted):
            chunk[:, places] = x[:, len(outs) : len(outs) + len(places)]
        x = torch.cat(chunks, 1)[None] if ragged else torch.stack(chunks)
        x = self.memory.place(x.cpu(), x.dtype, "cl")
        if ragged:
            options["cu_seqlens"] = self.indices([0, *accumulate(lengths)])
        if self.fusion == UNFUSED and function is not self.kernel.causal_conv1d_prefill:
            options["out"] = x
        out = self._joined(function(x, pool, **self.options, **self.slots, **options))
        results = out[0].split(lengths, 1) if ragged else out
        for outs, result, places in zip(self.outs, results, accepted):
            outs += result[:, places].unbind(1)

    def prefill(self, pool):
        fresh = self.indices([0] * (len(PROMPTS) + 1))
        accepted = [list(range(length)) for length in PROMPTS]
        function = self.kernel.causal_conv1d_prefill
        self.step(function, pool, [*PROMPTS, 2], accepted, has_initial_state=fresh)

    def decode(self, pool):
        self.step(self.kernel.causal_conv1d_update, pool, [1] * 4, [[0]] * 3, ragged=False)

    def check(self, launches=(), is_native=True):
        whole = self._joined(self.kernel.causal_conv1d_fn(self.x, **self.options))
        if self.fusion == UNFUSED:
            options = {key: self.options[key] for key in ("activation", "dilation")}
            tensors = self.x, self.options["weight"], self.options["bias"]
            assert_close(whole, oracle.conv(*map(exact, tensors), **options)[0])
        # Outside the fused kernels, a head is summed in any order.
        is_exact = not any(self.fusion.normalised) or are_fused(launches)
        compare = assert_same if is_native and is_exact else assert_close
        for outs, want in zip(self.outs, whole):
            assert want.isfinite().all()
            compare(torch.stack(outs, 1), want[:, : len(outs)])


@each_form
@each_layout
def test_chains_with_rejected_counts(kernel, native, form, layout):
    requests = Requests(kernel, native.device, form)
    pool, counts = requests.new_pool(requests.history + MOST - 1, layout), [0, 0, 0]

    def verify(lengths):
        previous = requests.indices([*counts, -1])
        kept = [requests.random.randint(min(length, 1), length) for length in lengths]
        places = [list(range(count)) for count in kept]
        draft = kernel.causal_conv1d_draft
        requests.step(draft, pool, [*lengths, MOST], places, num_rejected=previous)
        counts[:] = [n - count if n else old for n, count, old in zip(lengths, kept, counts)]

    with kernel.routes.record(native.device) as launches:
        requests.prefill(pool)
        for lengths in ([4, 4, 4], [4, 0, 2], [3, 4, 4]):
            verify(lengths)
        verify([1, 1, 1])  # which is accepted whole, as a decode needs
        requests.decode(pool)
        requests.decode(pool)
        verify([4, 2, 4])
        verify([2, 4, 1])
    requests.check(launches)
    assert pool[0].isnan().all()


@each_form
@each_layout
@pytest.mark.parametrize(("is_tree", "spare"), [(False, 0), (True, 0), (True, 1)])
def test_resuming_from_a_window(kernel, native, form, layout, is_tree, spare):
    requests, steps = Requests(kernel, native.device, form), 6
    pool, draw = requests.new_pool(requests.history + spare, layout), requests.random
    shape = len(SLOTS) + 1, steps, requests.channels, requests.history
    windows = requests.memory.windows(shape, layout=layout if is_tree else f"sliding_{layout}")

    def path_in(parents):
        path = [draw.randrange(steps)]
        while path[0]:
            path.insert(0, parents[path[0]])
        return path

    def verify():
        spread = 3 if is_tree else 1
        trees = [[max(t - draw.randint(1, spread), 0) for t in range(steps)] for _ in windows]
        paths = [path_in(parents) for parents in trees[:-1]]
        options = {"windows": windows, "parents": requests.indices(trees) if is_tree else None}
        options["num_rejected"] = 0
        requests.step(kernel.causal_conv1d_draft, pool, [steps] * 4, paths, False, **options)
        for slot, row, path in zip(SLOTS, windows, paths):
            pool[slot, :, spare:] = row[path[-1]]

    with kernel.routes.record(native.device) as launches:
        requests.prefill(pool)
        verify()
        verify()
        requests.decode(pool)
        verify()
        requests.decode(pool)
    requests.check(launches)


@pytest.mark.parametrize("form", FORMS[:3], ids=str)
@each_layout
def test_a_ring_rolls_back_by_its_count(kernel, target, form, layout):
    """A prefilled slot has its oldest input in column 0, as a ring does at a count of 0."""
    requests, update = Requests(kernel, target.device, form), kernel.causal_conv1d_update
    requests.prefill(pool := requests.new_pool(requests.history + MOST - 1, layout))
    for _ in range(7):
        counts = [len(outs) - prompt for outs, prompt in zip(requests.outs, PROMPTS)]
        places = [list(range(requests.random.randint(1, MOST))) for _ in PROMPTS]
        ring = requests.indices([*counts, 0])
        requests.step(update, pool, [MOST] * 4, places, ragged=False, cache_seqlens=ring)
    requests.check(is_native=target.backend == "native")


def test_a_pool_of_the_last_release_goes_on_after_the_changelogs_steps(kernel, target):
    def tensor(*values):
        return torch.tensor(values, device=target.device)

    # Both slots drafted 4 5 6 after 1 2 3, with the history at the front.
    pool = tensor([[3.0, 4, 5, 6]], [[3.0, 4, 5, 6]])
    num_accepted, weight, history = tensor(1, 3), tensor([100.0, 10, 1]), 2
    x = tensor([[7.0, 8]], [[7.0, 8]])
    with pytest.raises(ValueError, match=r"^num_rejected .* moved to the end of the slot"):
        kernel.causal_conv1d_draft(x, pool, weight)

    columns = (num_accepted - 1)[:, None, None] + torch.arange(history, device=pool.device)
    pool[..., -history:] = pool.take_along_dim(columns, 2)
    out = kernel.causal_conv1d_draft(x, pool, weight, num_rejected=0)
    assert out.tolist() == [[[347, 478]], [[567, 678]]]
    out = kernel.causal_conv1d_draft(x[..., :1], pool, weight, num_rejected=2 - tensor(1, 2))
    assert out.tolist() == [[[477]], [[787]]]
    assert kernel.causal_conv1d_update(x[..., 1], pool, weight).tolist() == [[778], [878]]
