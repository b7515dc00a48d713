"""However a sequence is cut, its results are the same: bit for bit on a native backend.

Drafts and their rollback count too. Every rejected token is NaN, so it shows if it reaches another.
"""

from functools import partial
from itertools import pairwise

import pytest
import torch

from support.fusions import MODELS, UNFUSED, Gated, are_fused, on_fused_kernels
from support.memory import Memory
from support.oracle import assert_close, assert_same

FILTERS = [(3, 1), (4, 1), (7, 1), (4, 3), (7, 2), (12, 1), (31, 1)]


class Layer:
    """Two sequences and a filter. `form` is the fusion, channels, width and dilation."""

    cuts = 0, 1, 3, 3, 4, 8, 21, 37, 40, 104, 240  # The last is their length.

    def __init__(self, kernel, target, form, pool_layout, dtype=torch.bfloat16, layout="cl"):
        self.kernel, self.pool_layout, self.layout = kernel, pool_layout, layout
        self.fusion, self.channels, width, dilation = form
        self.memory, self.history = Memory(target.device), (width - 1) * dilation
        self.indices = partial(self.memory.place, dtype=torch.int32)
        if target.is_interpreted_triton:  # It is slow for each token of an update.
            self.cuts = self.cuts[:-2]
        shape = 2, self.fusion.streams * self.channels, self.cuts[-1]
        self.x = self.memory.randn(shape, dtype, layout)
        self.options = {
            "weight": self.memory.randn((self.channels, width), dtype),
            "bias": self.memory.randn((self.channels,), dtype),
            "activation": self.fusion.activation,
            "dilation": dilation,
            "fuse": self.fusion.of(kernel),
        }

    def call(self, name, *arguments, **others):
        """The outputs, joined along the channels."""
        out = getattr(self.kernel, f"causal_conv1d_{name}")(*arguments, **self.options, **others)
        return torch.cat(self.fusion.outputs(out[0] if "initial_states" in others else out), 1)

    def packed(self, name, chunk, *state, **others):
        """A call with both sequences in one row."""
        joined = self.memory.place(torch.cat(tuple(chunk.cpu()), 1)[None], chunk.dtype, self.layout)
        if "seq_idx" not in others:
            others["cu_seqlens"] = self.indices([0, chunk.shape[2], 2 * chunk.shape[2]])
        return torch.cat(self.call(name, joined, *state, **others).tensor_split(2, dim=2))

    def new_pool(self, value, spare_columns):
        values = torch.full((2, self.channels, self.history + spare_columns), value)
        return self.memory.place(values, self.x.dtype, self.pool_layout)


def ways_to_run(layer):
    """Functions that each give the outputs of the layer's two sequences."""
    x, length = layer.x, layer.cuts[-1]

    def by_states(chunk, state):
        states = {"initial_states": state, "final_states_out": state}
        return layer.call("fn", chunk, return_final_states=True, **states)

    def stream(step, cuts, spare_columns, is_ring=False):
        state, outs = layer.new_pool(0.0, spare_columns), []
        for begin, end in pairwise(cuts):
            ring = {"cache_seqlens": layer.indices([begin, begin + 5])} if is_ring else {}
            outs.append(step(x[..., begin:end], state, **ring))
        return torch.cat(outs, dim=2)

    update, tokens = partial(layer.call, "update"), [*range(24), length]
    ids = layer.indices(torch.arange(2 * length)[None] // length)
    return {
        "whole": partial(layer.call, "fn", x),
        "states": partial(stream, by_states, layer.cuts, 0),
        "prefill": partial(stream, partial(layer.packed, "prefill"), layer.cuts, 1),
        "shifting": partial(stream, update, layer.cuts, 0),
        "ring": partial(stream, update, layer.cuts, 2, is_ring=True),
        "shifting tokens": partial(stream, update, tokens, 1),
        "ring tokens": partial(stream, update, tokens, 0, is_ring=True),
        "seq_idx": partial(layer.packed, "fn", x, seq_idx=ids),
        "cu_seqlens": partial(layer.packed, "fn", x),
        "another layout": lambda: layer.call("fn", layer.memory.place(x.cpu(), x.dtype, "stepped")),
    }


# float32 shows a different order of additions, which rounding to 16 bits would mostly hide.
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("width", "dilation"), FILTERS)
def test_outputs(kernel, target, layout, width, dilation, dtype):
    ways = ways_to_run(Layer(kernel, target, (UNFUSED, 24, width, dilation), layout, dtype, layout))
    compare = assert_same if target.backend == "native" else assert_close
    whole = ways.pop("whole")()
    for way, run in ways.items():
        compare(run(), whole, way)


