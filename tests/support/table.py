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
from support.memory import LAYOUTS, OVERLAPPING_LAYOUTS, SLIDING_LAYOUTS, Strides

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
INDEX_DTYPES = [torch.int32, torch.int64]
OTHER_ACTIVATIONS = ["relu"]  # On a GPU, only the general kernels have these.
ACTIVATIONS = [None, "identity", "silu", "swish", *OTHER_ACTIVATIONS]
IDS = ["packed", "padded", "scattered", "rare"]
TILES = [2**power for power in range(2, 12)]
MAIN_LAYOUTS = ["cf", "cl"]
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
FINALS = ["new", "given", "aliased"]


def dilated(*pairs):
    """The options of each (width, dilation)."""
    return [{"width": width, "dilation": dilation} for width, dilation in pairs]


FILTERS = dilated(*product((1, 2, 3, 4, 5, 7, 8), [1]), (4, 3), (7, 2), (9, 1), (19, 2))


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

    def common(self):
        drawn = self.pick({"dtype": DTYPES, "activation": [None, "silu", "silu", "silu"]})
        drawn["bias"] = self.random() < 0.75
        return drawn | self.pick({"index_dtype": INDEX_DTYPES, "state_layout": MAIN_LAYOUTS})

    def conv(self, shape, layout, **fixed):
        shape, layout, fixed = self.pick((shape, layout, fixed))
        drawn = {"initial": self.random() < 0.5, "final": self.choice([None, None, *FINALS])}
        drawn["ids"] = None if "lengths" in fixed else self.choice([None] * 6 + IDS)
        return Conv(shape, layout, **self.common() | drawn | fixed)

    def ragged(self, channels, ragged, layout, **fixed):
        lengths, padding = ragged
        return self.conv((1, channels, sum(lengths) + padding), layout, lengths=lengths, **fixed)

    def lengths(self, count, *choices):
        return tuple(self.choices(choices, k=count))

    def slots(self, count):
        slots = self.sample(range(count + 2), count)
        return tuple(-1 if self.random() < 0.25 else slot for slot in slots)

    def update(self, shape, layout, **fixed):
        shape, layout, fixed = self.pick((shape, layout, fixed))
        drawn = {
            "slots": self.choice([None, self.slots(shape[0])]),
            "ring": self.choice([None, None, tuple(self.choices(range(-9, 40), k=shape[0]))]),
            "spare_columns": self.choice([0, 0, 1, 1, 2, 5]),
        }
        return Update(shape, layout, **self.common() | drawn | fixed)

    def prefill(self, channels, ragged, layout, **fixed):
        (lengths, padding), layout, fixed = self.pick((ragged, layout, fixed))
        drawn = {
            "slots": self.choice([None, self.slots(len(lengths)), self.slots(len(lengths))]),
            "resumed": self.choice([None, tuple(self.choices([0, 1], k=len(lengths)))]),
            "flag_dtype": self.choice([torch.bool, *INDEX_DTYPES]),
            "spare_columns": self.choice([0, 1, 6]),
        }
        shape = 1, channels, sum(lengths) + padding
        return Prefill(shape, layout, lengths=lengths, **self.common() | drawn | fixed)

    def prefill_options(self):
        """For the fast forward, whose tiles of 4, 8 or 16 tokens leave each sequence's head out."""
        pools = [{}, {}, {"spare_columns": 1}, {"spare_columns": 5}, {"state_dtype": torch.float32}]
        for pool, layout in product(pools, MAIN_LAYOUTS):
            # A head lies across a border between tiles, and the padding slot covers a whole tile.
            across = 15 - self.choice([0, 1]), 0, 1, 2, 38, 7, 1, 3, 0, 24
            slots = self.sample(range(12), len(across))
            slots[4] = slots[self.choice([1, 2, 5])] = -1
            options = {"lengths": across, "slots": tuple(slots), "state_layout": layout}
            resumed = tuple(self.choices([0, 1], k=len(across)))
            options["resumed"] = self.choice([None, resumed, resumed])
            yield sum(across) + self.choice([0, 2, 21]), {"spare_columns": 0} | options | pool

    def padding_slot(self, slots):
        """Options in which the padding of `slots` has a slot of its own, in the pool or past it."""
        pad = self.choice([0, 0, len(slots) + 3, 2**31 - 1])
        slots = [self.choice([pad, pad, -1]) if slot < 0 else slot + 1 for slot in slots]
        return {"slots": tuple(slots), "pad_slot_id": pad}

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
        slots = self.slots(count)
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
        return drawn | self.choice([{}, {"slots": slots}, self.padding_slot(slots)]) | fixed

    def draft_tokens(self, longest):
        """The batch and the length of `x`, and its sequences' lengths if they are ragged."""
        if self.random() < 0.5:
            return 3, longest, None
        lengths = [longest, 0, 1, *self.choices(range(longest + 1), k=2)]
        self.shuffle(lengths)
        return 1, sum(lengths) + self.choice([0, 3]), tuple(lengths)

    def draft(self, channels, longest, layout, **fixed):
        channels, longest, layout, fixed = self.pick((channels, longest, layout, fixed))
        batch, length, lengths = self.draft_tokens(longest)
        options = self.common() | self.draft_options(lengths or [length] * batch, **fixed)
        return Draft((batch, channels, length), layout, lengths=lengths, **options)

    def fused(self, kind, width, channels=None, **fixed):
        """The convolution's channels, and the options of a channel-last 16-bit call."""
        fusion = self.choice(FUSIONS[kind])
        own_channels = sum(getattr(fusion, "sizes", ()))
        channels = channels or own_channels or self.choice([8, 16, 20, 72, 264])
        weights = self.choice([None, None, torch.float32])
        drawn = {
            "fusion": fusion,
            "width": width,
            "layout": self.choice(["cl", "cl_slice"]),
            "dtype": self.choice(DTYPES[:2]),
            "activation": self.choice([fusion.activation, *[None] * (kind == "residual")]),
            "bias": self.random() < 0.5,
            "weight_dtype": weights,
            "bias_dtype": weights,
            "index_dtype": self.choice([torch.int32, *INDEX_DTYPES]),
            "large_plans": self.random() < 0.5,
        }
        return channels, drawn | fixed

    def fused_conv(self, form, batch, length, **fixed):
        batch, length, fixed = self.pick((batch, length, fixed))
        channels, options = self.fused(*form, **fixed)
        return Conv((batch, channels, length), **options)

    def fused_update(self, form, batch, *length, **fixed):
        length, fixed = self.pick((length, fixed))
        channels, options = self.fused(*form, **{"slots": self.slots(batch)} | fixed)
        return Update((batch, channels, *length), **options)

    def fused_prefill(self, form, lengths, padding, **fixed):
        padding, fixed = self.pick((padding, fixed))
        drawn = {"lengths": lengths, "slots": self.slots(len(lengths))}
        drawn["resumed"] = tuple(self.choices([0, 1], k=len(lengths)))
        channels, options = self.fused(*form, **drawn | fixed)
        return Prefill((1, channels, sum(lengths) + padding), **options)

    def fused_draft(self, form, longest, **fixed):
        longest, fixed = self.pick((longest, fixed))
        batch, length, lengths = self.draft_tokens(longest)
        drawn = self.draft_options(lengths or [length] * batch, **fixed)
        channels, options = self.fused(*form, lengths=lengths, **drawn)
        return Draft((batch, channels, length), **options)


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


