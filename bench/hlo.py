"""Reads the text of a program that XLA has compiled, as far as pricing it needs."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from lm.errors import UserError

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\((.*?)\)(.*)")
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")


class Shape(NamedTuple):
    dtype: str
    sizes: tuple[int, ...]

    @property
    def bytes(self) -> float:
        bits = re.search(r"\d+", self.dtype)  # as in bf16 and s32; a boolean takes a byte
        return math.prod(self.sizes) * (int(bits[0]) / 8 if bits else 1)


@dataclass(frozen=True, eq=False)
class Instruction:
    operation: str
    results: list[Shape]
    operands: list["Instruction"]
    attributes: str
    called: list["Computation"]  # a fusion's contents, a loop's test and body, or the branches

    @property
    def bytes(self) -> float:
        return sum(shape.bytes for shape in self.results)

    @property
    def backend_config(self) -> dict[str, Any]:
        _, _, text = self.attributes.partition("backend_config=")
        return json.JSONDecoder().raw_decode(text)[0] if text.startswith("{") else {}


Computation = list[Instruction]  # in the order in which they run, so that the result is the last


def parse(text: str) -> Computation:
    """The program's entry. XLA prints each computation before any that calls it."""
    computations: dict[str, Computation] = {}
    named: dict[str, Instruction] = {}
    entry: Computation = []
    current: Computation = []
    for line in text.splitlines():
        if header := _COMPUTATION.match(line):
            current = computations[header[2]] = []
            entry = current if header[1] else entry
        elif match := _INSTRUCTION.match(line):
            name, results, operation, arguments, attributes = match.groups()
            named[name] = Instruction(
                operation,
                [Shape(dtype, numbers(sizes)) for dtype, sizes in _ARRAY.findall(results)],
                [named[operand] for operand in _NAME.findall(arguments)],
                attributes,
                [computations[each] for each in _NAME.findall(attributes) if each in computations],
            )
            current.append(named[name])
    if not entry:
        raise UserError("This is not a compiled program. `lm train --save-hlo FILE` writes one.")
    return entry


def numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))
