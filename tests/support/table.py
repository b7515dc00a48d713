"""The case table. It runs on every backend, in the emulator and under the memory checkers.

Each generator function is a group. It sweeps what its name says, and draws the other options from
a seeded `Draw`. In the arguments of that, a list stands for a draw from it.
"""

import inspect
import random
from itertools import product

import torch

from support.cases import Conv, Prefill, Update, VarlenStates
from support.draft_cases import TREES, Draft, LinkedDraft
from support.fusions import MODELS, QKV, Gated, Residual, Split
from support.memory import LAYOUTS, MAIN_LAYOUTS, OVERLAPPING_LAYOUTS, SLIDING_LAYOUTS, Strides

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
INDEX_DTYPES = [torch.int32, torch.int64]
OTHER_ACTIVATIONS = ["relu"]  # On a GPU, only the general kernels have these.
ACTIVATIONS = [None, "identity", "silu", "swish", *OTHER_ACTIVATIONS]
IDS = ["packed", "padded", "scattered", "rare"]
TILES = [2**power for power in range(2, 12)]
ALL_LAYOUTS = [*LAYOUTS, *OVERLAPPING_LAYOUTS]
RAGGED = [  # lengths, and the columns of padding after them
    ((4, 0, 4), 0),
    ((0, 0, 1, 2, 3, 0, 1, 1, 9, 0), 5),
    ((1,) * 40, 0),
    ((31, 33, 64, 1, 127), 0),
    ((2, 1, 1030, 3, 1), 70),
    ((256, 8, 248), 8),
    ((0, 0), 9),
    ((77,), 0),
]
# A kind of fusion and a width. The models' have the fast kernels, and the others only some.
MODEL_FORMS = [("gated", 3), ("gated", 7), ("residual", 4), ("heads", 4)]
FUSED_FORMS = [*MODEL_FORMS, ("gated", 4), ("parts", 4)]
FUSIONS = {
    "gated": [Gated()],
    "residual": [Residual()],
    "heads": [
        QKV,
        Split((256, 128), (128, None)),
        Split((128, 128), (None, 128), eps=0.25),
        Split((128,), (128,)),
    ],
    "parts": [Split((16, 8, 40)), Split((12, 132)), Split((8, 4, 16, 4)), Split((24,))],
    "composed": [
        Split((8, 128, 12), (None, 128, None)),
        Split((64, 128, 8), (64, 64, None)),
        Split((96, 96, 12), (96, 96, None)),
        Split((5, 6, 1), (None, 3, 1)),
        Split((8, 8, 8, 8, 8), (None, 4, None, 8, None)),
    ],
}
# What a convolution may do with states.
STATELESS, RESUMED = {"initial": False, "final": None}, {"initial": True, "final": None}
CARRIED, ALIASED = {"initial": True, "final": "new"}, {"initial": True, "final": "aliased"}
NEW, GIVEN = {"initial": False, "final": "new"}, {"initial": False, "final": "given"}
STATES = [RESUMED, NEW, GIVEN, CARRIED, CARRIED | {"final": "given"}, ALIASED]
FINALS = ["new", "given", "aliased"]
# The engines' drafts, which have instantiations of their own in each 16-bit type.
FLOAT_FILTER = {"weight_dtype": torch.float32, "bias_dtype": torch.float32}
CHAINS = {"state_layout": "cl", "tree": None, "windows": None}
MATRIX = {"state_layout": "cf", "has_counts": False, "spare_columns": 0}
CHAIN_FORMS = [*(CHAINS | {"width": width} for width in (4, 3, 7)), CHAINS | FLOAT_FILTER]
WINDOW_FORMS = [MATRIX, MATRIX | {"width": 3}, {"state_layout": "cl"} | FLOAT_FILTER]
# What any case draws, unless its group says otherwise.
COMMON = {"dtype": DTYPES, "activation": [None, *["silu"] * 3], "bias": [False, *[True] * 3]}
COMMON |= {"index_dtype": INDEX_DTYPES, "state_layout": MAIN_LAYOUTS}


def dilated(*pairs):
    """The options of each (width, dilation)."""
    return [{"width": width, "dilation": dilation} for width, dilation in pairs]


FILTERS = dilated(*product((1, 2, 3, 4, 5, 7, 8), [1]), (4, 3), (7, 2), (9, 1), (19, 2))


def variants(layout):
    """A main layout, and those that differ from it in their alignment."""
    return [layout + suffix for suffix in ("", "_slice", "_by2", "_odd", "_offset", "_odd_rows")]


def like_its_model(fusion, width):
    return {"fusion": fusion, "width": width, "activation": fusion.activation}