def threads_with_many_tokens(draw):
    """Large enough that the emulator's small cards get the plans of a large input."""
    for layout, widths, dtype in product(MAIN_LAYOUTS, ([4, 4, 3], [7, 7, 6]), DTYPES[::2]):
        for shape in ((2, 72, 461), (61, 72, 15)):
            yield draw.conv(shape, [layout, layout, f"{layout}_by2"], dtype=dtype, width=widths)


def fast_channel_last(draw):
    """The commonest channel-last calls, with a first or last tile of every length."""
    stateless = STATELESS | {"index_dtype": torch.int32}
    layouts = ["cl", "cl", "cl_slice", "cl_by2", "cl_odd"]
    for length in (*range(15, 50), 127, 128, 129, 131, 150, 170, 461):
        shape = [2, 3, 37], [8, 16, 48], length
        yield draw.conv(shape, layouts, width=[3, 4, 4], ids=None, **stateless)
        yield draw.conv((2, 16, length), "cl", ids=IDS, **stateless)
    for length, ids in product((4, 5, 7, 18, 97), (None, "rare", "padded")):
        yield draw.conv((2, 64, length), "cl", width=[2, 4], ids=ids, **stateless)
    for width, length in product((2, 4, 7), (16, 29, 47)):
        yield draw.conv((2, 16, length), "cl", width=width, ids=None, **CARRIED)
    for ragged, channels in product(RAGGED, (8, 66, 520)):
        yield draw.ragged(channels, ragged, "cl", width=[2, 3, 4, 4], **STATELESS)
    for count in (127, 128, 511, 512):  # a block copies up to 512 offsets
        yield draw.ragged(8, (draw.lengths(count, 0, 1, 2, 3, 4, 21), 0), "cl", **STATELESS)
    # Several waves of blocks on the emulator's small cards, so that the backward's plan tapers off.
    for layout, ids in (("cl", None), ("cl", "rare"), ("cl_odd", None)):
        yield Conv((19, 136, 520), layout, torch.float32, ids=ids)
    for dtype, channels in product(DTYPES, (16, 72)):  # the backward with offsets, in whole chunks
        lengths = draw.lengths(24, 0, 1, 2, 3, 5, 8, 29, 64)
        yield Conv((1, channels, sum(lengths) + 11), "cl", dtype, lengths=lengths)


def transposed_dout(draw):
    """The fast backward reads it in place, at any alignment. Others copy it, in square tiles."""
    for length, dtype in product((16, 17, 23, 30, 64, 129, 131, 150, 173, 264), DTYPES[:2]):
        shape = draw.pick(([1, 3], [8, 40], length))
        own = draw.pick({"width": [3, 4], "dout_layout": ["cf", "cf_mamba"]})
        yield draw.conv(shape, ["cl", "cl_slice"], dtype=dtype, ids=None, **own, **STATELESS)
    for dtype, cuts in product(DTYPES[:2], ({"ids": "padded"}, {"lengths": (3, 0, 70, 60)})):
        yield Conv((2 if "ids" in cuts else 1, 40, 141), "cl", dtype, dout_layout="cf", **cuts)
    shape = [1, 2], [32, 65, 72], [33, 64, 130]
    for (layout, other), dtype in product([("cl", "cf"), ("cf", "cl"), ("cf_mamba", "cl")], DTYPES):
        for dout_layout in (other, draw.choice(["constant", "stepped", f"{other}_odd"])):
            yield draw.conv(shape, layout, dtype=dtype, dout_layout=dout_layout)


def few_taps_far_apart(draw):
    """Channel-first filters whose history is too long for registers, over several tiles."""
    filters = [(2, 12), (3, 8), (4, 5), (5, 3), (7, 2), (8, 9), (4, 50), (8, 146), (2, 1024)]
    layouts = [layout for layout in LAYOUTS if layout.startswith("cf")]
    for taps in dilated(*filters):
        length = min(16 * (taps["width"] - 1) * taps["dilation"], 3200) + draw.randrange(700, 1100)
        for dtype, ids in zip(draw.sample(DTYPES, 2), (None, draw.choice(IDS)), strict=True):
            yield draw.conv((2, 5, length), layouts, dtype=dtype, ids=ids, **taps)
        ragged = (3, 0, length, 1, 130), draw.choice([0, 9, 300])
        yield draw.ragged(5, ragged, layouts, initial=True, **taps)
        yield draw.prefill(5, ragged, layouts, **taps)
        yield draw.update((3, 5, draw.randrange(128, 300)), layouts, **taps)
    for length in (127, 128, 129, 895, 896, 897):
        yield draw.conv((9, 13, length), layouts, width=7, dilation=2)
    for layout in ("cl", "constant", "cf_offset"):
        yield draw.conv((2, 6, 1100), "cf", width=7, dilation=2, dout_layout=layout)


