"""Prefill, drafts, rollback and decode give what one unbroken run does.

Every rejected token is NaN, so it shows if it reaches an accepted one.
"""

from functools import partial

import pytest
import torch

from support.fusions import MODELS, UNFUSED, Gated, are_fused
from support.memory import Memory
from support.oracle import assert_close, assert_same

PROMPT, DRAFT = 5, 4  # tokens
ACCEPTED = [(4, 1), (2, 3), (1, 1), (3, 2), (4, 4)]  # in each round, of each of two requests

# The fusion, channels, width and dilation.
FORMS = [(UNFUSED, 16, 4, 1), (UNFUSED, 6, 7, 1), (UNFUSED, 8, 4, 3), (Gated(), 16, 7, 1)]
FORMS += [(*model, 1) for model in MODELS]


class Requests:
    """Hands out each request's true tokens, and gathers the outputs of those that are accepted."""

    def __init__(self, kernel, memory, form, layout):
        self.kernel, self.memory, self.layout = kernel, memory, layout
        self.fusion, self.channels, width, dilation = form
        self.history = (width - 1) * dilation
        self.indices = partial(memory.place, dtype=torch.int32)
        self.x = memory.randn((2, self.fusion.streams * self.channels, 24), layout="cl")
        self.options = {
            "weight": memory.randn((self.channels, width)),
            "bias": memory.randn((self.channels,)),
            "activation": self.fusion.activation,
            "dilation": dilation,
            "fuse": self.fusion.of(kernel),
        }

    def call(self, name, *arguments, **options):
        function = getattr(self.kernel, f"causal_conv1d_{name}")
        return torch.cat(self.fusion.outputs(function(*arguments, **self.options, **options)), 1)

    def prefill(self, spare_columns):
        junk = torch.full((2, self.channels, self.history + spare_columns), torch.nan)
        self.pool = self.memory.place(junk, self.x.dtype, self.layout)
        prompts = self.x[..., :PROMPT].mT.flatten(0, 1).T[None]
        offsets, fresh = self.indices([0, PROMPT, 2 * PROMPT]), self.indices([0, 0])
        out = self.call("prefill", prompts, self.pool, cu_seqlens=offsets, has_initial_state=fresh)
        self.outs = [list(prompt.unbind(1)) for prompt in out[0].chunk(2, 1)]

    def step(self, name, length, accepted, **options):
        """`accepted` lists the places of the true tokens in each request."""
        x = torch.full_like(self.x[..., :length], torch.nan)
        for chunk, tokens, outs, places in zip(x, self.x, self.outs, accepted):
            chunk[:, places] = tokens[:, len(outs) : len(outs) + len(places)]
        for out, outs, places in zip(self.call(name, x, self.pool, **options), self.outs, accepted):
            outs += out[:, places].unbind(1)


def by_counts(requests):
    requests.prefill(spare_columns=DRAFT - 1)
    rejected = 0
    for counts in ACCEPTED:  # The last round is accepted whole, as a decode needs.
        requests.step("draft", DRAFT, list(map(range, counts)), num_rejected=rejected)
        rejected = requests.indices([DRAFT - count for count in counts])
    requests.step("update", 1, [[0], [0]])


def by_windows(requests, is_tree=False):
    """In the tree, each true token after the first follows a rejected sibling."""
    requests.prefill(spare_columns=0)
    spread, layout = (2, requests.layout) if is_tree else (1, f"sliding_{requests.layout}")
    shape = 2, spread * DRAFT, requests.channels, requests.history
    windows = requests.memory.windows(shape, layout=layout)
    parents = requests.indices([[0, 0, 0, 2, 2, 4, 4, 6]] * 2) if is_tree else None
    for counts in ACCEPTED[:-1]:
        paths = [range(0, spread * count, spread) for count in counts]
        requests.step("draft", spread * DRAFT, paths, windows=windows, parents=parents)
        for slot, row, path in zip(requests.pool, windows, paths):
            slot.copy_(row[path[-1]])
        requests.step("update", 1, [[0], [0]])


def by_a_ring(requests):
    """A prefilled slot has its oldest input in column 0, as a ring does at a count of 0."""
    requests.prefill(spare_columns=DRAFT - 1)
    for counts in ACCEPTED:
        ring = requests.indices([len(outs) - PROMPT for outs in requests.outs])
        requests.step("update", DRAFT, list(map(range, counts)), cache_seqlens=ring)


WAYS = {"counts": by_counts, "ring": by_a_ring, "chain": by_windows}
WAYS["tree"] = partial(by_windows, is_tree=True)


@pytest.mark.parametrize("rollback", WAYS)
@pytest.mark.parametrize("layout", ["cl", "cf"])
@pytest.mark.parametrize("form", FORMS, ids=lambda form: "-".join(map(str, form)))
def test_accepted_tokens(kernel, native, form, layout, rollback):
    requests = Requests(kernel, Memory(native.device), form, layout)
    with kernel.routes.record(native.device) as launches:
        WAYS[rollback](requests)
    # Outside the fused kernels, a head is summed in any order.
    is_exact = not any(requests.fusion.normalised) or are_fused(launches)
    for outs, want in zip(requests.outs, requests.call("fn", requests.x)):
        assert want.isfinite().all()
        (assert_same if is_exact else assert_close)(torch.stack(outs, 1), want[:, : len(outs)])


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
