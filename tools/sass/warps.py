"""Runs some blocks of a kernel from nvdisasm's listing, to count the instructions that they issue.

Only integers decide a kernel's path. So every floating-point result is zero, as is all of global
memory but the indices. A register is an array, with an entry for each thread of those blocks.
"""

import re
from collections import Counter, defaultdict
from functools import cache
from typing import Any

import numpy as np

from buildlib import BuildError

Lanes = Any  # An array of int64 or bool, or a number that all threads have.
THREADS, WORD, INDICES_ADDRESS = 128, 0xFFFFFFFF, 1 << 40
PREDICATE = re.compile(r"!?U?P[\dT]")
READS_AS_ZERO = re.compile(r"U?[RP](\d+|Z|R)|SR_CgaCtaId|[+\d].*|INF|QNAN")  # unset, or a float
NO_EFFECT = re.compile(r"BSSY|BREAK|BMOV|\w*SYNC|NOP|YIELD|\w*DEPBAR|ACQBULK|PREEXIT|CCTL|FENCE")
FLOAT = re.compile(r"U?FH?(ADD|MUL|FMA|MA|MNMX|SETP)[23]?|H(ADD|MUL|FMA)2|F2FP?|MUFU")
COMBINE = {"AND": np.bitwise_and, "OR": np.bitwise_or, "XOR": np.bitwise_xor}
WIDTHS = {"U8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}


def signed(value: Lanes) -> Lanes:
    return (value + (1 << 31) & WORD) - (1 << 31)


@cache
def nth(register: str, offset: int) -> str:
    return re.sub(r"\d+$", lambda number: str(int(number[0]) + offset), register)


def look_up(table: int, *inputs: Lanes) -> Lanes:
    """Each bit of the result is the entry of `table` that the three inputs' bits select."""
    if not inputs:
        return WORD * (table & 1)
    low, high = (look_up(table >> shift, *inputs[1:]) for shift in (0, 1 << len(inputs) - 1))
    return inputs[0] & high | ~inputs[0] & low


class Warps:
    def __init__(self, blocks: Lanes, constants: bytes, indices: Lanes) -> None:
        self.thread = np.arange(len(blocks) * THREADS)
        self.constants = np.frombuffer(constants + bytes(-len(constants) % 4), np.uint32)
        self.indices = np.append(indices, 0)
        self.shared = np.zeros((len(blocks), 1 << 14), np.int64)
        self.stored_bytes = 0
        self.active: Lanes = True  # the threads that run the present instruction
        self.barrier_result: Lanes = 0
        self.registers: dict[str, Lanes] = defaultdict(int, PT=1, UPT=1)
        self.registers["SR_TID.X"] = self.thread % THREADS
        self.registers["SR_LANEID"] = self.thread % 32
        self.registers["SR_CTAID.X"] = np.repeat(blocks, THREADS)

    @np.errstate(over="ignore")
    def run(self, listing: str) -> Counter[tuple[int, str]]:
        """Returns the times that each instruction was issued, by its place and text."""
        code: list[str] = []
        labels = {}
        for label, text in re.findall(r"^(\.L\w+):|/\*\w+\*/ +(.*?) *;", listing, re.MULTILINE):
            labels[label] = len(code)
            code += [text.replace(".reuse", "")] * bool(text)
        # Threads wait for the rest of their warp or block, and otherwise the earliest go first.
        waits = [("SYNC" in text) + 2 * bool(re.search(r"\bBAR\.", text)) for text in code]
        threads_at: dict[int, Lanes] = defaultdict(bool, {0: self.thread >= 0})
        issued: Counter[tuple[int, str]] = Counter()
        while threads_at:
            place = min(threads_at, key=lambda place: (waits[place], place))
            self.active = threads = threads_at.pop(place)
            issued[place, code[place]] += int(threads.reshape(-1, 32).any(1).sum())
            words = code[place].replace(",", "").split()
            if words[0][0] == "@":
                self.active = threads & (self.read(words.pop(0)[1:]) > 0)
            name, *modifiers = words[0].split(".")
            if name not in ("BRA", "EXIT"):
                self.execute(name, modifiers, words[1:])
            elif "DIV" not in modifiers:  # That one leads to shuffles for a warp that has diverged.
                taken = self.active & (self.read(words[1]) > 0) if words[2:] else self.active
                threads = threads & ~taken
                if name == "BRA" and taken.any():
                    threads_at[labels[words[-1].strip("`()")]] |= taken
            if threads.any():
                threads_at[place + 1] |= threads
        return issued

    def read(self, operand: str, pair: bool = False) -> Lanes:
        if re.match(r"-?0x", operand):
            return int(operand, 16) & (-1 if pair else WORD)
        if operand[0] in "-~!":
            # A negation is the complement plus one, which gives a subtraction its carry.
            value = self.read(operand[1:], pair)
            complement = value ^ (1 if operand[0] == "!" else -1 if pair else WORD)
            return complement + (operand[0] == "-")
        if operand[-1] == "]":  # an address
            terms = operand[operand.rindex("[") + 1 : -1].split("+")
            return sum(self.read(t.removesuffix(".64"), ".64" in t or "0x" in t) for t in terms)
        if operand not in self.registers and not READS_AS_ZERO.fullmatch(operand):
            raise BuildError(f"tools/sass/warps.py lacks the operand {operand}")
        return self.registers[operand] | (self.registers[nth(operand, 1)] << 32 if pair else 0)

    def write(self, register: str, *words: Lanes) -> None:
        for i, word in enumerate(() if register[-1] in "ZT" else words):
            name, word = nth(register, i), word & WORD
            kept = self.registers[name]
            self.registers[name] = word if self.active.all() else np.where(self.active, word, kept)

    def load(self, space: str, address: Lanes) -> Lanes:
        if space == "S":
            word = self.shared[self.thread // THREADS, address >> 2 & 0x3FFF]
        elif space == "C":
            word = self.constants.take(address >> 2, mode="clip").astype(np.int64)
        else:
            word = self.indices.take(address - INDICES_ADDRESS >> 2, mode="clip")
        return word >> address % 4 * 8

    def execute(self, name: str, modifiers: list[str], operands: list[str]) -> None:
        size = next((WIDTHS[each] for each in modifiers if each in WIDTHS), 4)
        if name in ("LD", "LDG", "LDS", "LDC", "LDCU", "ULDC"):
            space, address = name.strip("U")[-1], self.read(operands[1])
            words = (self.load(space, address + i) for i in range(0, size, 4))
            self.write(operands[0], *(word % 256 ** min(size, 4) for word in words))
        elif name in ("STS", "LDGSTS"):
            target, source = operands[:2]
            for i in range(size // 4):  # Anything narrower is a float.
                word = self.load("G", self.read(source) + 4 * i) if "[" in source else None
                word = self.read(nth(source, i)) if word is None else word
                cell = np.where(self.active, (self.read(target) >> 2) + i & 0x3FFF, -1)
                self.shared[self.thread // THREADS, cell] = word
        elif name in ("ST", "STG"):
            self.stored_bytes += size * int(self.active.sum())
        elif name == "BAR":
            if "RED" in modifiers:
                self.barrier_result = self.reduce(modifiers[1], self.read(operands[1]), THREADS)
        elif name == "R2P":
            for bit in (bit for bit in range(7) if self.read(operands[2]) >> bit & 1):
                register, _, byte = operands[1].partition(".B")
                self.write(f"P{bit}", self.read(register) >> bit + 8 * int(byte or 0) & 1)
        elif name == "HFMA2" and operands[1:3] == ["-RZ", "RZ"]:  # moves a constant
            self.write(operands[0], int(np.array(operands[:2:-1], np.float16).view(np.uint32)[0]))
        elif FLOAT.fullmatch(name) or name == "CS2R":
            zeros = (0, 0) if re.fullmatch(r"F(ADD|MUL|FMA)2|CS2R", name) else (0,)
            self.write(operands[0], *zeros)
        elif not NO_EFFECT.fullmatch(name):
            self.compute(name.removeprefix("U"), modifiers, operands)

    def reduce(self, operation: str, value: Lanes, lanes: int = 32) -> Lanes:
        functions = COMBINE | {"SUM": np.add, "MIN": np.minimum, "MAX": np.maximum}
        neutral = {"AND": WORD, "MIN": WORD, "MAX": -WORD}.get(operation, 0)
        groups = np.where(self.active, value, neutral).reshape(-1, lanes)
        return np.repeat(functions[operation].reduce(groups, axis=1), lanes)

    def compute(self, name: str, modifiers: list[str], operands: list[str]) -> None:
        """The results come first: at most one register, and predicates such as carries."""
        count = next((i for i, x in enumerate(operands) if i and not PREDICATE.match(x)), 2)
        if name in ("LOP3", "PLOP3", "SHFL") and "P" in operands[0]:
            count = 2
        elif name in ("VOTE", "VOTEU"):
            count = len(operands) - 1
        results, sources = operands[:count], operands[count:]
        a, b, c, d, e, *_ = *(np.int64(self.read(each)) for each in sources), 0, 0, 0, 0, 0
        has, lane = modifiers.__contains__, self.thread % 32
        typed = (lambda value: value & WORD) if has("U32") else signed
        value: Lanes = 0
        flags: list[Lanes] = []
        if name in ("MOV", "S2R", "S2UR", "R2UR"):
            value = self.read(sources[0], has("64"))
        elif name in ("IADD3", "VIADD"):
            value = a + b + c + d + e
            flags = [value >> 32 > 0, value >> 32 > 1]
        elif name == "IMAD":
            is_wide = has("WIDE") or has("HI")
            value = typed(a) * typed(b) + self.read(sources[2], is_wide) + d >> 32 * has("HI")
        elif name == "LEA" and has("HI"):
            high, bits, carry = (signed(a) >> 32, c, d) if has("SX32") else (c, d, e)
            value = ((high << 32 | a) << bits >> 32) + b + carry
        elif name == "LEA":
            value = (a << c & WORD) + b
            flags = [value >> 32]
        elif name == "SHF":
            most = 64 if has("U64") or has("S64") else 32
            kind = np.int64 if has("S32") or has("S64") else np.uint64
            both, shift = kind(c << 32 | a), kind(b % most if has("W") else np.minimum(b, most))
            value = np.int64(both << shift if has("L") else both >> shift) >> 32 * has("HI")
        elif name in ("LOP3", "PLOP3"):
            value = look_up(int(d), a, b, c)
            flags = [value != 0] if name == "LOP3" else [value & 1]
        elif name == "ISETP":
            less, equal = typed(a) < typed(b), a == b
            tests = {"LT": less, "LE": less | equal, "EQ": equal}
            tests |= {"GE": ~less, "GT": ~(less | equal), "NE": ~equal}
            holds = np.where(equal & has("EX"), d, tests[modifiers[0]])
            combine = next(COMBINE[each] for each in modifiers if each in COMBINE)
            flags = [combine(holds, c), combine(1 - holds, c)]
        elif name in ("SEL", "FSEL"):
            value = np.where(c, a, b)
        elif name in ("VIMNMX", "VIADDMNMX", "VIMNMX3"):
            forms = {"VIMNMX": (c, a, b), "VIADDMNMX": (d, a + b, c), "VIMNMX3": (d, a, b, c)}
            is_min, *terms = np.broadcast_arrays(*map(typed, forms[name]))
            value = np.where(is_min, np.min(terms, 0), np.max(terms, 0))
            value = np.maximum(value, 0) if has("RELU") else value
        elif name == "PRMT":
            for i in range(4):
                byte = (c << 32 | a) >> (b >> 4 * i & 7) * 8 & 255
                value = value | np.where(b >> 4 * i & 8, 255 * (byte >> 7), byte) << 8 * i
        elif name == "P2R":
            value = b & ~c | sum(self.read(f"P{bit}") << bit for bit in range(7)) & c
        elif name == "POPC":
            value = sum(a >> bit & 1 for bit in range(32))
        elif name == "B2R":
            flags = [self.barrier_result & 1]
        elif name in ("REDUX", "CREDUX"):
            operation = next((each for each in modifiers if each != "S32"), "AND")
            value = self.reduce(operation, signed(a) if has("S32") else a)
        elif name in ("VOTE", "VOTEU"):
            value = self.reduce("OR", a << lane)
            flags = [self.reduce("AND" if has("ALL") else "OR", a)]
        elif name == "SHFL":
            others = {"BFLY": lane ^ b, "UP": lane - b, "DOWN": lane + b}
            other = others.get(modifiers[0], lane & c >> 8 | b & 31 & ~(c >> 8))
            flags = [(other ^ lane) & (c >> 8 | ~31) == 0]
            value = (a + 0 * lane)[self.thread - lane + np.where(flags[0], other, lane)]
        else:
            raise BuildError(f"tools/sass/warps.py lacks {name} {', '.join(operands)}")
        for result in results:
            if not PREDICATE.match(result):
                self.write(result, *[value, value >> 32][: 1 + (has("WIDE") or has("64"))])
            elif result[-1] != "T" or flags:
                self.write(result, np.int64(flags.pop(0)))