def misaligned_sequences(draw):
    """Channel-first inputs at each place in a vector, beside results that start on one."""
    for offset, dtype in product(range(1, 8), DTYPES):
        length = draw.choice([16, 43, 200, 277])
        layout = Strides(4 * (length + 3) + offset, length + 3, 1, offset)
        options = {"width": [2, 4, 4], "dout_layout": ["cf", layout], "ids": None}
        yield draw.conv((2, 4, length), layout, dtype=dtype, **options)


def misaligned_ids(draw):
    """Channel-first sequences with `seq_idx` that don't start and end on 16 bytes."""
    shape = 2, [3, 6], [61, 131, 958, 1023, 2047]
    for width, dtype in product(range(1, 9), DTYPES):
        yield draw.conv(shape, ["cf_offset", "cf_by2"], dtype=dtype, width=width, ids=IDS)


def states_like_x(draw):
    """Channel-last kernels move such states as they do tokens of `x`."""
    like_x = {"state_layout": "cl", "ids": None, "final": "new"}
    for length, width in product((1, 2, 3, 4, 5, 6, 7, 8, 13, 14, 17, 27), (3, 4, 8)):
        yield draw.conv((2, 8, length), "cl", width=width, initial=draw.random() < 0.8, **like_x)
    for ragged, width in product(RAGGED, (2, 4, 7)):
        yield draw.ragged(8, ragged, "cl", width=width, initial=draw.random() < 0.8, **like_x)
    # In place, a sequence begins at every distance from the end of a tile.
    pool = {"state_layout": "cl", "spare_columns": 0}
    for dtype, width in product(DTYPES, (2, 4, 8)):
        ragged = draw.lengths(60, 0, 1, 2, 3, 5, 10, 27), 3
        yield draw.prefill(8, ragged, ["cl", "cl_by2", "cl_odd"], dtype=dtype, width=width, **pool)


def channel_first_states(draw):
    """Short states, wherever in a vector a sequence ends."""
    filters = dilated((4, 1), (4, 1), (3, 1), (2, 1), (2, 2), (2, 3))
    for length, dtype in product((*range(4, 20), 24, 128, 131, 1032, 2051), DTYPES):
        own = draw.choice(filters) | draw.choice([CARRIED, CARRIED, ALIASED, RESUMED, GIVEN])
        yield draw.conv(([1, 3], 8, length), ["cf", "cf", "cf_mamba"], dtype=dtype, ids=None, **own)
    for dtype, length in product(DTYPES, (32, 45)):
        yield Conv((19, 72, length), "cf", dtype, **CARRIED)


def few_tokens(draw):
    """Many sequences of a few tokens each."""
    filters = dilated(*[(4, 1)] * 5, (3, 1), (2, 1), (2, 3), (1, 1))
    for dtype, length in product(DTYPES, (1, 2, 3, 4, 5, 7, 13, 57)):
        own = draw.choice(filters) | draw.choice([STATELESS, STATELESS, CARRIED, ALIASED, GIVEN])
        shape = 30 // length + 3, draw.choice([64, 72, 67 if length < 4 else 72]), length
        for layout in ("cf", draw.choice(["cl", "cl_slice", "cl_odd", "cf_offset"])):
            yield draw.conv(shape, layout, dtype=dtype, ids=None, **own)
    for layout in ("cl", "constant", "stepped"):
        yield Conv((11, 72, 3), "cf", dout_layout=layout, initial=True, state_layout=layout)
    yield Conv((3, 72, 2), "cl", initial=True, final="given", state_dtype=torch.float32)


def channel_edges(draw):
    for channels in (1, 2, 3, 6, 12, 31, 127, 129, 130, 256, 257, 260, 514, 1028, 2056):
        yield draw.conv((2, channels, 19), "cl", width=[4, 7])
        yield draw.conv((1, channels, [9, 16]), "cf")
        yield draw.update((2, channels), "cf")


def layouts(draw):
    for layout in ALL_LAYOUTS:
        yield Conv((3, 16, 72), layout)
        side = {name: draw.choice(list(LAYOUTS)) for name in ("side_layout", "state_layout")}
        yield draw.conv((2, 12, 45), layout, **side, **draw.choice(FILTERS))
        yield Conv((2, 16, 40), draw.choice(MAIN_LAYOUTS), dout_layout=layout)
        yield draw.update((3, 16, [1, 3]), layout, **side)
    for layout in OVERLAPPING_LAYOUTS:
        yield Conv((2, 8, 24), state_layout=layout, side_layout=layout, **CARRIED)


def filters(draw):
    widths = [(width, 1) for width in (*range(1, 10), 16, 33, 256)]
    apart = [(1, 5), (2, 2), (3, 7), (4, 3), (5, 4), (8, 2), (12, 3), (2, 1024), (5, 256), (256, 4)]
    for (width, dilation), layout in product(widths + apart, MAIN_LAYOUTS):
        length = (width - 1) * dilation + draw.choice([40, 67])
        yield draw.conv((2, 8, length), layout, width=width, dilation=dilation)


def short_chunks(draw):
    for length, layout in product((1, 2, 3, 5), MAIN_LAYOUTS):
        yield draw.conv((3, 8, length), layout, **CARRIED)
        yield draw.conv((3, 8, length), layout, final="aliased", **draw.choice(FILTERS))
    for layout in MAIN_LAYOUTS:
        yield draw.conv((2, 8, 30), layout, final="aliased", width=5, dilation=70)
        yield draw.conv((2, 8, 30), layout, final="aliased", width=130)
        yield draw.conv((300, 4, 6), layout)


def sequence_ids(draw):
    for ids, layout in product(IDS, MAIN_LAYOUTS):
        yield draw.conv((3, 16, 264), layout, ids=ids, **CARRIED)
        yield draw.conv((2, 10, 131), layout, ids=ids, **draw.choice(FILTERS))
    yield Conv((2, 8, 16), ids="packed", lengths=(3, 13))


