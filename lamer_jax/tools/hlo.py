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
    """One instruction of an HLO computation, split into its parts."""

    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def dimensions(self) -> list[int]:
        """The dimensions of the first array that the instruction returns."""
        _, sizes = _ARRAY.findall(self.shape)[0]
        return _numbers(sizes)

    @property
    def bytes(self) -> int:
        """The size of all arrays that the instruction returns."""
        arrays = _ARRAY.findall(self.shape)
        return sum(_itemsize(dtype) * math.prod(_numbers(sizes)) for dtype, sizes in arrays)

    @property
    def scope(self) -> str:
        """The instruction's `op_name`, which holds the `jax.named_scope`s around it."""
        return "".join(re.findall(r'op_name="([^"]*)"', self.attributes))

    def called(self, key: str) -> list[str]:
        """Returns the computations that the attributes matching the regex `key` name."""
        values = re.findall(rf"\b(?:{key})=(\{{[^}}]*|%[\w.\-]+)", self.attributes)
        return re.findall(r"%([\w.\-]+)", " ".join(values))


@dataclasses.dataclass(frozen=True)
class Cost:
    """What a part of a program launches, moves and computes.

    Each loop of unknown length counts with one pass, and each conditional with its largest branch.
    """

    kernels: int = 0
    loops: int = 0  # of unknown length: the host waits for the device at each pass
    branches: int = 0  # and at each of these
    collectives: int = 0
    bytes: int = 0  # read and written by the kernels
    flops: int = 0  # of matrix products and attention, with nothing hidden skipped

    def plus(self, other: "Cost", times: int = 1) -> "Cost":
        """Returns this cost with `other` added to it `times` times."""
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return Cost(*(value + times * added for value, added in pairs))


class Program:
    """The computations of a compiled program, parsed from the text of its optimised HLO."""

    def __init__(self, text: str) -> None:
        self._computations = {
            name: _instructions(body) for name, body in _COMPUTATION.findall(text)
        }

    def loop(self, scope: str) -> Instruction:
        """Returns the loop whose body is that `jax.named_scope`, or raises a `LookupError`."""
        marker = f"/{scope}/"

        def instructions_in_scope(loop: Instruction) -> int:
            body = self._computations[loop.called("body")[0]]
            return sum(marker in instruction.scope for instruction in body.values())

        loops = []
        for computation in self._computations.values():
            for instruction in computation.values():
                if instruction.opcode == "while" and marker not in instruction.scope:
                    loops.append(instruction)
        if not any(map(instructions_in_scope, loops)):
            raise LookupError(f"The program has no loop over {scope}.")
        return max(loops, key=instructions_in_scope)

    def one_pass(self, loop: Instruction) -> Cost:
        """Returns the cost of running a loop's body and its condition once."""
        body, condition = loop.called("body")[0], loop.called("condition")[0]
        return self._computation_cost(body).plus(self._computation_cost(condition))

    def kernels(self, loop: Instruction) -> Iterator[tuple[Instruction, Cost]]:
        """Yields each instruction of the loop's own body that launches kernels, with its cost."""
        body = self._computations[loop.called("body")[0]]
        for instruction in body.values():
            cost = self._cost(instruction, body)
            if cost.kernels:
                yield instruction, cost

    def _computation_cost(self, name: str) -> Cost:
        body = self._computations[name]
        total = Cost()
        for instruction in body.values():
            total = total.plus(self._cost(instruction, body))
        return total

    def _cost(self, instruction: Instruction, body: dict[str, Instruction]) -> Cost:
        """Returns the cost of one instruction of `body`, with all that it calls."""
        opcode = instruction.opcode
        if _FREE.fullmatch(opcode):
            return Cost()
        if opcode == "while":
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes)
            if trips:
                return Cost().plus(self.one_pass(instruction), times=int(trips[1]))
            return Cost(loops=1).plus(self.one_pass(instruction))
        if opcode == "conditional":
            branches = map(self._computation_cost, instruction.called(r"\w+_computations?"))
            return Cost(branches=1).plus(max(branches, key=lambda cost: cost.kernels))
        if opcode in ("call", "async-start"):
            return self._computation_cost(instruction.called("to_apply|calls")[0])
        if opcode in ("fusion", "fusion-start"):
            fused = self._computations[instruction.called("calls")[0]]
            return Cost(
                kernels=1,
                collectives=any(_COLLECTIVE.match(part.opcode) for part in fused.values()),
                bytes=_fused_bytes(fused),
                flops=sum(_flops(part, fused) for part in fused.values()),
            )
        # A library's call also returns its workspace, as its last array.
        without_workspace = re.sub(r", [su]8\[\d+\]\S*\)$", ")", instruction.shape)
        written = instruction._replace(shape=without_workspace).bytes
        return Cost(
            kernels=1,
            collectives=bool(_COLLECTIVE.match(opcode)),
            bytes=written + sum(body[name].bytes for name in instruction.operands),
            flops=_flops(instruction, body),
        )


def _instructions(body: str) -> dict[str, Instruction]:
    """Returns the instructions in the text of a computation, by name."""
    return {
        name: Instruction(name, shape, opcode, re.findall(r"%([\w.\-]+)", operands), attributes)
        for name, shape, opcode, operands, attributes in _INSTRUCTION.findall(body)
    }


def _fused_bytes(body: dict[str, Instruction]) -> int:
    """Returns the bytes that a fusion with this body reads and writes.

    Of an array that is only sliced, or updated in place, just that part counts.
    """
    users = collections.defaultdict(list)
    for instruction in body.values():
        for name in instruction.operands:
            users[name].append(instruction)

    def touched(array: Instruction) -> int:
        total = 0
        for user in users[array.name]:
            is_first_operand = user.operands[0] == array.name
            if user.opcode == "bitcast":
                total += touched(user)
            elif is_first_operand and user.opcode in _READS_A_PART:
                total += user.bytes
            elif not (is_first_operand and user.opcode in _WRITES_IN_PLACE):
                return array.bytes
        return min(total, array.bytes)

    def written(instruction: Instruction) -> int:
        if instruction.opcode in ("tuple", "bitcast"):
            return sum(written(body[name]) for name in instruction.operands)
        if instruction.opcode in _WRITES_IN_PLACE:
            update = (
                instruction.operands[-1]
                if instruction.opcode == "scatter"
                else instruction.operands[1]
            )
            return body[update].bytes
        return instruction.bytes

    root = [instruction for instruction in body.values() if not users[instruction.name]][-1]
    parameters = [instruction for instruction in body.values() if instruction.opcode == "parameter"]
    return written(root) + sum(map(touched, parameters))


def _flops(instruction: Instruction, body: dict[str, Instruction]) -> int:
    """Returns the FLOPs of a matrix product or of cuDNN's attention, and 0 for all else."""
    if "__cudnn$fmha" in instruction.attributes:
        queries, keys = (body[name].dimensions for name in instruction.operands[:2])
        products = 5 if "Backward" in instruction.attributes else 2
        return 2 * products * math.prod(queries) * keys[1]
    contracted = re.search(r'lhs_contracting_dim\w*(?:=\{|":\[)([\d,"]*)', instruction.attributes)
    if not contracted:
        return 0
    left = body[instruction.operands[0]].dimensions
    terms = math.prod(left[axis] for axis in _numbers(contracted[1]))
    return 2 * math.prod(instruction.dimensions) * terms


def _itemsize(dtype: str) -> int:
    """Returns the bytes of one element of a type such as `bf16` or `pred`, at least 1."""
    numbers = _numbers(dtype)
    bits = numbers[0] if numbers else 8
    return max(bits // 8, 1)


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