class Draw(random.Random):
    def pick(self, value):
        """`value`, with a draw in the place of each list."""
        if isinstance(value, list):
            return self.pick(self.choice(value))
        if isinstance(value, dict):
            return dict(zip(value, map(self.pick, value.values())))
        return tuple(map(self.pick, value)) if type(value) is tuple else value

    def case(self, kind, *arguments, **options):
        return kind(*self.pick(arguments), **self.pick(options))

    def conv(self, shape, layout, **fixed):
        drawn = {"initial": [False, True], "final": [None, None, *FINALS]}
        drawn["ids"] = None if "lengths" in fixed else [None] * 6 + IDS
        return self.case(Conv, shape, layout, **COMMON | drawn | fixed)

    def ragged(self, channels, ragged, layout, **fixed):
        lengths, padding = ragged
        return self.conv((1, channels, sum(lengths) + padding), layout, lengths=lengths, **fixed)

    def lengths(self, count, *choices):
        return tuple(self.choices(choices, k=count))

    def slots(self, count):
        slots = self.sample(range(count + 2), count)
        return tuple(-1 if self.random() < 0.25 else slot for slot in slots)

    def update(self, shape, layout, **fixed):
        shape = self.pick(shape)
        drawn = {"slots": [None, self.slots(shape[0])], "spare_columns": [0, 0, 1, 1, 2, 5]}
        drawn["ring"] = [None, None, tuple(self.choices(range(-9, 40), k=shape[0]))]
        return self.case(Update, shape, layout, **COMMON | drawn | fixed)

    def prefill(self, channels, ragged, layout, **fixed):
        lengths, padding = self.pick(ragged)
        drawn = {
            "slots": [None, *[self.slots(len(lengths))] * 2],
            "resumed": [None, ([0, 1],) * len(lengths)],
            "flag_dtype": [torch.bool, *INDEX_DTYPES],
            "spare_columns": [0, 1, 6],
        }
        shape = 1, channels, sum(lengths) + padding
        return self.case(Prefill, shape, layout, lengths=lengths, **COMMON | drawn | fixed)

    def prefill_options(self):
        """For the fast forward, whose tiles of 4, 8 or 16 tokens leave each sequence's head out."""
        pools = [{}, {}, {"spare_columns": 1}, {"spare_columns": 5}, {"state_dtype": torch.float32}]
        for pool, layout in product(pools, MAIN_LAYOUTS):
            # A head lies across a border between tiles, and the padding slot covers a whole tile.
            across = 15 - self.choice([0, 1]), 0, 1, 2, 38, 7, 1, 3, 0, 24
            slots = self.sample(range(12), len(across))
            slots[4] = slots[self.choice([1, 2, 5])] = -1
            options = {"slots": tuple(slots), "state_layout": layout, "spare_columns": 0}
            yield (across, self.choice([0, 2, 21])), options | pool

    def padding(self, count):
        """One sequence has the padding slot, in the pool or past it. Of four, one also has -1."""
        pad = self.choice([0, 0, count + 4, 2**31 - 1])
        slots = [pad, -1][: count // 2] + self.sample(range(1, count + 1), count)
        return {"slots": tuple(self.sample(slots[:count], count)), "pad_slot_id": pad}

    def draft_options(self, lengths, **fixed):
        """For sequences of these lengths. Engines' slots and windows are just large enough."""
        count, longest = len(lengths), max([1, *lengths])
        has_counts = fixed.pop("has_counts", self.random() < 0.5)
        trees = [None] if fixed.get("windows") in SLIDING_LAYOUTS else [None, None, None, *TREES]
        tree = fixed.get("tree", self.choice(trees))
        at_front = fixed.pop("at_front", self.random() < 0.5)
        needed = longest - 1 if at_front else self.choice([longest // 2, longest, longest + 9])
        spare = self.choice([0, 0, 2]) + needed * has_counts
        layouts = [None, None, *MAIN_LAYOUTS, self.choice(list(LAYOUTS))]
        windows = fixed.get("windows", self.choice(layouts + [*SLIDING_LAYOUTS] * (not tree)))
        spare = fixed.get("spare_columns", spare)
        counts = tuple(self.choices(range(at_front, spare + at_front + 1), k=count))
        uncounted = None if at_front else self.randint(0, spare)
        drawn = {
            "accepted" if at_front else "rejected": counts if has_counts else uncounted,
            "spare_columns": spare,
            "tree": tree,
            "windows": windows,
            "window_rows": self.choice([None, self.slots(count)]) if windows else None,
            "spare_steps": self.choice([0, 0, 2]) if windows else 0,
        }
        return drawn | self.choice([{}, {"slots": self.slots(count)}, self.padding(count)]) | fixed

    def draft_tokens(self, longest, **fixed):
        """The batch and the length of `x`, which may be ragged, and options that suit them."""
        longest, fixed = self.pick((longest, fixed))
        if self.random() < 0.5:
            return 3, longest, self.draft_options([longest] * 3, **fixed)
        lengths = tuple(self.sample([longest, 0, 1, *self.choices(range(longest + 1), k=2)], 5))
        options = self.draft_options(lengths, **fixed) | {"lengths": lengths}
        return 1, sum(lengths) + self.choice([0, 3]), options

    def draft(self, channels, longest, layout, **fixed):
        batch, length, options = self.draft_tokens(longest, **fixed)
        return self.case(Draft, (batch, channels, length), layout, **COMMON | options)

    def fused(self, kind, form, batch, *length, channels=(8, 16, 20, 72, 264), **fixed):
        """A channel-last 16-bit case. A split has channels of its own."""
        fusion, weights = self.pick((FUSIONS[form[0]], [None, None, torch.float32]))
        fusion = fixed.get("fusion", fusion)
        drawn = like_its_model(fusion, form[1]) | {
            "layout": ["cl", "cl_slice"],
            "dtype": DTYPES[:2],
            "activation": [fusion.activation, *[None] * (form[0] == "residual")],
            "bias": [False, True],
            "weight_dtype": weights,
            "bias_dtype": weights,
            "index_dtype": [torch.int32, *INDEX_DTYPES],
            "large_plans": [False, True],
        }
        shape = batch, sum(getattr(fusion, "sizes", ())) or list(channels), *length
        return self.case(kind, shape, **drawn | fixed)

    def fused_conv(self, form, batch, length, **fixed):
        return self.fused(Conv, form, batch, length, **fixed)

    def fused_update(self, form, batch, *length, **fixed):
        return self.fused(Update, form, batch, *length, **{"slots": self.slots(batch)} | fixed)

    def fused_prefill(self, form, lengths, padding, **fixed):
        drawn = {"slots": self.slots(len(lengths)), "resumed": ([0, 1],) * len(lengths)} | fixed
        return self.fused(Prefill, form, 1, sum(lengths) + padding, lengths=lengths, **drawn)

    def fused_draft(self, form, longest, **fixed):
        batch, length, options = self.draft_tokens(longest, **fixed)
        return self.fused(Draft, form, batch, length, **options)


def models(draw):
    for layout, dtype in product(MAIN_LAYOUTS, DTYPES):
        yield Conv((2, 64, 200), layout, dtype)
        yield Conv((2, 16, 72), layout, dtype, ids="padded", **CARRIED)
        yield Update((3, 64), "cf", dtype, spare_columns=1, state_layout=layout)
    for layout in MAIN_LAYOUTS:
        yield Conv((2, 32, 96), layout, width=3, activation=None, bias=False)
        yield Conv((2, 32, 96), layout, width=7, activation=None)
        yield Conv((2, 32, 96), layout, dilation=3)
        yield Prefill((1, 32, 96), layout, lengths=(40, 2, 50), slots=(3, 0, 1), resumed=(1, 1, 0))
    yield Update((3, 64, 1), "cl_slice", spare_columns=1, state_layout="cf")
    yield VarlenStates((20, 16), "cf", lengths=(9, 2, 9))
    for fusion, channels, width in MODELS:
        yield Conv((2, channels, 40), **like_its_model(fusion, width))
    vllm = {"slots": (2, 0, 1), "pad_slot_id": 0, "out": "x"}
    yield Update((3, 64), "cf_slice", **vllm)
    yield Draft((1, 64, 12), lengths=(4, 4, 3), spare_columns=3, accepted=(2, 1, 4), **vllm)
    sglang = {"state_layout": "cf", "slots": (2, -1, 0), "window_rows": (0, 1, 2)}
    yield Draft((3, 64, 4), windows="sliding_cf", **sglang)
    yield LinkedDraft((3, 64, 4), tree="random", windows="cf", **sglang)


def tile_edges(draw):
    for tile, layout in product(TILES, MAIN_LAYOUTS):
        for length in (tile - 1, tile, tile + 1, tile + draw.choice([-4, -3, -2, *range(2, 9)])):
            yield draw.conv((2, 8, length), [layout, f"{layout}_slice"], width=[2, 3, 4, 4, 7, 8])
    for channels in (1, 2, 3, 6, 12, 31, 127, 129, 130, 256, 257, 260, 514, 1028, 2056):
        yield draw.conv((2, channels, 19), "cl", width=[4, 7])
        yield draw.conv((1, channels, [9, 16]), "cf")
        yield draw.update((2, channels), "cf")
        yield draw.draft(min(channels, 130), 3, "cl", width=[4, 4, 7])


def threads_with_many_tokens(draw):
    """Large enough that the emulator's small cards get the plans of a large input."""
    for layout, widths, dtype in product(MAIN_LAYOUTS, ([4, 4, 3], [7, 7, 6]), DTYPES[::2]):
        for shape in ((2, 72, 461), (61, 72, 15), (300, 4, 6)):
            yield draw.conv(shape, [layout, layout, f"{layout}_by2"], dtype=dtype, width=widths)


def fast_channel_last(draw):
    """The commonest channel-last calls, with a first or last tile of every length."""
    stateless = STATELESS | {"index_dtype": torch.int32, "width": [2, 3, 4, 4, 4]}
    for length in (4, 5, 7, *range(15, 50), 97, 127, 128, 129, 131, 150, 170, 461):
        shape = [2, 3, 37], [8, 16, 48, 64], length
        yield draw.conv(shape, ["cl", variants("cl")], ids=None, **stateless)
        yield draw.conv((2, [16, 16, 64], length), "cl", ids=IDS, **stateless)
    for count in (24, 24, 24, 127, 128, 511, 512):  # a block copies up to 512 offsets
        lengths = draw.lengths(count, 0, 1, 2, 3, 4, *([21] if count > 24 else [8, 29, 64]))
        yield draw.ragged(8 if count > 24 else [16, 72], (lengths, 11), "cl", **STATELESS)
    # Several waves of blocks on the emulator's small cards, so that the backward's plan tapers off.
    for layout, ids in (("cl", None), ("cl", "rare"), ("cl_odd", None)):
        yield Conv((19, 136, 520), layout, torch.float32, ids=ids)


def transposed_dout(draw):
    """The fast backward reads it in place, at any alignment. Others copy it, in square tiles."""
    for length, dtype in product((16, 17, 23, 30, 64, 129, 131, 150, 173, 264), DTYPES[:2]):
        own = STATELESS | {"width": [3, 4], "dout_layout": ["cf", "cf_mamba"], "ids": None}
        yield draw.conv(([1, 3], [8, 40], length), ["cl", "cl_slice"], dtype=dtype, **own)
    for dtype, cuts in product(DTYPES[:2], ({"ids": "padded"}, {"lengths": (3, 0, 70, 60)})):
        yield Conv((2 if "ids" in cuts else 1, 40, 141), "cl", dtype, dout_layout="cf", **cuts)
    shape = [1, 2], [32, 65, 72], [33, 64, 130]
    for (layout, other), dtype in product([("cl", "cf"), ("cf", "cl"), ("cf_mamba", "cl")], DTYPES):
        for dout_layout in (other, draw.choice(["constant", "stepped", f"{other}_odd"])):
            yield draw.conv(shape, layout, dtype=dtype, dout_layout=dout_layout)


def few_taps_far_apart(draw):
    """Channel-first filters whose history is too long for registers, over several tiles."""
    filters = [(2, 12), (3, 8), (4, 5), (5, 3), (7, 2), (8, 9), (4, 50), (8, 146), (2, 1024)]
    layouts = variants("cf")
    for taps in dilated(*filters):
        length = min(16 * (taps["width"] - 1) * taps["dilation"], 3200) + draw.randrange(700, 1100)
        for dtype, ids in zip(draw.sample(DTYPES, 2), (None, draw.choice(IDS)), strict=True):
            yield draw.conv((2, 5, length), layouts, dtype=dtype, ids=ids, **taps)
        ragged = (3, 0, length, 1, 130), draw.choice([0, 9, 300])
        yield draw.ragged(5, ragged, layouts, initial=True, **taps)
        yield draw.prefill(5, ragged, layouts, **taps)
        yield draw.update((3, 5, draw.randrange(128, 300)), layouts, **taps)
    for length in (127, 128, 129, 895, 896, 897):
        yield draw.conv((9, 13, length), layouts, width=7, dilation=2, dout_layout=ALL_LAYOUTS)


def misaligned_sequences(draw):
    """Channel-first inputs at each place in a vector, beside results that start on one."""
    for offset, dtype in product(range(1, 9), DTYPES):
        length = draw.choice([16, 43, 200, 277])
        layout = Strides(4 * (length + 3) + offset, length + 3, 1, offset)
        options = {"width": [2, 4, 4], "dout_layout": ["cf", layout], "ids": None}
        yield draw.conv((2, 4, length), layout, dtype=dtype, **options)
        shape = 2, [3, 6], [61, 131, 958, 1023, 2047]  # These misalign `seq_idx` too.
        yield draw.conv(shape, ["cf_offset", "cf_by2"], dtype=dtype, width=offset, ids=IDS)


def states(draw):
    """Wherever in a vector or a tile a sequence ends, and for many sequences of a few tokens."""
    filters = dilated(*[(4, 1)] * 4, (3, 1), (2, 1), (2, 2), (2, 3), (1, 1), (7, 1), (8, 1))
    lengths = *range(1, 20), 24, 27, 45, 128, 131, 1032, 2051
    for length, dtype, layout in product(lengths, DTYPES, MAIN_LAYOUTS):
        shape = 30 // length + draw.choice([1, 3]), [8, 64, 67, 72] if length < 16 else 8, length
        own = draw.choice(filters) | draw.choice([STATELESS, *STATES])
        yield draw.conv(shape, [layout, layout, variants(layout)], dtype=dtype, ids=None, **own)
    for taps, layout in product([*FILTERS, *dilated((5, 70), (130, 1))], MAIN_LAYOUTS):
        yield draw.conv(
            (3, 8, [1, 2, 3, 5] if taps in FILTERS else 30), layout, final="aliased", **taps
        )


def layouts(draw):
    side = {"side_layout": list(LAYOUTS), "state_layout": list(LAYOUTS)}
    for layout in ALL_LAYOUTS:
        yield Conv((3, 16, 72), layout)
        yield draw.conv((2, 12, 45), layout, **side, **draw.choice(FILTERS))
        yield Conv((2, 16, 40), "cf" if layout.startswith("cl") else "cl", dout_layout=layout)
        yield draw.update((3, 16, [1, 3]), layout, **side)
    for layout in LAYOUTS:
        yield draw.draft(8, 3, layout, windows=list(LAYOUTS), out=[None, "x"], **side)
        yield draw.draft(8, 3, "cl", dtype=DTYPES[:2], out=layout, **CHAINS)
    for layout in OVERLAPPING_LAYOUTS:
        yield Conv((2, 8, 24), state_layout=layout, side_layout=layout, **CARRIED)
        yield draw.draft(8, 3, layout)


def filters(draw):
    widths = product((*range(1, 10), 16, 33), [1])
    apart = [(1, 5), (2, 2), (2, 11), (4, 3), (6, 2), (7, 2), (12, 3), (2, 1024), (5, 256)]
    for (width, dilation), layout in product([*widths, *apart], MAIN_LAYOUTS):
        shape = [2, 3], [8, 10], [(width - 1) * dilation + more for more in (40, 67, 131)]
        for ids in (None, [*IDS, "scattered"]):
            yield draw.conv(shape, layout, width=width, dilation=dilation, ids=ids)
    for dilation, layout in product((1, 4), MAIN_LAYOUTS):
        yield draw.conv((2, 8, 255 * dilation + 40), layout, width=256, dilation=dilation)
    yield Conv((2, 8, 16), ids="packed", lengths=(3, 13))  # `seq_idx` overrides the offsets.


def right_padding(draw):
    """The final state lies anywhere in a row, and may reach into the initial one or be it."""
    own = {"initial": True, "final": FINALS, "ids": IDS, "unpadded": (0, 1, 17, 33, 70)}
    filters = dilated((4, 1), (7, 1), (3, 3), (19, 2))
    for layout, taps in product(("cl", "cf", "cf_offset"), filters):
        yield draw.conv((5, 8, 72), layout, **taps, **own)
    for layout in MAIN_LAYOUTS:
        yield Conv((3, 4, 2200), layout, ids="rare", unpadded=(3, 1025, 0), final="new")
        yield Conv((3, 4, 2), layout, ids="rare", unpadded=(0, 1, 2), final="aliased")
    for form in MODEL_FORMS:
        yield draw.fused_conv(form, 4, 32, **own | {"ids": "rare", "unpadded": (0, 1, 13, 31)})


def varlen_batches(draw):
    for ragged, layout in product(RAGGED, ("cl", "cf", "cf_offset")):
        yield draw.ragged(
            [8, 66, 520] if layout == "cl" else 8, ragged, layout, width=[2, 3, 4, 4], **STATELESS
        )
        yield draw.ragged(8, ragged, layout, width=[2, 4, 4, 7], **draw.choice(STATES))
        yield draw.ragged(8, ragged, layout, **draw.choice(FILTERS))
        yield draw.prefill([12, 16], ragged, layout, **draw.choice(FILTERS))
    for lengths, _ in RAGGED[:3]:  # The padding keeps these off the channel-last kernels.
        yield draw.conv((1, 8, 16 * len(lengths)), "cf", lengths=lengths, **CARRIED)
        yield draw.prefill(12, (lengths, 16 * len(lengths)), "cf")
    for layout in ("cl_by2", "cl_odd", "cf_offset", "stepped"):
        yield draw.ragged(136, RAGGED[3], layout, side_layout="stepped")
        yield draw.prefill(136, RAGGED[3], layout, side_layout="stepped", state_layout=layout)
    yield draw.prefill(8, RAGGED[3], "cl", width=40, spare_columns=300)


def fast_prefills(draw):
    """LFM3's history reaches across several short sequences."""
    for width in range(2, 9):
        own = {"width": width, "dtype": DTYPES[:2] if width > 4 else DTYPES}
        for ragged, options in draw.prefill_options():
            yield draw.prefill([8, 72], ragged, ["cl", "cl_by2"], **own, **options)
        for ends in (STATELESS, *STATES):
            ragged = (15, *draw.sample([0, 1, 2, 3, 6, 7, 14, 25], 8)), 3
            yield draw.ragged([8, 72], ragged, "cl", **own, **ends)
        # In place, a sequence begins at every distance from the end of a tile.
        ragged = draw.lengths(60, 0, 1, 2, 3, 5, 10, 27), 3
        yield draw.prefill(8, ragged, variants("cl"), state_layout="cl", spare_columns=0, **own)
    pools = [{"state_layout": layout, "spare_columns": 0} for layout in MAIN_LAYOUTS]
    for count, pool in product((511, 512), pools):  # a block copies up to 512 offsets
        ragged = (*draw.lengths(count - 1, 0, 1, 1, 2, 3, 4), 21), 3
        yield draw.prefill(8, ragged, "cl", slots=draw.slots(count), **pool)
    for pool in pools:  # a sequence's state takes more than one block
        yield draw.prefill(264, ((150, 2, 1, 97), 3), "cl", slots=(4, 0, 2, 1), **pool)


def wide_filters(draw):
    """Each instance, with widths at and between the sizes of the windows in registers."""
    windows = [9, 10, [11, 15, 16], [17, 24], [25, 31, 32]]
    for width, dtype, layout in product(windows, DTYPES, (variants("cf"), "cl", "cl_odd")):
        own = {"width": width, "dtype": dtype, "weight_dtype": [None, torch.float32]}
        for activation in (None, "silu"):
            shape = [1, 3], [6, 20], [250, 251, 256]
            yield draw.case(Conv, shape, layout, activation=activation, **own)
        yield draw.conv((2, 6, [draw.randint(4, 33), 75]), layout, ids=None, **own)
    # A stream's chunks and its pool: a state reaches past a tile, and blocks have idle lanes.
    for width, layout, length in product((9, 15, 32), MAIN_LAYOUTS, (1, [3, 8, 9], 32, 100)):
        yield draw.case(Conv, (3, 70, length), layout, width=width, initial=True, final=FINALS)
        yield draw.update((2, 8, length), layout, width=width, slots=None, ring=None)


def wide_channel_first(draw):
    """Several tiles in a sequence or in a band, and `x` as the end of a padded tensor."""
    for taps, dtype in zip(dilated((9, 1), (4, 3), (16, 1), (31, 1)), DTYPES * 2):
        own = taps | CARRIED | {"dtype": dtype, "ids": None}
        yield draw.conv((2, 2, 8195), ["cf", "cf_offset"], **own)
        yield draw.conv((67, 9, 21), "cf", dout_layout="cf_odd", **own)
    for width, length in product((7, 9, 15, 31, 32), (500, 750)):
        padded = Strides(4 * (length + width - 1), length + width - 1, 1, width - 1)
        options = {"dout_layout": "cf", "state_layout": "cf_odd", "activation": None}
        yield Conv((2, 4, length), padded, width=width, initial=True, **options)


def tensor_cores(draw):
    """A tile has 1152 tokens. A backward with an activation has another kernel."""
    for widths, dtype in product([(17, 32), (33, 64), (65, 128), (129, 256)], DTYPES[:2]):
        for width, length in zip(widths, (draw.choice([1149, 1152, 1160]), 700), strict=True):
            options = {"width": width, "dtype": dtype, "activation": None, "ids": None}
            options["weight_dtype"] = DTYPES if dtype == torch.bfloat16 else None
            yield draw.conv((1, 4, length), ["cf", "cf_by2", "cf_odd"], **options)
    yield Conv((2, 5, 2400), "cf", width=40, activation=None, **ALIASED)
    yield Conv((1, 4, 700), "cf_by2", width=32, activation=None, **GIVEN)
    yield Conv((35, 1, 130), "cf", width=33, activation=None)
    yield Conv((1, 4, 140), "cf", width=200, **ALIASED)
    yield Conv((1, 4, 140), "cf", torch.float16, width=40, weight_dtype=torch.float32)


def types(draw):
    for dtype, other in product(DTYPES, DTYPES):
        mix = {"dtype": dtype, "weight_dtype": other, "bias": True, "bias_dtype": DTYPES}
        yield draw.conv((2, 8, 24), MAIN_LAYOUTS, initial=True, state_dtype=DTYPES, **mix)
        yield draw.draft(8, 3, "cl", **CHAINS, **mix)
        mix |= {"state_dtype": other, "weight_dtype": DTYPES}
        yield draw.conv((2, 8, 2), "cl", initial=True, final="given", **mix)
        yield draw.update((3, 16, [1, 2]), "cl", **mix)
        yield draw.prefill(8, RAGGED[1], MAIN_LAYOUTS, **mix)
    yield Conv((2, 8, 24), dtype=torch.float64, ids="padded", **CARRIED)
    yield Update((2, 8, 2), dtype=torch.float64)
    for activation in ACTIVATIONS:
        yield Conv((2, 8, 24), draw.choice(MAIN_LAYOUTS), activation=activation)
        yield Update((2, 8), "cf", activation=activation)


def other_activations(draw):
    for activation, layout, dtype in product(OTHER_ACTIVATIONS, MAIN_LAYOUTS, DTYPES):
        own = {"activation": activation, "dtype": dtype}
        for width, ids in product((4, 8), (None, "padded", "scattered")):
            yield draw.conv((1, 8, 272), layout, width=width, ids=ids, **own)
        yield draw.conv((1, 8, 300), layout, lengths=(130, 0, 150), **own)
        yield draw.conv((2, 8, 0), layout, **CARRIED, **own)
        yield draw.prefill(8, RAGGED, layout, **own)
        for out in (None, "x"):
            yield draw.update((3, 8, [1, 5, 70]), layout, out=out, **own)
            yield draw.draft(8, 4, layout, out=out, **own)


def instantiations(draw):
    """Each kernel is compiled for a dtype, a stencil, an alignment and a kind of boundary."""
    layouts = "cl", "cl_by2", "cl_odd", "cf"
    for dtype, width, layout, dilation in product(DTYPES, (3, 4, 7), layouts, (1, 2)):
        yield Conv((2, 8, 48), layout, dtype, width, dilation)
    for dtype, width in product(DTYPES, (3, 4, 7)):
        for options in ({"dout_layout": "cf"}, {"activation": None}):
            yield Conv((2, 16, 48), "cl", dtype, width, **options)
        for dilation in (1, 2, 5):
            yield Conv((1, 8, 45 * dilation), "cf_offset", dtype, width, dilation)
    for dtype, options in product(DTYPES, [{}, {"ids": "rare"}, {"lengths": (30, 18)}]):
        yield Conv((1, 64, 48), "cl", dtype, **options)  # a small input's tiles
        yield Conv((1, 8, 48), "cl", dtype, width=2, **options)


def masked_instantiations(draw):
    """Masks that differ at every position, in each copy of the code that a compiler makes."""
    forms = [("cl", 4), ("cl_by2", 4), ("cl_odd", 4), ("cl", 8), ("cl_odd", 8)]
    forms += product(("cf", "cf_offset"), (4, 8))
    for (layout, width), dtype, activation in product(forms, DTYPES, (None, "silu")):
        # Channel-last has other kernels for 32-bit ids.
        for index_dtype in INDEX_DTYPES if "cl" in layout and width == 4 else INDEX_DTYPES[:1]:
            options = {"width": width, "activation": activation, "index_dtype": index_dtype}
            states = CARRIED if width == 8 else {}
            yield Conv((1, 8, 272), layout, dtype, ids="scattered", **options, **states)
        if "cl" in layout and width == 4:
            lengths = draw.lengths(100, *range(6))
            yield Conv((1, 16, 502), layout, dtype, lengths=lengths, activation=activation)


def updates(draw):
    """States of each size, and tokens that no wide access serves."""
    for columns, state_layout in product((*range(10), 16, 37), MAIN_LAYOUTS):
        width = min(columns + draw.choice([0, 1]), draw.choice([4, 8])) or 1
        state = {"width": width, "spare_columns": columns - width + 1, "state_layout": state_layout}
        yield draw.update((3, 24), "cf", ring=None, **state)
        yield draw.update((3, 10, [1, 2, 4, 11]), MAIN_LAYOUTS, **state)
    for tokens, spare_columns in product((1, 2, 4, 5, 9, 24, 25, [17, 300]), (0, 1, 4, 9, 22, 70)):
        state = {"state_layout": list(LAYOUTS), "spare_columns": spare_columns}
        yield draw.update((3, [7, 129], tokens), ["cf", "cf_slice", "cl", "stepped"], **state)
    for taps, dtype in product([*FILTERS, *dilated((4, 2), (6, 1))], DTYPES):
        for state_dtype in dict.fromkeys([dtype, torch.float32]):
            options = {"dtype": dtype, "state_dtype": state_dtype, **taps}
            yield draw.update((3, [8, 130], [2, 6, 6, 16, 33]), ["cf", "cf", "cl"], **options)
    # A block shifts a long state together, in several turns.
    for tokens, spare_columns in product((1, 3, 17, 40), (8, 13, 30)):
        long_state = {"state_layout": "cf", "spare_columns": spare_columns, "ring": None}
        yield draw.update((3, 131, tokens), MAIN_LAYOUTS, **long_state)
    # A thread takes two channels, and the block writes rings together.
    for dtype, tokens, ring in product(DTYPES, (1, 4, 9), (None, (5, -3, 2**31 - 1))):
        state = {"state_layout": "cf", "spare_columns": [2, 5, 14], "ring": ring}
        yield draw.update((3, [6, 62], tokens), MAIN_LAYOUTS, dtype=dtype, width=[2, 3, 4], **state)
    # Where the channels fill the emulator's small cards, a thread takes more tokens.
    for tokens, channels in product((25, 64, 65), (688, 689)):
        yield draw.update((3, channels, tokens), "cl", state_layout="cf")
    for ring in (None, (2**31 - 1, -(2**31))):
        yield draw.update((2, 6, 3), "cf", width=256, dilation=4, ring=ring)
    yield Update((2, 8, 3), ring=(2**63 - 1, -(2**63)), index_dtype=torch.int64, spare_columns=4)
    yield Update((300, 4), "cf", pool=303)


def fast_decodes(draw):
    """Short states in either layout, with a kernel for each size."""
    for dtype, width, spare, pool in product(DTYPES, (3, 4, 7), (0, 1), MAIN_LAYOUTS):
        state = {"spare_columns": spare, "state_layout": pool, "ring": None, "large_plans": True}
        for tokens in draw.pick((1, [2, 3, 4], [5, 8, 15]))[: 1 if width > 4 else 3]:
            yield draw.update((3, 520, tokens), "cl", dtype=dtype, width=width, **state)
        state["ring"] = 0, 1, 2, -5, 2**31 - 1
        yield draw.update((5, 8, [1, 2, 7]), "cl", dtype=dtype, width=min(width, 4), **state)
    for dtype, out in product(DTYPES[:2], (None, "cl", "x")):  # A thread takes one channel.
        yield Update((4, 132, 1), dtype=dtype, slots=(2, -1, 0, 3), pool=4, pad_slot_id=0, out=out)
    for dtype, weights, states in product(DTYPES[:2], ({}, FLOAT_FILTER), (None, torch.float32)):
        for pool, spare_columns in (("cl_slice", 0), ("cf", 1)):
            state = {"spare_columns": spare_columns, "state_layout": pool, "ring": None}
            yield draw.update((3, 16, 1), "cl", dtype=dtype, state_dtype=states, **weights, **state)


def varlen_states(draw):
    layouts = ["cf", "cf_slice", "cf_odd", "cl", "stepped"]
    for (lengths, padding), state_len in zip(RAGGED, (3, 4, 1, 40, 7, 300, 3, 0), strict=True):
        own = {"index_dtype": INDEX_DTYPES, "lengths": lengths, "state_len": state_len}
        yield draw.case(VarlenStates, (sum(lengths) + padding, [5, 8, 130]), layouts, DTYPES, **own)


def empty(draw):
    for shape, layout in product([(1, 8, 0), (0, 8, 4), (2, 0, 4)], MAIN_LAYOUTS):
        yield Conv(shape, layout)
        yield Conv(shape, layout, ids=draw.choice([None, "packed"]), **CARRIED)
        yield Update(shape, layout, pool=2)
        yield Draft(shape, layout, pool=2, rejected=(0,) * shape[0], tree="star", windows="cf")
    for length, lengths in product((0, 5), [(0, 0), ()]):
        yield Conv((1, 8, length), lengths=lengths, **CARRIED)
        yield VarlenStates((length, 8), "cf", lengths=lengths)
        for out in (None, "cl"):
            yield Prefill((1, 8, 8 * length), lengths=lengths, pool=2, out=out)
            yield Draft((1, 8, length), lengths=lengths, pool=2, windows="cl", out=out and "x")
    for taps in dilated((1, 1), (2, 5), (13, 1), (256, 4)):
        yield Conv((2, 8, 0), "cl", **taps, **CARRIED)
        yield Conv((1, 8, 0), "cf", lengths=(0, 0), **taps, **CARRIED)
    for fusion, channels, width in MODELS:
        yield Conv((2, channels, 0), **CARRIED, **like_its_model(fusion, width))
        yield Update((0, channels, 1), pool=2, **like_its_model(fusion, width))
    yield Update((2, 8, 0), out="cl")
    yield Draft((2, 8, 3), slots=(-1, -1), pool=0, windows="cf", window_rows=(-1, -1))


def fused_instantiations(draw):
    for form, dtype in product(MODEL_FORMS, DTYPES[:2]):
        types = {"dtype": dtype, "index_dtype": torch.int32}
        for varlen in ({}, {"ids": "padded"}, {"lengths": (15, 0, 2, 26)}):
            yield draw.fused_conv(form, 1, [44, 48], **types, **varlen)
            # Split has instances with and without a bias, and with and without states.
            for own in ({}, {"bias": False}, {"initial": True}) if form[0] == "heads" else ():
                yield Conv((1, 384, 48), fusion=QKV, **own, **types, **varlen)
        yield draw.fused_conv(form, 2, 11, **types)  # too short for the fast kernels
        # The pools of transformers, SGLang and vLLM.
        for pool, spare_columns in (("cf", 1), ("cf", 0), ("cl", 0)):
            state = {"state_layout": pool, "spare_columns": spare_columns}
            for tokens, weights in ((1, None), (draw.randint(2, 6), None), (1, torch.float32)):
                types |= {"weight_dtype": weights, "bias_dtype": weights}
                yield draw.fused_update(form, 3, tokens, **types, **state)


def fused_training(draw):
    lengths = [[1, 2, 3, 5], [7, 8, 9, 15], [16, 17, 23, 24, 25], [31, 32, 33, 63, 64, 65]]
    for form, choices in product(FUSED_FORMS, lengths):
        yield draw.fused_conv(form, [1, 2, 3], choices)
    for form in FUSED_FORMS:
        yield draw.fused_conv(form, 1, [127, 128, 129, 150])
        yield draw.fused_conv(form, 2, 27, dilation=2, ids=[None, "padded"])
        yield draw.fused_conv(form, 2, 19, dout_layout=["cf", "constant", "cl_slice"])
        yield draw.fused_conv(form, 2, [41, 72], ids="padded")
        yield draw.fused_conv(form, 2, [7, 33], ids="scattered")
        packed = draw.lengths(14, 0, 1, 2, 3, 8, 21)
        yield draw.fused_conv(form, 1, sum(packed) + draw.choice([0, 5, 11]), lengths=packed)
    # Several of a backward's tiles, and several blocks of channels.
    for fusion, channels, width in MODELS:
        yield Conv((1, channels, 270), large_plans=True, **like_its_model(fusion, width))
    yield Conv((1, 1032, 16), **like_its_model(Gated(), 3))
    yield Conv((1, 1152, 16), fusion=Split((512, 128, 384, 128), (128, None, 128, 128)))
    yield Conv((2, 384, 11), fusion=QKV, unused=1)


def fused_states(draw):
    ends = {"initial": [False, True], "final": FINALS, "state_layout": ["cl", *MAIN_LAYOUTS]}
    for form in FUSED_FORMS:
        yield draw.fused_conv(form, 2, [16, 37], **RESUMED)
        yield draw.fused_conv(form, 2, 31, **CARRIED)  # saved by the last tile
        for length in ([1, 2, 5], [2, 24]):
            yield draw.fused_conv(form, 3, length, **ends)
        yield draw.fused_conv(form, 2, 29, ids="padded", **ends)
        yield draw.fused_conv(form, 1, 20, state_dtype=torch.float32, **ALIASED)
        for end in FINALS:
            yield draw.fused_conv(form, 1, 48, lengths=(15, 0, 1, 2, 27), **ends | {"final": end})
        # With two axes, "cf" has channel stride 1.
        yield draw.fused_update(form, 5, slots=None, layout=["cf", "cf_slice"], state_layout="cf")
        yield draw.fused_update(form, 2, 3, ring=(1, 7), spare_columns=4)
        yield draw.fused_update(form, 3, [1, 2], state_dtype=torch.float32)
        yield draw.fused_update(form, 3, [9, 15], spare_columns=[0, 1])
        yield draw.fused_update(form, 2, 32, slots=[None, (-1, 1)])


def fused_prefills(draw):
    for kind, widths in (("gated", (2, 3, 4)), ("residual", (2, 3, 4)), ("heads", (3, 4))):
        for ragged, options in draw.prefill_options():
            yield draw.fused_prefill((kind, draw.choice(widths)), *ragged, **options)
    for form, pool in product(FUSED_FORMS, MAIN_LAYOUTS):
        mixed = (1,) * 9 + tuple(draw.sample([0, 2, 3, 5, 17, 41], 6))
        yield draw.fused_prefill(form, mixed, draw.choice([0, 7]), state_layout=pool)
        # Too short for the fast forward.
        yield draw.fused_prefill(form, (2, 0, 8, 1), 2, state_layout=pool, spare_columns=[0, 1])
    for form, count in product([("gated", 3), ("parts", 4)], (511, 512)):
        few = {"fusion": Split((4, 4))} if form[0] == "parts" else {}
        yield draw.fused_prefill(form, draw.lengths(count, 0, 0, 1, 2, 4), 3, channels=[8], **few)


def fused_by_composition(draw):
    """What a fused kernel is likely to decline."""
    changes = [{"layout": "cf"}, {"layout": ["cf_mamba", "cl_odd", "cl_time_major"]}]
    changes += [{"dtype": torch.float32}, {"dtype": torch.float64}, {"state_dtype": torch.float32}]
    changes += [{"activation": "relu"}, {"activation": [None, "silu"]}, {"dilation": [2, 3]}]
    for form, change in product([*MODEL_FORMS[1:], ("composed", 4)], changes):
        yield draw.fused_conv(form, 2, 19, initial=[False, True], final=[None, "new"], **change)
        yield draw.fused_update(form, 3, 1, **change)
        yield draw.fused_prefill(form, (3, 0, 9), 2, **change)
        yield draw.fused_draft(form, 3, out=[None, "cl"], **change)
    for fusion in FUSIONS["composed"]:
        yield Conv((2, sum(fusion.sizes), 9), fusion=fusion)
        yield Update((1, sum(fusion.sizes)), fusion=fusion)


# A call for each kernel that serves a pool: the shape of `x`, its layout, and other options.
LONG = {"lengths": (15, 0, 2, 38, 7, 21)}
POOL_CALLS = [
    ((1, 16, 90), "cl", LONG),  # the fast channel-last forward
    ((1, 72, 85), "cl_slice", LONG | {"state_layout": "cf", "spare_columns": 1}),
    ((1, 16, 90), "cl", LONG | {"width": 7}),  # the general one
    ((4, 16, 40), "cl", {"dilation": 2}),
    ((4, 5, 48), "cf", {"slots": None, "pad_slot_id": None}),  # channel-first, which has no slots
    ((1, 5, 700), "cf", {"lengths": (290, 3, 140, 250)}),  # staged
    ((4, 5, 130), "cf", {"width": 7, "dilation": 2}),
    ((1, 6, 30), "stepped", {"lengths": (9, 0, 2, 5, 11), "width": 11}),  # generic
    ((4, 16, 1), "cl", {}),  # the fast decode
    ((4, 16, 3), "cl", {"state_layout": "cf"}),
    ((4, 6, 5), "cf", {"state_layout": "cf", "spare_columns": 2}),  # the general decode
]


def given_outputs(draw):
    """`out` like `x`, less aligned than it, and in other layouts."""
    for shape, layout, options in POOL_CALLS:
        kind, count = Prefill if "lengths" in options else Update, len(options.get("lengths", ()))
        like, other = ("cl", "cf") if layout.startswith("cl") else ("cf", "cl")
        for out in (None, *variants(like), other, draw.choice(["stepped", "rows_last"])):
            padding = draw.padding(count or shape[0])
            yield kind(shape, layout, draw.choice(DTYPES), out=out, **padding | options)
        yield kind(shape, layout, out=draw.choice([None, like]), **options | {"pad_slot_id": 2})
    for form, out in product(FUSED_FORMS, (None, ["cl", "cl_slice"], "cl_by2", "cl_odd", "cf")):
        pool = {"out": out, "state_layout": MAIN_LAYOUTS}
        yield draw.fused_update(form, 4, [1, 3], **pool, **draw.padding(4))
        yield draw.fused_prefill(form, (15, 2, 19, 7), 5, **pool, **draw.padding(4))
    for out in ("cf", "cf_by2", "cl", "stepped"):
        yield draw.update((5, 16), "cf", out=out, **draw.padding(5))
    yield Update((2, 8), "cf", slots=(1, 0), pad_slot_id=-1, out="cf")
    yield Update((2, 8), "cf", slots=(1, 0), pad_slot_id=2**32)
    yield Update((2, 8), "cf", slots=(2**32, 0), pad_slot_id=2**32, index_dtype=torch.int64)
    yield Update((2, 8, 2), dtype=torch.float64, out="cf", pad_slot_id=0)


def in_place(draw):
    """An output overwrites the token that the next outputs need."""
    for tokens, layout in product((1, 2, 4, 5, 9, 15, 25, 70), ("cl", "cl_odd", "cf")):
        own = {"out": "x", "width": [2, 3, 4, 4, 7], **draw.padding(4)}
        yield draw.update((4, [8, 72], tokens), layout, **own)
    for layout, pool, width in product(("cf", "cf_slice"), MAIN_LAYOUTS, (3, 4, 7)):
        state = {"state_layout": pool, "spare_columns": 0, "ring": None, "width": width}
        yield draw.update((4, 520), layout, out="x", **state, **draw.padding(4))
    for taps in dilated((1, 1), (4, 3), (9, 1), (19, 2)):
        yield draw.update((3, 8, [3, 40]), MAIN_LAYOUTS, out="x", **taps)
    for tokens, layout in product((1, 3, 20), MAIN_LAYOUTS):
        yield draw.fused_update(("residual", 4), 4, tokens, layout=layout, out="x")
    for tree, width in product((None, "random"), (4, 7, 9)):
        yield draw.fused_draft(("residual", width), 6, tree=tree, out="x")
    for tree in TREES:  # A token's ancestors are overwritten too.
        yield draw.draft(6, [6, 13, 40], "cl", width=8, tree=tree, out="x")
    yield Update((2, 8, 3), dtype=torch.float64, out="x", pad_slot_id=1)


def fast_drafts(draw):
    # vLLM's: a channel-last pool, and more or fewer tokens than a thread loads at once.
    channels, lengths = [8, 8, 12, 516], [[1, 2, 3], [4, 5], [8, 9, 17]]
    layouts = {"state_layout": ["cl", "cl_slice", "cl_by4"], "out": [None, "x", "x", "cl_by4"]}
    for form, dtype, longest, has_counts in product(CHAIN_FORMS, DTYPES[:2], lengths, (0, 1)):
        options = form | layouts | {"dtype": dtype, "has_counts": has_counts}
        yield draw.draft(channels, longest, ["cl", "cl_slice"], **options)
    # SGLang's, with windows that move as the pool does and windows that don't.
    layouts = [*MAIN_LAYOUTS, "cl_slice", "cf_odd", "cl_odd", "sliding_cf", "sliding_cl", None]
    for form, windows, dtype in product(WINDOW_FORMS, layouts, DTYPES[:2]):
        tree = None if windows in SLIDING_LAYOUTS else [None, "random", "deep", "star"]
        own = {"windows": windows, "tree": tree, "out": [None, None, "x", "cl_slice"]}
        yield draw.draft(channels, [2, 4, 5, 9, 14], "cl", dtype=dtype, **form, **own)
    for form in WINDOW_FORMS:  # A pool that is almost what the instantiation needs.
        for change in ({"spare_columns": 1, "has_counts": False}, {"state_layout": "cf_odd_rows"}):
            yield draw.draft(8, 4, "cl", dtype=torch.bfloat16, **form | change)
    # A block holds the parents of up to 128 tokens. The windows bound a ragged tree's length.
    for longest, windows in (128, "cf"), (128, "cl"), (129, "cf"):
        tree = {"lengths": (3, longest, 0, 70), "tree": "deep", "windows": windows}
        yield Draft((1, 4, longest + 73), state_layout="cf", slots=(2, 0, 3, 1), **tree)


def other_drafts(draw):
    """Any history and any mix of types. The fast kernel holds a history of up to 7."""
    filters = [*FILTERS, *dilated((6, 1), (2, 3), (2, 7), (3, 2), (4, 2))]
    for taps, pool in product(filters, MAIN_LAYOUTS):
        yield draw.draft([6, 8], [1, 2, 3, 6, 9], "cl", windows=pool, state_layout=pool, **taps)
        own = {"tree": [None, *TREES], "out": [None, None, "x", "cf_odd"]}
        yield draw.draft([5, 8], [1, 4, 5, 15, 40, 70], pool, **taps, **own)
    for dtype, pool, windows in product(DTYPES, DTYPES, DTYPES):
        mix = {"dtype": dtype, "state_dtype": pool, "window_dtype": windows}
        yield draw.draft([8, 130], 4, "cl", windows=MAIN_LAYOUTS, **mix)
    for layout in SLIDING_LAYOUTS:
        yield draw.draft(6, 5, "cl", width=10, tree=None, windows=layout)
    for wide in ("dtype", "state_dtype", "window_dtype", "weight_dtype"):
        yield draw.draft(8, 3, "cl", windows="cf", **{wide: torch.float64})
    yield draw.draft(4, 3, "cf", width=256, dilation=4)
    lengths = draw.lengths(130, 0, 1, 2, 4)
    yield Draft((1, 4, sum(lengths) + 40), lengths=lengths, **draw.draft_options(lengths))


def linked_drafts(draw):
    """A block turns the links into parents together, though it may have few channels."""
    forms = [*WINDOW_FORMS, {"width": 7}, {"width": 11}]
    for form, longest in product(forms, (1, 4, 9, 35, 128, 129)):
        tree = draw.choice(["random", "deep"] if longest == 9 else list(TREES))
        own = {"dtype": DTYPES[:2], "cut": [False, True], "side_layout": ["cf", "cf", "stepped"]}
        own |= draw.draft_options([longest] * 2, tree=tree, at_front=True, **form)
        yield draw.case(LinkedDraft, (2, [8, 520] if longest < 10 else 4, longest), **COMMON | own)


def fused_drafts(draw):
    forms = [("gated", 3), ("gated", 7), ("heads", 4), ("parts", 4)]
    own = CHAINS | {"weight_dtype": None, "bias_dtype": None, "out": [None, None, "cl", "cl_slice"]}
    for form, dtype, has_counts in product(forms, DTYPES[:2], (False, True)):
        yield draw.fused_draft(form, [1, 4, 5, 9], dtype=dtype, has_counts=has_counts, **own)
    for form in FUSED_FORMS:
        yield draw.fused_draft(form, 5, tree="random", windows="cf", **MATRIX)
        yield draw.fused_draft(form, 4, tree=None, windows="sliding_cf")
        yield draw.fused_draft(form, 3, out=["cl_odd", "cl_offset", "cf"], **CHAINS)


GROUPS = {
    name: list(dict.fromkeys(group(Draw(name))))
    for name, group in list(globals().items())
    if inspect.isgeneratorfunction(group)
}