def packed_and_dilated(draw):
    for taps, layout in product(dilated((2, 2), (4, 3), (2, 11), (6, 2)), MAIN_LAYOUTS):
        shape = 2, 8, draw.choice([40, 77])
        yield draw.conv(shape, layout, ids=IDS, **taps)
        yield draw.conv(shape, layout, ids="scattered", **taps)
        yield Conv((1, 8, 70), layout, lengths=(3, 0, 29, 1, 30), **taps)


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
    for ragged, layout in product(RAGGED, MAIN_LAYOUTS):
        yield draw.ragged(8, ragged, layout, **CARRIED)
        yield draw.ragged(8, ragged, layout, **draw.choice(FILTERS))
        yield draw.prefill(12, ragged, layout, **draw.choice(FILTERS))
    for lengths, _ in RAGGED[:3]:  # The padding keeps these off the channel-last kernels.
        yield draw.conv((1, 8, 16 * len(lengths)), "cf", lengths=lengths, **CARRIED)
        yield draw.prefill(12, (lengths, 16 * len(lengths)), "cf")
    for ragged, layout in product(RAGGED, ("cf", "cf_offset")):
        yield draw.prefill(16, ragged, layout, width=[1, 2, 4, 4, 5, 8])
    for layout in ("cl_by2", "cl_odd", "cf_offset", "stepped"):
        yield draw.ragged(136, RAGGED[3], layout, side_layout="stepped")
        yield draw.prefill(136, RAGGED[3], layout, side_layout="stepped", state_layout=layout)
    yield draw.prefill(8, RAGGED[3], "cl", width=40, spare_columns=300)


def fast_prefills(draw):
    for width, channels in product((2, 3, 4), (8, 72)):
        for length, options in draw.prefill_options():
            layout = draw.choice(["cl", "cl_slice", "cl_by2"])
            yield Prefill((1, channels, length), layout, width=width, **draw.common() | options)
    ends = RESUMED, NEW, CARRIED, CARRIED | {"final": "given"}, ALIASED
    for states, layout, width in product(ends, MAIN_LAYOUTS, (2, 3, 4)):
        ragged = (15, *draw.sample([0, 1, 2, 3, 14, 25], 6)), 3
        yield draw.ragged([8, 72], ragged, "cl", width=width, state_layout=layout, **states)
    pools = [{"state_layout": layout, "spare_columns": 0} for layout in MAIN_LAYOUTS]
    for count, pool in product((511, 512), pools):  # a block copies up to 512 offsets
        ragged = (*draw.lengths(count - 1, 0, 1, 1, 2, 3, 4), 21), 3
        yield draw.prefill(8, ragged, "cl", slots=draw.slots(count), **pool)
    for pool in pools:  # a sequence's state takes more than one block
        yield draw.prefill(264, ((150, 2, 1, 97), 3), "cl", slots=(4, 0, 2, 1), **pool)


def wide_fast_prefills(draw):
    """LFM3's, whose history reaches across several short sequences."""
    for width in range(5, 9):
        for length, options in draw.prefill_options():
            options = draw.common() | options | {"dtype": draw.choice(DTYPES[:2])}
            yield Prefill((1, draw.choice([8, 72]), length), "cl", width=width, **options)
        own = {"width": width, "state_layout": MAIN_LAYOUTS, "dtype": DTYPES[:2]}
        for ends in (STATELESS, NEW, CARRIED, ALIASED):
            lengths = 15, *draw.sample([0, 1, 5, 6, 7, 8, 25], 7)
            yield draw.ragged(8, (lengths, 3), "cl", **own, **ends)


def wide_filters(draw):
    """At and between the sizes of the windows in registers."""
    widths = [(9, 10), (11, 15, 16), (17, 24), (25, 31, 32)]
    drawn = {"activation": [None, "silu"], "weight_dtype": [None, torch.float32], "ids": None}
    for window, dtype, layout in product(widths, DTYPES, MAIN_LAYOUTS):
        layouts = [layout + suffix for suffix in ("", "", "_slice", "_by2", "_odd", "_offset")]
        for width, length in zip(draw.choices(window, k=2), (draw.randint(4, 33), 250)):
            own = draw.pick(draw.choice([STATELESS, STATELESS, RESUMED, CARRIED, ALIASED]) | drawn)
            shape = [1, 3], [6, 20], [length + more for more in (0, 0, 1, 6)]
            yield draw.conv(shape, draw.choice(layouts), width=width, dtype=dtype, **own)
    for width, layout in product((9, 15, 31), MAIN_LAYOUTS):  # a stream's chunks, and its pool
        for length in (8, 32):
            yield Conv((2, 72, length), layout, width=width, **ALIASED)
        yield draw.update((2, 8, 16), layout, width=width, slots=None, ring=None)


def wide_channel_last(draw):
    """Each instance, tiles that a state reaches past, and blocks with idle lanes or tiles."""
    for width, layout, dtype in product((9, 16, 17), ("cl", "cl_odd"), DTYPES):
        for activation in (None, "silu"):
            yield Conv((1, 6, 75), layout, dtype, width=width, activation=activation)
    states = {"initial": True, "activation": [None, "silu"], "final": ["new", "aliased"]}
    for width, length in product((9, 12, 32), (1, 3, 9, 100)):
        yield draw.case(Conv, (5, 70, length), "cl", width=width, **states)
        yield draw.update((2, 8, length), "cl", width=width, slots=None, ring=None)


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
            if dtype == torch.bfloat16:
                options["weight_dtype"] = draw.choice([None, torch.float16, torch.float32])
            yield draw.conv((1, 4, length), ["cf", "cf_by2", "cf_odd"], **options)
    yield Conv((2, 5, 2400), "cf", width=40, activation=None, **ALIASED)
    yield Conv((35, 1, 130), "cf", width=33, activation=None)
    yield Conv((1, 4, 140), "cf", width=200, **ALIASED)
    yield Conv((1, 4, 140), "cf", torch.float16, width=40, weight_dtype=torch.float32)


