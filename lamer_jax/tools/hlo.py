"""Reads what a pass of a loop costs from the GPU compiler's optimised HLO."""

import collections
import dataclasses
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) .*\{\n((?:  .*\n)*)", re.MULTILINE)
_INSTRUCTION = re.compile(r"^  (?:ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\((.*?)\)(.*)", re.MULTILINE)
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,]*)\]")
_FREE = re.compile(
    "parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier|after-all|add-dependency"
    "|partition-id|replica-id|.*-done"
)
_COLLECTIVE = re.compile("all-|reduce-scatter|collective-")
_READS_A_PART = ("gather", "dynamic-slice", "slice")
_WRITES_IN_PLACE = ("scatter", "dynamic-update-slice")


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def dimensions(self) -> list[int]:
        """Of the first array that it returns."""
        return _numbers(_ARRAY.findall(self.shape)[0][1])

    @property
    def bytes(self) -> int:
        return sum(
            max(int((re.findall(r"\d+", dtype) or [8])[0]) // 8, 1) * math.prod(_numbers(sizes))
            for dtype, sizes in _ARRAY.findall(self.shape)
        )

    @property
    def scope(self) -> str:
        return "".join(re.findall(r'op_name="([^"]*)"', self.attributes))

    def called(self, key: str) -> list[str]:
        found = re.findall(rf"\b(?:{key})=(\{{[^}}]*|%[\w.\-]+)", self.attributes)
        return re.findall(r"%([\w.\-]+)", " ".join(found))


@dataclasses.dataclass(frozen=True)
class Cost:
    """Each loop of unknown length counts with one pass, and each choice with its largest branch."""

    kernels: int = 0
    loops: int = 0  # of unknown length: the host waits for the device at each pass
    branches: int = 0  # and at each of these
    collectives: int = 0
    bytes: int = 0  # read and written by the kernels
    flops: int = 0  # of matrix products and attention, with nothing hidden skipped

    def plus(self, other: "Cost", times: int = 1) -> "Cost":
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return Cost(*(ours + times * theirs for ours, theirs in pairs))


class Program:
    def __init__(self, text: str) -> None:
        self._computations = {
            computation: {
                name: Instruction(name, shape, opcode, re.findall(r"%([\w.\-]+)", operands), rest)
                for name, shape, opcode, operands, rest in _INSTRUCTION.findall(body)
            }
            for computation, body in _COMPUTATION.findall(text)
        }

    def loop(self, scope: str) -> Instruction:
        """The loop whose body is a `jax.named_scope`."""

        def within(loop: Instruction) -> int:
            body = self._computations[loop.called("body")[0]].values()
            return sum(f"/{scope}/" in one.scope for one in body)

        every = (one for each in self._computations.values() for one in each.values())
        loops = [one for one in every if one.opcode == "while" and f"/{scope}/" not in one.scope]
        if not any(map(within, loops)):
            raise LookupError(f"The program has no loop over {scope}.")
        return max(loops, key=within)

    def one_pass(self, loop: Instruction) -> Cost:
        body, condition = loop.called("body")[0], loop.called("condition")[0]
        return self._cost(body).plus(self._cost(condition))

    def kernels(self, loop: Instruction) -> Iterator[tuple[Instruction, Cost]]:
        """What the loop's body itself holds."""
        body = self._computations[loop.called("body")[0]]
        return ((one, cost) for one in body.values() if (cost := self._of(one, body)).kernels)

    def _cost(self, computation: str) -> Cost:
        total, body = Cost(), self._computations[computation]
        for one in body.values():
            total = total.plus(self._of(one, body))
        return total

    def _of(self, one: Instruction, body: dict[str, Instruction]) -> Cost:
        if _FREE.fullmatch(one.opcode):
            return Cost()
        if one.opcode == "while":
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', one.attributes)
            return Cost(loops=0 if trips else 1).plus(
                self.one_pass(one), int(trips[1]) if trips else 1
            )
        if one.opcode == "conditional":
            each = map(self._cost, one.called(r"\w+_computations?"))
            return Cost(branches=1).plus(max(each, key=lambda cost: cost.kernels))
        if one.opcode in ("call", "async-start"):
            return self._cost(one.called("to_apply|calls")[0])
        if one.opcode == "fusion":
            fused = self._computations[one.called("calls")[0]]
            collective = any(_COLLECTIVE.match(part.opcode) for part in fused.values())
            flops = sum(_flops(part, fused) for part in fused.values())
            return Cost(1, collectives=collective, bytes=_fused_bytes(one, fused), flops=flops)
        # A library's call also returns its workspace, as its last array.
        written = one._replace(shape=re.sub(r", [su]8\[\d+\]\S*\)$", ")", one.shape)).bytes
        return Cost(
            kernels=1,
            collectives=bool(_COLLECTIVE.match(one.opcode)),
            bytes=written + sum(body[name].bytes for name in one.operands),
            flops=_flops(one, body),
        )


def _fused_bytes(fusion: Instruction, body: dict[str, Instruction]) -> int:
    """Of an array that is only sliced, or updated in place, just that part counts."""
    users = collections.defaultdict(list)
    for one in body.values():
        for name in one.operands:
            users[name].append(one)

    def touched(array: Instruction) -> int:
        total = 0
        for user in users[array.name]:
            first = user.operands[0] == array.name
            if user.opcode == "bitcast":
                total += touched(user)
            elif first and user.opcode in _READS_A_PART:
                total += user.bytes
            elif not (first and user.opcode in _WRITES_IN_PLACE):
                return array.bytes
        return min(total, array.bytes)

    def written(one: Instruction) -> int:
        if one.opcode in ("tuple", "bitcast"):
            return sum(written(body[name]) for name in one.operands)
        if one.opcode in _WRITES_IN_PLACE:
            return body[one.operands[-1 if one.opcode == "scatter" else 1]].bytes
        return one.bytes

    *_, root = (one for one in body.values() if not users[one.name])
    return written(root) + sum(touched(one) for one in body.values() if one.opcode == "parameter")


def _flops(one: Instruction, body: dict[str, Instruction]) -> int:
    if "__cudnn$fmha" in one.attributes:
        queries, keys = (body[name].dimensions for name in one.operands[:2])
        return (10 if "Backward" in one.attributes else 4) * math.prod(queries) * keys[1]
    summed = re.search(r'lhs_contracting_dim\w*(?:=\{|":\[)([\d,"]*)', one.attributes)
    if not summed:
        return 0
    left = body[one.operands[0]].dimensions
    return 2 * math.prod(one.dimensions) * math.prod(left[i] for i in _numbers(summed[1]))


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
