"""Recovers branches and loops from a method's jumps. The exporter writes only these two patterns.

`cond`:          jump to ELSE if not c; ...; jump to END if not False; ELSE: ...; END:
`map`, `scan`:   TOP: ...; i = i + 1; done = i == n; jump to TOP if not done
"""

from dataclasses import dataclass

from inferd.formats.pte.program import DelegateCall, Free, JumpIfFalse, KernelCall, Move, Program
from inferd.graph.errors import UnsupportedError

_MAX_DEPTH = 32


@dataclass(frozen=True)
class Branch:
    """A `cond`: the index of the value that holds its condition, and its two arms."""

    condition: int
    arms: tuple[list["Block"], list["Block"]]


@dataclass(frozen=True)
class Loop:
    """A `map` or a `scan`, with the indices of its counter and its limit. The body ends by incrementing the counter."""

    counter: int
    limit: int
    body: list["Block"]


Block = KernelCall | DelegateCall | Move | Branch | Loop


def structure(program: Program) -> list[Block]:
    code = program.instructions
    loop_ends = {
        jump.destination: at for at, jump in enumerate(code) if isinstance(jump, JumpIfFalse) and jump.destination <= at
    }

    def parse(at: int, stop: int, depth: int) -> list[Block]:
        if depth > _MAX_DEPTH:
            raise UnsupportedError(f"control flow nested more than {_MAX_DEPTH} deep")
        blocks: list[Block] = []
        while at < stop:
            instruction = code[at]
            if (end := loop_ends.pop(at, None)) is not None:
                blocks.append(loop(at, end, stop, depth + 1))
                at = end
            elif isinstance(instruction, JumpIfFalse):
                block, at = branch(instruction, at, stop, depth + 1)
                blocks.append(block)
            elif not isinstance(instruction, Free):
                blocks.append(instruction)
            at += 1
        return blocks

    def loop(top: int, end: int, stop: int, depth: int) -> Loop:
        match code[max(end - 2, top) : end + 1]:
            case [
                KernelCall("executorch_prim::add.Scalar", (counter, increment, incremented)),
                KernelCall("executorch_prim::eq.Scalar", (compared, limit, done)),
                JumpIfFalse(condition),
            ] if (
                counter == incremented == compared
                and done == condition
                and program.value(increment) == 1
                and end < stop
            ):
                return Loop(counter, limit, parse(top, end - 1, depth))
        raise UnsupportedError("loop that is neither a map nor a scan")

    def branch(jump: JumpIfFalse, at: int, stop: int, depth: int) -> tuple[Branch, int]:
        middle = jump.destination
        skip = code[middle - 1] if at + 1 < middle <= stop else None
        if (
            isinstance(skip, JumpIfFalse)
            and program.value(skip.condition) is False
            and middle <= skip.destination <= stop
        ):
            arms = parse(at + 1, middle - 1, depth), parse(middle, skip.destination, depth)
            return Branch(jump.condition, arms), skip.destination - 1
        raise UnsupportedError("jump that is not part of a cond")

    return parse(0, len(code), 0)