def types(draw):
    for dtype, other in product(DTYPES, DTYPES):
        mix = {"dtype": dtype, "weight_dtype": other}
        mix |= {"bias": True, "bias_dtype": draw.choice(DTYPES), "state_dtype": draw.choice(DTYPES)}
        yield draw.conv((2, 8, 24), MAIN_LAYOUTS, initial=True, **mix)
        mix["state_dtype"], mix["weight_dtype"] = other, mix["state_dtype"]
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
            for tokens in (1, 5, 70):
                yield draw.update((3, 8, tokens), layout, out=out, **own)
            yield draw.draft(8, 4, layout, out=out, **own)


def instantiations(draw):
    """Each kernel is compiled for a dtype, a stencil, and an alignment or a state's size."""
    alignments = ["cl", "cl_by2", "cl_odd", "cf", "cf_by2", "cf_odd"]
    for dtype, width, layout in product(DTYPES, (4, 8), alignments):
        yield draw.conv((2, 8, 88), layout, dtype=dtype, width=[width, width - 1])
    for dtype, length, dilation in product(DTYPES, (45, 48), (1, 2)):
        yield Conv((2, 8, length), "cf", dtype, dilation=dilation)
    for dtype, width in product(DTYPES, (3, 4, 7)):
        for layout, dout_layout in (("cl", None), ("cl_by2", None), ("cl", "cf")):
            yield Conv((2, 8, 48), layout, dtype, width=width, dout_layout=dout_layout)
        for layout in alignments[:3]:
            yield Conv((2, 8, 40), layout, dtype, width=width, dilation=2)
        yield Conv((2, 6, 40), "cl", dtype, width=width, dilation=2)
        yield Conv((2, 8, 48), "cl", dtype, width=width, activation=None)
    varlen = [{}, {"ids": "rare"}, {"lengths": (30, 18)}]
    for dtype, options in product(DTYPES, varlen):
        yield Conv((1, 64, 48), "cl", dtype, **options)  # a small input's tiles
        yield Conv((1, 8, 48), "cl", dtype, width=2, **options)
    for dtype, width, ids in product(DTYPES, (4, 8), (None, "rare")):
        yield Conv((1, 8, 150), "cf_offset", dtype, width=width, dilation=1 if ids else 5, ids=ids)
        yield Conv((1, 8, 40), "cf", dtype, width=width - 1, ids=ids)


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
    for columns, state_layout in product((*range(10), 16, 37), MAIN_LAYOUTS):
        width = min(columns + draw.choice([0, 1]), draw.choice([4, 8])) or 1
        state = {"width": width, "spare_columns": columns - width + 1, "state_layout": state_layout}
        yield draw.update((3, 24), "cf", ring=None, **state)
        yield draw.update((3, 10, [1, 2, 4, 11]), MAIN_LAYOUTS, **state)
    for tokens, layout in product((2, 3, 4, 5, 8, 9, 16, 17, 20, 33, 300), MAIN_LAYOUTS):
        yield draw.update((3, 8, tokens), layout, **draw.choice(FILTERS))
    for tokens in (1, 3, 8, 19, 70):
        yield draw.update((2, 8, tokens), "cl", spare_columns=5, ring=(1, 7))
    for ring in (None, (2**31 - 1, -(2**31))):
        yield draw.update((2, 6, 3), "cf", width=256, dilation=4, ring=ring)
    yield Update((2, 8, 3), ring=(2**63 - 1, -(2**63)), index_dtype=torch.int64, spare_columns=4)
    yield Update((4, 8), "cf", slots=(5, -1, 0, -1), pool=8)
    yield Update((2, 8), "cf", pool=5)
    yield draw.update((300, 4), "cl")


def fast_decodes(draw):
    """Short states in either layout, with a kernel for each size."""
    for dtype, width, spare_columns, pool in product(DTYPES, (3, 4, 7), (0, 1), MAIN_LAYOUTS):
        state = {"spare_columns": spare_columns, "state_layout": pool, "ring": None}
        for tokens in draw.pick((1, [2, 3, 4], [5, 8, 15]))[: 1 if width > 4 else 3]:
            yield draw.update((3, [8, 520], tokens), "cl", dtype=dtype, width=width, **state)
    wider = [None, torch.float32]
    for dtype, weights, states in product(DTYPES[:2], wider, wider):
        types = {"weight_dtype": weights, "bias_dtype": weights, "state_dtype": states}
        for pool, spare_columns in (("cl_slice", 0), ("cf", 1)):
            state = {"spare_columns": spare_columns, "state_layout": pool, "ring": None}
            yield draw.update((3, 16, 1), "cl", dtype=dtype, **types, **state)
    for width, spare_columns, pool, tokens in product((3, 4), (0, 1), MAIN_LAYOUTS, (1, 2, 7)):
        state = {"spare_columns": spare_columns, "state_layout": pool}
        yield draw.update((5, 8, tokens), "cl", width=width, ring=(0, 1, 2, -5, 2**31 - 1), **state)


