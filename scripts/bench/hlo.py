"""What one episode costs an accelerator, read from the text of XLA's optimised program."""

import dataclasses
import math
import re

LAUNCH_SECONDS, WAIT_SECONDS, BYTES_A_SECOND = 2.5e-6, 15e-6, 2.5e12
NO_KERNEL = re.compile(r"parameter|constant|(get-)?tuple.*|bitcast|after-all|opt-barrier|.*-done")
PART_READS = {"slice", "dynamic-slice", "gather"}
UPDATE_OPERAND = {"dynamic-update-slice": 1, "scatter": -1}


@dataclasses.dataclass(frozen=True)
class Cost:
    kernels: int = 0
    waits: int = 0
    open_loops: int = 0
    bytes: int = 0
    seconds: float = 0

    def __add__(self, other):
        return Cost(*(a + b for a, b in zip(*map(dataclasses.astuple, (self, other)), strict=True)))

    def __mul__(self, turns):
        return Cost(*(turns * x for x in dataclasses.astuple(self)))


WAIT = Cost(waits=1, seconds=WAIT_SECONDS)


class Instruction:
    FORM = re.compile(
        r"\s+(?:ROOT )?%(?P<name>\S+) = (?P<type>.*?) (?P<kind>[a-z-]+)\((?P<in>.*?)\)"
    )

    def __init__(self, match):
        self.name, self.kind, self.attributes = (
            match["name"],
            match["kind"],
            match.string[match.end() :],
        )
        self.operands = re.findall(r"%([^\s,]+)", match["in"])
        self.bytes = sum(
            max(int(bits or 8) // 8, 1) * math.prod(map(int, re.findall(r"\d+", shape)))
            for bits, shape in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", match["type"])
        )

    def called(self):
        """The computations that it runs; for a loop, its condition and then its body."""
        return re.findall(
            r"%([^\s,}]+)", self.attributes.partition("metadata=")[0].partition("control-")[0]
        )


def episode_costs(text):
    """A turn of each loop over episodes. A branch is counted at its cheapest side."""
    program = {}
    for line in text.splitlines():
        if opening := re.match(r"(?:ENTRY )?%(\S+) .*\{$", line):
            scope = program[opening[1]] = {}
        elif match := Instruction.FORM.match(line):
            scope[match["name"]] = Instruction(match)
    loops = (x for scope in program.values() for x in scope.values() if x.kind == "while")
    return [_turn(x, program) + WAIT for x in loops if 'episodes/while"' in x.attributes]


def _turn(loop, program):
    return sum((_total(name, program) for name in loop.called()), Cost())


def _total(name, program):
    scope = program[name]
    return sum((_cost(x, scope, program) for x in scope.values()), Cost())


def _cost(instruction, scope, program):
    if NO_KERNEL.fullmatch(instruction.kind):
        return Cost()
    if instruction.kind == "while":
        if turns := re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes):
            return _total(instruction.called()[1], program) * int(turns[1])
        return _turn(instruction, program) + WAIT + Cost(open_loops=1)
    if instruction.kind == "conditional":
        sides = (_total(name, program) for name in instruction.called())
        return min(sides, key=lambda cost: cost.kernels) + WAIT
    if instruction.kind in ("call", "async-start"):
        return _total(instruction.called()[0], program)
    moved = instruction.bytes + sum(scope[name].bytes for name in instruction.operands)
    if instruction.kind == "fusion":
        moved = _fused_bytes(instruction, program[instruction.called()[0]])
    return Cost(kernels=1, bytes=moved, seconds=max(LAUNCH_SECONDS, moved / BYTES_A_SECOND))


def _fused_bytes(fusion, scope):
    """A slice or a gather reads only its part, and an update in place writes only its own."""

    def read_by(user, value):
        if user.kind == "bitcast":
            return read(user)
        if user.operands[0] == value.name and user.kind in PART_READS | UPDATE_OPERAND.keys():
            return user.bytes * (user.kind in PART_READS)
        return value.bytes

    def read(value):
        users = (x for x in scope.values() if value.name in x.operands)
        return min(value.bytes, sum(read_by(user, value) for user in users))

    kept = sum(
        x.bytes - scope[x.operands[UPDATE_OPERAND[x.kind]]].bytes
        for x in scope.values()
        if x.kind in UPDATE_OPERAND
    )
    return max(fusion.bytes - kept, 0) + sum(
        read(x) for x in scope.values() if x.kind == "parameter"
    )
