"""Reads the launches of a GPU program, and their bytes, from XLA's HLO text.

A launch reads each operand once and writes each result once. Of an operand
that it only slices or gathers from, it reads just those parts, and of one that
it updates in place it touches just the update. Caches are ignored.
"""

import dataclasses
import math
import re
from collections.abc import Iterator

_FREE = {
    "parameter",
    "constant",
    "bitcast",
    "tuple",
    "get-tuple-element",
    "after-all",
    "add-dependency",
}
_PARTIAL_READS = {"slice", "dynamic-slice", "gather"}
# The place, among the operands, of the values that are written.
_PARTIAL_WRITES = {"dynamic-update-slice": 1, "scatter": 2}

_HEADER = re.compile(r"(ENTRY )?%(\S+) .*\{$")
_INSTRUCTION = re.compile(
    r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z\-]*)\((.*?)\)(,.*|)$"
)
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.\-]+)")


@dataclasses.dataclass(frozen=True)
class Launch:
    """A kernel, a copy, a library's call or a collective."""

    name: str
    opcode: str
    shape: str
    bytes: int


@dataclasses.dataclass(frozen=True)
class _Instruction:
    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str


_Computation = dict[str, _Instruction]


def launches(text: str) -> list[Launch]:
    """Lists the launches of one run of a compiled program.

    A conditional counts as its costliest branch, and a loop as one round.
    """
    module = _parse(text)
    return list(_launches(module, module["ENTRY"]))


def size_of(shape: str) -> int:
    """The bytes of an array or a tuple, such as `(f32[8,4], pred[])`."""
    return (
        sum(
            math.prod(map(int, filter(None, sides.split(",")))) * int(bits or 8)
            for _, bits, sides in _ARRAY.findall(shape)
        )
        // 8
    )


def _parse(text: str) -> dict[str, _Computation]:
    module: dict[str, _Computation] = {}
    for line in text.splitlines():
        if header := _HEADER.match(line):
            computation = module["ENTRY" if header[1] else header[2]] = {}
        elif found := _INSTRUCTION.match(line):
            name, shape, opcode, operands, attributes = found.groups()
            computation[name] = _Instruction(
                name, shape, opcode, _NAME.findall(operands), attributes
            )
    return module


def _launches(
    module: dict[str, _Computation], computation: _Computation
) -> Iterator[Launch]:
    for x in computation.values():
        if x.opcode in _FREE or x.opcode.endswith("-done"):
            continue
        called = [module[k] for k in _NAME.findall(x.attributes) if k in module]
        if x.opcode in ("conditional", "while", "call", "async-start"):
            bodies = [list(_launches(module, body)) for body in called]
            if x.opcode == "conditional":
                # The host has to read the predicate before it can go on.
                yield Launch(x.name, x.opcode, "pred[]", 1)
                bodies = [max(bodies, key=lambda b: sum(k.bytes for k in b))]
            yield from (launch for body in bodies for launch in body)
            continue
        if x.opcode == "fusion":
            moved = _fusion_bytes(called[0])
        else:
            moved = sum(size_of(computation[k].shape) for k in set(x.operands))
            # A library's call also returns its workspace, as an array of bytes.
            moved += size_of(re.sub(r", s8\[\d+\]\S*\)$", ")", x.shape))
        yield Launch(x.name, x.opcode.removesuffix("-start"), x.shape, moved)


def _fusion_bytes(body: _Computation) -> int:
    *_, root = body.values()
    # For each value, the share of its entries that each slice or result needs.
    shares: dict[str, dict[str, float]] = {name: {} for name in body}
    shares[root.name]["all"] = 1.0
    for x in reversed(body.values()):
        for place, name in enumerate(x.operands):
            needed, size = shares[x.name], max(size_of(body[name].shape), 1)
            if place == 0 and x.opcode in _PARTIAL_READS:
                taken = min(sum(needed.values()), 1) * size_of(x.shape)
                needed = {x.name: taken / size}
            elif place == 0 and x.opcode in _PARTIAL_WRITES:
                adds = x.opcode == "scatter"
                needed = {x.name: adds * _written(body, x) / size}
            shares[name] |= needed
    read = sum(
        min(sum(shares[x.name].values()), 1) * size_of(x.shape)
        for x in body.values()
        if x.opcode == "parameter"
    )
    return round(read) + _written(body, root)


def _written(body: _Computation, x: _Instruction) -> int:
    if x.opcode in ("tuple", "bitcast"):
        return sum(_written(body, body[name]) for name in x.operands)
    if x.opcode in _PARTIAL_WRITES:
        x = body[x.operands[_PARTIAL_WRITES[x.opcode]]]
    return size_of(x.shape)