def general_decodes(draw):
    """States and tokens that no wide access serves."""
    for tokens, spare_columns in product((1, 2, 4, 5, 9, 24, 25), (0, 1, 4, 9, 22, 70)):
        shape, pool = draw.pick(((3, [7, 129], tokens), list(LAYOUTS)))
        state = {"state_layout": pool, "spare_columns": spare_columns}
        yield draw.update(shape, ["cf", "cf_slice", "cl", "stepped"], **state)
    for taps, dtype in product(dilated((1, 1), (3, 1), (4, 1), (4, 2), (7, 1), (8, 1)), DTYPES):
        for state_dtype in dict.fromkeys([dtype, torch.float32]):
            options = {"dtype": dtype, "state_dtype": state_dtype, "spare_columns": 1}
            yield draw.update((3, 130, 6), "cf", **taps, **options)
    # A block shifts a long state together, in several turns.
    for tokens, spare_columns in product((1, 3, 17, 40), (8, 13, 30)):
        long_state = {"state_layout": "cf", "spare_columns": spare_columns, "ring": None}
        yield draw.update((3, 131, tokens), MAIN_LAYOUTS, **long_state)
    # A thread takes two channels, and the block writes rings together.
    for dtype, tokens, ring in product(DTYPES, (1, 4, 9), (None, (5, -3, 2**31 - 1))):
        state = {"state_layout": "cf", "spare_columns": draw.choice([2, 5, 14]), "ring": ring}
        shape, width = draw.pick(((3, [6, 62], tokens), [2, 3, 4]))
        yield draw.update(shape, MAIN_LAYOUTS, dtype=dtype, width=width, **state)
    # Where the channels fill the emulator's small cards, a thread takes more tokens.
    for tokens, channels in product((25, 64, 65), (688, 689)):
        yield draw.update((3, channels, tokens), "cl", state_layout="cf")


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
    for length, lengths in ((0, (0, 0)), (0, ()), (5, ())):
        yield Conv((1, 8, length), lengths=lengths, **CARRIED)
        yield Prefill((1, 8, length), lengths=lengths, resumed=(0,) * len(lengths), pool=2)
        yield VarlenStates((length, 8), "cf", lengths=lengths)
    for taps in dilated((1, 1), (2, 5), (13, 1), (256, 4)):
        yield Conv((2, 8, 0), "cl", **taps, **CARRIED)
        yield Conv((1, 8, 0), "cf", lengths=(0, 0), **taps, **CARRIED)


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
    # Several of a backward's tiles, and several blocks of channels.
    for fusion, channels, width in MODELS:
        yield Conv((1, channels, 270), large_plans=True, **like_its_model(fusion, width))
    yield Conv((1, 1032, 16), **like_its_model(Gated(), 3))
    yield Conv((1, 1152, 16), fusion=Split((512, 128, 384, 128), (128, None, 128, 128)))
    yield Conv((2, 384, 11), fusion=QKV, unused=1)


def fused_packed(draw):
    for form in FUSED_FORMS:
        for ids, length in draw.pick((("padded", [41, 72]), ("scattered", [7, 33]))):
            yield draw.fused_conv(form, 2, length, ids=ids)
        lengths = draw.lengths(14, 0, 1, 2, 3, 8, 21)
        yield draw.fused_conv(form, 1, sum(lengths) + draw.choice([0, 5, 11]), lengths=lengths)


def fused_states(draw):
    states = {"state_layout": ["cl", *MAIN_LAYOUTS], "initial": True, "final": FINALS}
    for form in FUSED_FORMS:
        yield draw.fused_conv(form, 3, [1, 2, 5], **states)
        yield draw.fused_conv(form, 2, [16, 37], **states | {"final": [None]})
        yield draw.fused_conv(form, 2, [2, 24], **states | {"initial": False, "final": ["new"]})
        yield draw.fused_conv(form, 2, 31, **CARRIED)  # saved by the last tile
        yield draw.fused_conv(form, 2, 29, ids="padded", **states)
        for end in (["new"], ["given"], ["aliased"]):
            yield draw.fused_conv(form, 1, 48, lengths=(15, 0, 1, 2, 27), **states | {"final": end})
        yield draw.fused_conv(form, 1, 20, state_dtype=torch.float32, **states)


def fused_prefills(draw):
    for kind, widths in (("gated", (2, 3, 4)), ("residual", (2, 3, 4)), ("heads", (3, 4))):
        for length, options in draw.prefill_options():
            form, lengths = (kind, draw.choice(widths)), options.pop("lengths")
            yield draw.fused_prefill(form, lengths, length - sum(lengths), **options)
    for form, pool in product(FUSED_FORMS, MAIN_LAYOUTS):
        mixed = (1,) * 9 + tuple(draw.sample([0, 2, 3, 5, 17, 41], 6))
        yield draw.fused_prefill(form, mixed, [0, 7], state_layout=pool)
        # Too short for the fast forward.
        yield draw.fused_prefill(form, (2, 0, 8, 1), 2, state_layout=pool, spare_columns=[0, 1])
    for form, count in product([("gated", 3), ("parts", 4)], (511, 512)):
        few = {"fusion": Split((4, 4))} if form[0] == "parts" else {}
        yield draw.fused_prefill(form, draw.lengths(count, 0, 0, 1, 2, 4), 3, channels=8, **few)


def fused_decodes(draw):
    """Beside those of `fused_instantiations`."""
    for form in FUSED_FORMS:  # With two axes, "cf" has channel stride 1.
        yield draw.fused_update(form, 5, slots=None, layout=["cf", "cf_slice"], state_layout="cf")
        yield draw.fused_update(form, 2, 3, ring=(1, 7), spare_columns=4)
        yield draw.fused_update(form, 3, [1, 2], state_dtype=torch.float32)
        yield draw.fused_update(form, 3, [9, 15], spare_columns=[0, 1])
        yield draw.fused_update(form, 2, 32, slots=[None, (-1, 1)])


def fused_by_composition(draw):
    """What a fused kernel is likely to decline."""
    for kind in ("gated", "residual", "composed"):
        for layout in ("cf", "cf_mamba", "cl_odd", "cl_time_major"):
            yield draw.fused_conv((kind, 4), 2, 19, layout=layout, final=[None, "new"])
        yield draw.fused_conv((kind, 5), 2, 19, dilation=2, ids="padded", initial=True)
        for dtype in (torch.float32, torch.float64):
            yield draw.fused_conv((kind, 4), 2, 19, dtype=dtype)
        yield draw.fused_update((kind, 4), 3, layout="cl")
        yield draw.fused_prefill((kind, 2), (3, 0, 9), 2, layout="cf")
    for kind, activation in (("gated", "silu"), ("residual", "relu"), ("heads", None)):
        yield draw.fused_conv((kind, 4), 1, 16, activation=activation)
        yield draw.fused_update((kind, 4), 2, 1, activation=activation)
    for fusion in FUSIONS["composed"]:
        yield Conv((2, sum(fusion.sizes), 9), fusion=fusion)
        yield Update((1, sum(fusion.sizes), 1), fusion=fusion)
    for fusion, channels, width in MODELS:
        options = like_its_model(fusion, width)
        yield Conv((2, channels, 0), **CARRIED, **options)
        yield Update((0, channels, 1), pool=2, **options)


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


