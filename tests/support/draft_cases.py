"""Cases of causal_conv1d_draft."""

import dataclasses

import torch

from support import oracle
from support.cases import PoolCase

JUNK = 2**30  # for an index that must not be looked at

# Each gives a parent for a token after the first, from a random number in [0, 1).
TREES = {
    "chain": lambda token, _: token - 1,
    "star": lambda token, _: 0,
    "random": lambda token, chance: int(chance * token),
    "deep": lambda token, chance: max(token - 1 - int(chance * 3), 0),
}
WRONG_TREES = {"wrong": lambda token, _: token if token == 3 else 0}


@dataclasses.dataclass(frozen=True)
class Draft(PoolCase):
    """Without `rejected`, a slot that has spare columns has the engines' layout."""

    name = "draft"
    rejected: tuple | int | None = None  # num_rejected
    accepted: tuple | None = None  # num_accepted
    tree: str | None = None  # one of TREES or "wrong", for `parents`
    windows: str | None = None  # their layout
    window_dtype: torch.dtype | None = None  # defaults to `dtype`
    window_rows: tuple | None = None  # window_indices
    window_pool: int | None = None  # how many rows; defaults to as few as will do
    spare_steps: int = 0  # of the windows, beyond the longest sequence

    @property
    def _is_live(self):
        pairs = zip(self.live_slots, self.sequence_lengths, strict=True)
        return [slot >= 0 and length > 0 for slot, length in pairs]

    def _mark_as_read(self, unread, sequence):
        # NaN in the other columns would hide a write to them, so only every second channel has it.
        first = 0 if self.accepted is None else self.accepted[sequence] - 1
        if self.rejected is not None:
            is_shared = isinstance(self.rejected, int)
            first = self.spare_columns - (self.rejected if is_shared else self.rejected[sequence])
        unread[::2] = False
        unread[:, first : first + self.history] = False

    def _for_live_sequences(self, memory, values):
        if not isinstance(values, tuple):
            return values
        pairs = zip(values, self._is_live, strict=True)
        return self._indices(memory, [value if is_live else JUNK for value, is_live in pairs])

    def _trees(self, memory):
        """The parents in each sequence."""
        trees = []
        for length, is_live in zip(self.sequence_lengths, self._is_live):
            chances = torch.rand(length, generator=memory.generator).tolist()
            root = (-1, 0, JUNK)[len(trees) % 3]
            parent_of = (TREES | WRONG_TREES)[self.tree]
            tree = [parent_of(t, chances[t]) if t else root for t in range(length)]
            trees.append(tree if is_live else [JUNK] * length)
        return trees

    def _for_each_token(self, memory, sequences):
        values = [value for sequence in sequences for value in sequence]
        values += [JUNK] * (self.shape[0] * self.shape[2] - len(values))
        return self._indices(memory, torch.tensor(values).view(self.shape[0], self.shape[2]))

    def _windows(self, memory):
        rows = range(len(self.live_slots)) if self.window_rows is None else self.window_rows
        count = max([-1, *rows]) + 1 if self.window_pool is None else self.window_pool
        longest = self.shape[2] if self.lengths is None else max([0, *self.lengths])
        shape = count, longest + self.spare_steps, self.shape[1], self.history
        return memory.windows(shape, self.window_dtype or self.dtype, self.windows)

    def _tree(self, memory):
        return {"parents": self._for_each_token(memory, self._trees(memory))}

    @property
    def _is_public(self):
        return self.rejected is not None or not (self.spare_columns or self.accepted is not None)

    def function(self, kernel):
        return kernel.causal_conv1d_draft if self._is_public else kernel._draft.engine_draft

    def _options(self, memory):
        name = "rejected" if self._is_public else "accepted"
        return {
            "cu_seqlens": self._offsets(memory),
            f"num_{name}": self._for_live_sequences(memory, getattr(self, name)),
            "windows": self._windows(memory) if self.windows else None,
            "window_indices": self._for_live_sequences(memory, self.window_rows),
            **(self._tree(memory) if self.tree else {}),
        }


@dataclasses.dataclass(frozen=True)
class LinkedDraft(Draft):
    """The private form that takes SGLang's links, and fills `parents_out`."""

    cut: bool = False  # Some links name no later token, which leaves tokens unreached.
    _is_public = False

    def _links(self, tree):
        """Each token's first child and next sibling."""
        first_child, next_sibling = [-1] * len(tree), [-1] * len(tree)
        for token in range(len(tree) - 1, 0, -1):
            next_sibling[token], first_child[tree[token]] = first_child[tree[token]], token
        for token in range(len(tree) * self.cut):
            if token % 3:
                wrong = token, len(tree), 0, -JUNK, JUNK
                (first_child, next_sibling)[token % 3 - 1][token] = wrong[token % 5]
        return first_child, next_sibling

    def _tree(self, memory):
        trees = zip(self._trees(memory), self._is_live)
        children, siblings = zip(*(self._links(t) if is_live else (t, t) for t, is_live in trees))
        return {
            "first_child": self._for_each_token(memory, children),
            "next_sibling": self._for_each_token(memory, siblings),
            "parents_out": self._for_each_token(memory, []),
        }

    def _wanted(self, kernel, arguments):
        arguments = dict(arguments)
        children, siblings = (arguments.pop(k).tolist() for k in ("first_child", "next_sibling"))
        parents = arguments.pop("parents_out").to("cpu", copy=True)
        for row, is_live in enumerate(self._is_live):
            if is_live:
                parents[row] = torch.tensor(oracle.linked_parents(children[row], siblings[row]))
        outs, written = super()._wanted(kernel, arguments | {"parents": parents})
        return outs, written | {"parents_out": parents}
