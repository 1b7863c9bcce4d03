"""Branches whose arms need not agree in rank, nor both be valid.

Our tensors have one rank. An exporter's `If(size == 1) Squeeze else Identity` has two, so its result is a `Choice`. A
node that reads one is lowered once for each side, under the same condition, until the ranks agree again or one side
turns out to be impossible. That side becomes an error for the requests that take it.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from inferd.formats.composites.control import add_if
from inferd.formats.composites.expression import Expr
from inferd.formats.onnx.values import Choice, Value, map_tensors, variants
from inferd.graph import ElementType, GraphBuilder, InferdError, OperandError, Tensor
from inferd.graph.builder import scalar
from inferd.graph.errors import UnsupportedError
from inferd.graph.shapes import element_count, require
from inferd.graph.tensor import MAX_TRACKED_ELEMENTS

BranchBody = Callable[[GraphBuilder], Sequence[Value]]
#: This function takes a tensor of each arm, and returns the output of the branch that gives them. None stands for an
#: arm that has no such tensor.
_Export = Callable[[Tensor | None, Tensor | None], Tensor]

#: Every node that reads a choice is lowered this many times, at worst.
_MAX_VARIANTS = 16


def either(builder: GraphBuilder, condition: Tensor, if_true: BranchBody, if_false: BranchBody) -> Sequence[Value]:
    """Adds a branch that the model itself has. The condition has one element; if it is known, only one arm is built."""
    require(condition.dtype is ElementType.BOOL, "the condition must be bool")
    condition = builder.reshape(condition, [])
    if condition.is_constant:
        return (if_true if condition.value else if_false)(builder)
    return _Branch(builder, condition, is_fork=False).build(if_true, if_false)


def fork(builder: GraphBuilder, choice: Choice, if_true: BranchBody, if_false: BranchBody) -> Sequence[Value]:
    """Adds a branch that the model does not have, to do the same work for each side of a choice."""
    return _Branch(builder, choice.condition, is_fork=True).build(if_true, if_false)


def single_tensor(builder: GraphBuilder, value: Value, rank: int | None, role: str) -> Tensor:
    """Returns the value as one tensor, for a use that takes nothing else.

    The sides of a choice that have another rank than `rank` become errors.
    """
    if isinstance(value, Tensor):
        return value
    if not all(isinstance(variant, Tensor) for variant in variants(value)):
        raise UnsupportedError(f"sequence as {role}")

    def narrowed(side: Value, builder: GraphBuilder) -> Sequence[Value]:
        if isinstance(side, Choice):
            arms = partial(narrowed, side.if_true), partial(narrowed, side.if_false)
            return _Branch(builder, side.condition, is_fork=False, keeps_lengths=False).build(*arms)
        assert isinstance(side, Tensor)
        require(rank in (None, side.rank), f"{role} is {side}, and must have rank {rank}")
        return [side]

    (result,) = narrowed(value, builder)
    if not isinstance(result, Tensor):
        raise UnsupportedError(f"{role} of a rank that depends on the request")
    return result


class _Branch:
    """Builds one `If` node, whose arms may fail or give results of different ranks. Each instance is used once."""

    def __init__(self, builder: GraphBuilder, condition: Tensor, is_fork: bool, keeps_lengths: bool = True) -> None:
        self._builder = builder
        self._condition = condition
        self._is_fork = is_fork
        self._keeps_lengths = keeps_lengths
        self._inner = builder.nested(), builder.nested()

    def build(self, *arms: BranchBody) -> Sequence[Value]:
        first, second = map(self._attempt, arms, self._inner)
        if isinstance(first, InferdError) and isinstance(second, InferdError):
            raise second if isinstance(second, UnsupportedError) else first
        # The first pass finds which tensors leave the arms; the second has the node's outputs to put in their place.
        pairs: list[tuple[Tensor | None, Tensor | None]] = []

        def note(if_true: Tensor | None, if_false: Tensor | None) -> Tensor:
            pairs.append((if_true, if_false))
            return self._condition

        self._join(first, second, note)
        outputs = iter(self._add_node(pairs, first, second))
        return self._join(first, second, lambda *_: next(outputs))

    def _attempt(self, arm: BranchBody, inner: GraphBuilder) -> Sequence[Value] | InferdError:
        try:
            return arm(inner)
        except OperandError as error:
            return error
        except UnsupportedError as error:
            # What we lack is refused at load, unless only a rank that the model never meant has led to it.
            if self._is_fork:
                return error
            raise

    def _join(
        self, first: Sequence[Value] | InferdError, second: Sequence[Value] | InferdError, export: _Export
    ) -> list[Value]:
        if isinstance(first, InferdError):
            assert not isinstance(second, InferdError)
            return [map_tensors(lambda x: export(None, x), value) for value in second]
        if isinstance(second, InferdError):
            return [map_tensors(lambda x: export(x, None), value) for value in first]
        require(len(first) == len(second), "the branches give different numbers of results")
        return [self._merge(a, b, export) for a, b in zip(first, second, strict=True)]

    def _merge(self, first: Value, second: Value, export: _Export) -> Value:
        if isinstance(first, Tensor) and isinstance(second, Tensor):
            require(first.real_type is second.real_type, f"the branches give {first} and {second}")
            if first is second or _are_equal_numbers(first, second):
                return first
            if first.rank == second.rank and not self._would_lose_a_rank(first, second):
                return export(first, second)
        choice = Choice(
            self._condition,
            map_tensors(lambda x: export(x, None) if self._inner[0].producer(x) else x, first),
            map_tensors(lambda x: export(None, x) if self._inner[1].producer(x) else x, second),
        )
        if len(variants(choice)) > _MAX_VARIANTS:
            raise UnsupportedError(f"a result whose rank depends on the request in more than {_MAX_VARIANTS} ways")
        return choice

    def _would_lose_a_rank(self, first: Tensor, second: Tensor) -> bool:
        """Returns whether these may be two shapes of different lengths, or numbers that follow from two ranks."""
        if not (self._keeps_lengths and _is_few_numbers(first) and _is_few_numbers(second)):
            return False
        return first.shape != second.shape or (self._is_fork and (first.is_constant or second.is_constant))

    def _add_node(
        self, pairs: Sequence[tuple[Tensor | None, Tensor | None]], *outcomes: Sequence[Value] | InferdError
    ) -> Sequence[Tensor]:
        if not pairs:
            return ()
        can_fail = any(isinstance(outcome, InferdError) for outcome in outcomes)
        bodies = []
        for side, (inner, outcome) in enumerate(zip(self._inner, outcomes, strict=True)):
            results = [pair[side] or _placeholder(inner, pair[1 - side]) for pair in pairs]
            if self._is_fork:  # the model has no branch here at which float16 would be rounded
                results = [_unrounded(inner, result) for result in results]
            verdict = Expr(inner, self._condition)
            if isinstance(outcome, InferdError):
                message = f"the request takes a branch that cannot run: {outcome}"
                verdict = verdict.checked(verdict if side else ~verdict, message)
            bodies.append(inner.finish(None, [*results, verdict.tensor] if can_fail else results))
        outputs = add_if(self._builder, self._condition, bodies)
        declared = [tensor for first, second in pairs if (tensor := first or second)]
        return [self._builder.convert(x, like.encoding) for x, like in zip(outputs, declared, strict=False)]


def _unrounded(builder: GraphBuilder, x: Tensor) -> Tensor:
    return builder.convert(x, ElementType.FLOAT32) if x.dtype is ElementType.FLOAT16 else x


def _is_few_numbers(x: Tensor) -> bool:
    count = element_count(x.shape)
    return not x.real_type.is_float and x.rank < 2 and count is not None and count <= MAX_TRACKED_ELEMENTS


def _are_equal_numbers(first: Tensor, second: Tensor) -> bool:
    are_known = all(x.is_constant and _is_few_numbers(x) for x in (first, second))
    return are_known and np.array_equal(first.value, second.value)


def _placeholder(builder: GraphBuilder, like: Tensor | None) -> Tensor:
    """Returns what an arm gives for a result that only the other arm has. Nothing reads it."""
    assert like
    return builder.broadcast(scalar(0, like.dtype), [dim or 0 for dim in like.shape])