def with_padding(draw, count):
    """Some live sequences, one with the padding slot and one with a negative slot."""
    pad, slots = draw.choice([0, count + 4]), draw.sample(range(1, count + 1), count)
    slots[draw.choice([0, 2])], slots[draw.choice([1, 3])] = pad, -1
    return {"slots": tuple(slots), "pad_slot_id": pad}


def given_outputs(draw):
    """`out` like `x`, less aligned than it, and in other layouts."""
    for shape, layout, options in POOL_CALLS:
        kind, count = Prefill if "lengths" in options else Update, len(options.get("lengths", ()))
        like, other = ("cl", "cf") if layout.startswith("cl") else ("cf", "cl")
        alike = [like + suffix for suffix in ("", "_slice", "_by2", "_odd", "_offset", "_odd_rows")]
        for out in (None, *alike, other, draw.choice(["stepped", "rows_last", "cl_time_major"])):
            padding = with_padding(draw, count or shape[0])
            yield kind(shape, layout, draw.choice(DTYPES), out=out, **padding | options)
        yield kind(shape, layout, out=draw.choice([None, like]), **options | {"pad_slot_id": 2})
    for out in ("cf", "cf_by2", "cl", "stepped"):
        yield draw.update((5, 16), "cf", out=out, **with_padding(draw, 5))
    yield Update((2, 8), "cf", slots=(1, 0), pad_slot_id=-1, out="cf")
    yield Update((2, 8), "cf", slots=(1, 0), pad_slot_id=2**32)
    yield Update((2, 8), "cf", slots=(2**32, 0), pad_slot_id=2**32, index_dtype=torch.int64)
    yield Update((2, 8, 2), dtype=torch.float64, out="cf", pad_slot_id=0)
    yield Update((2, 8, 0), out="cl")
    yield Prefill((1, 8, 5), lengths=(), pool=2, out="cl")
    yield Prefill((1, 8, 40), lengths=(0, 0), out="cl")


def in_place(draw):
    """An output overwrites the token that the next outputs need."""
    for tokens, layout in product((1, 2, 4, 5, 9, 15, 25, 70), ("cl", "cl_odd", "cf")):
        shape, width = draw.pick(((4, [8, 72], tokens), [2, 3, 4, 4, 7]))
        yield draw.update(shape, layout, out="x", width=width, **with_padding(draw, 4))
    for layout, pool, width in product(("cf", "cf_slice"), MAIN_LAYOUTS, (3, 4, 7)):
        state = {"state_layout": pool, "spare_columns": 0, "ring": None, "width": width}
        yield draw.update((4, 520), layout, out="x", **state, **with_padding(draw, 4))
    for taps in dilated((1, 1), (4, 3), (9, 1), (19, 2)):
        yield draw.update((3, 8, [3, 40]), MAIN_LAYOUTS, out="x", **taps)
    yield Update((2, 8, 3), dtype=torch.float64, out="x", pad_slot_id=1)


def fused_given_outputs(draw):
    for form in FUSED_FORMS:
        for out in (None, "cl", "cl_slice", draw.choice(["cl_by2", "cl_odd", "cl_offset"]), "cf"):
            pool = {"out": out, "state_layout": draw.choice(MAIN_LAYOUTS)}
            yield draw.fused_update(form, 4, draw.choice([1, 3]), **pool, **with_padding(draw, 4))
            yield draw.fused_prefill(form, (15, 2, 19, 7), 5, **pool, **with_padding(draw, 4))
    for tokens, layout in product((1, 3, 20), MAIN_LAYOUTS):
        options = {"layout": layout, "out": "x", **with_padding(draw, 4)}
        yield draw.fused_update(("residual", 4), 4, tokens, **options)


# The engines' calls, which have instantiations of their own in each 16-bit type.
FLOAT_FILTER = {"weight_dtype": torch.float32, "bias_dtype": torch.float32}
CHAINS = {"state_layout": "cl", "tree": None, "windows": None}
MATRIX = {"state_layout": "cf", "has_counts": False, "spare_columns": 0}
CHAIN_FORMS = [*(CHAINS | {"width": width} for width in (4, 3, 7)), CHAINS | FLOAT_FILTER]
WINDOW_FORMS = [MATRIX, MATRIX | {"width": 3}, {"state_layout": "cl"} | FLOAT_FILTER]


def chain_drafts(draw):
    """vLLM's: a channel-last pool, and more or fewer tokens than a thread loads at once."""
    layouts = {"state_layout": ["cl", "cl_slice", "cl_by4"], "out": [None, "x", "x", "cl_by4"]}
    for form, dtype in product(CHAIN_FORMS, DTYPES[:2]):
        for lengths, has_counts in product([[1, 2, 3], [4, 5], [8, 9, 17]], (False, True)):
            options = form | draw.pick(layouts) | {"dtype": dtype, "has_counts": has_counts}
            channels, layout = draw.pick(([8, 8, 12, 516], ["cl", "cl_slice"]))
            yield draw.draft(channels, lengths, layout, **options)


def window_drafts(draw):
    """SGLang's, with windows that move as the pool does and windows that don't."""
    layouts = [*MAIN_LAYOUTS, "cl_slice", "cf_odd", "cl_odd", "sliding_cf", "sliding_cl", None]
    for form, windows, dtype in product(WINDOW_FORMS, layouts, DTYPES[:2]):
        tree = None if windows in SLIDING_LAYOUTS else [None, "random", "deep", "star"]
        own = draw.pick({"windows": windows, "tree": tree, "out": [None, None, "x", "cl_slice"]})
        yield draw.draft([8, 8, 12, 516], [2, 4, 5, 9, 14], "cl", dtype=dtype, **form, **own)
    for form in WINDOW_FORMS:  # A pool that is almost what the instantiation needs.
        for change in ({"spare_columns": 1, "has_counts": False}, {"state_layout": "cf_odd_rows"}):
            yield draw.draft(8, 4, "cl", dtype=torch.bfloat16, **form | change)


def long_ragged_trees(draw):
    """A block holds the parents of up to 128 tokens. The windows bound a ragged one's length."""
    for longest, windows in (128, "cf"), (128, "cl"), (129, "cf"):
        lengths = 3, longest, 0, 70
        options = draw.draft_options(lengths, tree="deep", windows=windows, spare_steps=0, **MATRIX)
        live = {"slots": (2, 0, 3, 1), "pad_slot_id": None}
        yield Draft((1, 4, sum(lengths)), lengths=lengths, **options | live)