@pytest.mark.parametrize("width", [4, 7, 15])
def test_paired_channels_get_the_bits_of_single_ones(kernel, gpu, width):
    """CDNA, Blackwell and the emulator take two channels an instruction where `x` is aligned."""
    memory = Memory(gpu)
    (values, dout), weight, results = memory.values(2, 2, 8, 80), memory.randn((8, width)), []
    for layout in ("cl", "cl_odd"):
        x = memory.place(values, torch.float32, layout).requires_grad_()
        out = kernel.causal_conv1d_fn(x, weight, activation="silu")
        results.append([out, *torch.autograd.grad(out, x, memory.place(dout, x.dtype, layout))])
    assert_same(*results)


@pytest.mark.parametrize(("fusion", "channels", "width"), MODELS, ids=str)
def test_outputs_of_fused_kernels(kernel, native, fusion, channels, width, layout):
    ways, parts = ways_to_run(Layer(kernel, native, (fusion, channels, width, 1), layout)), {}
    for way in ("whole", "states", "prefill", "shifting", "shifting tokens"):
        with on_fused_kernels(kernel, native):
            parts[way] = ways[way]().chunk(len(fusion.normalised), dim=1)
        for got, want, normalised in zip(parts[way], parts["whole"], fusion.normalised):
            # The CPU's composition sums a head in any order.
            compare = assert_close if normalised and native.checks_index_values else assert_same
            compare(got, want, way)


PROMPT, DRAFT = 5, 4  # tokens
ACCEPTED = [(4, 1), (2, 3), (1, 1), (3, 2), (4, 4)]  # in each round, of each of two requests
FORMS = [(UNFUSED, 16, 4, 1), (UNFUSED, 6, 7, 1), (UNFUSED, 8, 4, 3), (Gated(), 16, 7, 1)]
FORMS += [(*model, 1) for model in MODELS]


class Requests(Layer):
    """Hands out each request's true tokens, and gathers the outputs of those that are accepted."""

    cuts = 0, 24

    def prefill(self, spare_columns):
        self.pool, fresh = self.new_pool(torch.nan, spare_columns), self.indices([0, 0])
        prompts = self.packed("prefill", self.x[..., :PROMPT], self.pool, has_initial_state=fresh)
        self.outs = [list(prompt.unbind(1)) for prompt in prompts]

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
    spread, prefix = (2, "") if is_tree else (1, "sliding_")
    shape = 2, spread * DRAFT, requests.channels, requests.history
    windows = requests.memory.windows(shape, layout=prefix + requests.pool_layout)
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


ROLLBACKS = {"counts": by_counts, "ring": by_a_ring, "chain": by_windows}
ROLLBACKS["tree"] = partial(by_windows, is_tree=True)


@pytest.mark.parametrize("rollback", ROLLBACKS)
@pytest.mark.parametrize("form", FORMS, ids=lambda form: "-".join(map(str, form)))
def test_accepted_tokens(kernel, native, form, layout, rollback):
    requests = Requests(kernel, native, form, layout)
    with kernel.routes.record(native.device) as launches:
        ROLLBACKS[rollback](requests)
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