def other_short_drafts(draw):
    """Any history of up to 7, in any layout."""
    filters = dilated(*product(range(1, 9), [1]), (2, 3), (2, 7), (3, 2), (4, 2))
    for taps, pool in product(filters, MAIN_LAYOUTS):
        yield draw.draft(8, [1, 2, 3, 6, 9], "cl", windows=pool, state_layout=pool, **taps)
    for longest, has_counts in product((1, 4, 5, 70), (False, True)):
        yield draw.draft(6, longest, "cf", has_counts=has_counts, out=[None, "x"])
    for channels in (1, 2, 3, 6, 130):
        yield draw.draft(channels, 3, "cl", width=[4, 4, 7])
    for tree, out in product(TREES, (None, "x")):  # In place, a token's ancestors are overwritten.
        yield draw.draft(6, [6, 13, 40], "cl", width=8, tree=tree, out=out)
    layouts = {name: list(LAYOUTS) for name in ("state_layout", "windows", "side_layout")}
    for layout in LAYOUTS:
        yield draw.draft(8, 3, layout, **layouts, out=[None, "x"])
        yield draw.draft(8, 3, "cl", dtype=DTYPES[:2], out=layout, **CHAINS)
    for layout in OVERLAPPING_LAYOUTS:
        yield draw.draft(8, 3, layout)
    for dtype, other in product(DTYPES, DTYPES):
        types = {"dtype": dtype, "weight_dtype": other, "bias_dtype": DTYPES}
        yield draw.draft(8, 3, "cl", bias=True, **types, **CHAINS)
    lengths = draw.lengths(130, 0, 1, 2, 4)
    yield Draft((1, 4, sum(lengths) + 40), lengths=lengths, **draw.draft_options(lengths))


def general_drafts(draw):
    """Long histories, and pools and windows in another type than `x`."""
    filters = dilated((9, 1), (4, 3), (7, 2), (19, 2))
    for taps, has_counts, tree in product(filters, (False, True), (None, "deep")):
        own = {"has_counts": has_counts, "tree": tree, "out": [None, None, "x", "cf_odd"]}
        own, longest, layout = draw.pick((own, [1, 4, 15], MAIN_LAYOUTS))
        yield draw.draft([5, 8, 130], longest, layout, **taps, **own)
    for dtype, pool, windows in product(DTYPES, DTYPES, DTYPES):
        mix = {"dtype": dtype, "state_dtype": pool, "window_dtype": windows}
        yield draw.draft(8, 4, "cl", windows=MAIN_LAYOUTS, **mix)
    for layout in SLIDING_LAYOUTS:
        yield draw.draft(6, 5, "cl", width=10, tree=None, windows=layout)
    yield draw.draft(4, 3, "cf", width=256, dilation=4)
    for wide in ("dtype", "state_dtype", "window_dtype", "weight_dtype"):
        yield draw.draft(8, 3, "cl", windows="cf", **{wide: torch.float64})


def empty_drafts(draw):
    for shape in ((2, 8, 0), (0, 8, 4), (2, 0, 4)):
        options = {"spare_columns": 3, "rejected": (1,) * shape[0], "tree": "star", "windows": "cf"}
        yield Draft(shape, pool=2, **options)
    for (length, lengths), out in product([(0, (0, 0)), (5, ()), (5, (0, 0))], (None, "x")):
        yield Draft((1, 8, length), lengths=lengths, pool=2, windows="cl", out=out)
    yield Draft((2, 8, 3), slots=(-1, -1), pool=0, windows="cf", window_rows=(-1, -1))


def linked_drafts(draw):
    """A block turns the links into parents together, though it may have few channels."""
    forms = [*WINDOW_FORMS, {"width": 7}, {"width": 11}]
    for form, longest in product(forms, (1, 4, 9, 35, 128, 129)):
        tree = draw.choice(["random", "deep"] if longest == 9 else list(TREES))
        options = draw.common() | {"dtype": draw.choice(DTYPES[:2]), "cut": draw.random() < 0.5}
        options |= draw.draft_options([longest] * 2, tree=tree, at_front=True, **form)
        options["side_layout"] = draw.choice(["cf", "cf", "stepped"])
        yield LinkedDraft((2, draw.choice([8, 520]) if longest < 10 else 4, longest), **options)


def fused_drafts(draw):
    forms = [("gated", 3), ("gated", 7), ("heads", 4), ("parts", 4)]
    own = CHAINS | {"weight_dtype": None, "bias_dtype": None, "out": [None, None, "cl", "cl_slice"]}
    for form, dtype, has_counts in product(forms, DTYPES[:2], (False, True)):
        options = draw.pick(own) | {"dtype": dtype, "has_counts": has_counts}
        yield draw.fused_draft(form, [1, 4, 5, 9], **options)
    for form in FUSED_FORMS:
        yield draw.fused_draft(form, 5, tree="random", windows="cf", **MATRIX)
        yield draw.fused_draft(form, 4, tree=None, windows="sliding_cf")
        yield draw.fused_draft(form, 3, out=["cl_odd", "cl_offset", "cf"], **CHAINS)
    for tree, width in product((None, "random"), (4, 7, 9)):
        yield draw.fused_draft(("residual", width), 6, tree=tree, out="x")
    for kind in ("gated", "residual", "heads", "composed"):  # What a fused kernel may decline.
        yield draw.fused_draft((kind, 4), 3, layout="cf")
        yield draw.fused_draft((kind, 4), 3, dtype=torch.float32)
        yield draw.fused_draft((kind, 4), 3, state_dtype=torch.float32, out="cl")
        yield draw.fused_draft((kind, 4), 3, dilation=[2, 3])
        yield draw.fused_draft((kind, 4), 3, activation="relu")


GROUPS = {
    name: list(dict.fromkeys(group(Draw(name))))
    for name, group in list(globals().items())
    if inspect.isgeneratorfunction(group)
}
