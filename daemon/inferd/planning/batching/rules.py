"""The role of an operation's result, from those of its operands. What no rule allows is not proved.

Each rule keeps two things true. If the joined run succeeds, so would each single one. And its result then relates to
theirs as the role says. A joined run may fail where the single ones would not, since they are then run instead.
"""

from collections.abc import Sequence

from inferd.graph import ElementType, Node, ops, sizes
from inferd.graph.sizes import SymInt
from inferd.planning.batching.axis_maps import axis_maps_of
from inferd.planning.batching.rows import NotProvedError, Role, Rowless, RowNumbers, Rows, Scope, exact_quotient

USES_ROW_COUNT = "uses the number of rows as a value"
USES_ROW_NUMBERS = "uses a row's place in the batch as a value"
_MIXES = "works across the rows"
_MISMATCH = "pairs the rows with another axis"
_REGROUPS = "may move elements from one row to another"

#: These do not stretch an operand's axis of size 1.
_NOT_BROADCASTING = (ops.Concat, ops.GatherElements, ops.ScatterNd, ops.UpdateCache)
_INDEX_TYPES = (ElementType.INT32, ElementType.INT64)


def follow(scope: Scope, node: Node) -> None:
    """Gives the outputs of a node without bodies their shapes and roles. Raises `NotProvedError`."""
    role = _role(scope, node, scope.operand_roles(node))
    for output in node.outputs:
        scope.assign(output, role)


def _role(scope: Scope, node: Node, roles: list[Role]) -> Role:
    op = node.op
    if isinstance(op, ops.Random):
        return _random(scope, node, op, roles[0])
    if op.is_pure and all(role is Rowless.SHARED for role in roles):
        scope.add(node)
        return Rowless.SHARED
    if any(isinstance(roles[position], Rows) for position in op.shape_operands):
        raise NotProvedError("gives a shape that depends on the values in the rows")
    if isinstance(op, ops.Check):
        return _check(scope, node, *roles)
    is_shaped_by_rows = any(roles[position] is not Rowless.SHARED for position in op.shape_operands)
    reads_rows = any(isinstance(role, Rows | RowNumbers) for role in roles)
    if isinstance(op, ops.ShapeOf) or not (is_shaped_by_rows or reads_rows):
        return _arithmetic(scope, node)
    if any(isinstance(role, RowNumbers) for role in roles):
        return _with_row_numbers(scope, node, roles)
    if any(role is Rowless.SIZES for position, role in enumerate(roles) if position not in op.shape_operands):
        raise NotProvedError(USES_ROW_COUNT)
    return _with_rows(scope, node, roles)


def _with_rows(scope: Scope, node: Node, roles: Sequence[Role]) -> Rows | RowNumbers:
    """Gives the role of a result that has rows. Only shape operands are `SIZES` here."""
    first = roles[0]
    if isinstance(node.op, ops.Reshape) and isinstance(first, Rows):
        return _reshape(scope, node, first)
    _add_shape(scope, node)
    match node.op:
        case ops.Range() if [*map(scope.sizes_in, node.inputs)] == [[0], [scope.row_count], [1]]:
            return RowNumbers(Rows(0))
        case ops.Range():
            raise NotProvedError(USES_ROW_NUMBERS)
        case ops.Broadcast():
            return _broadcast(scope, node, roles)
        case ops.Slice() if isinstance(first, Rows):
            _check_slice(scope, node, node.op, first)
        case _ if Rowless.SIZES in roles:
            raise NotProvedError(USES_ROW_COUNT)
        case ops.FullyConnected(input_grid=ops.InputGrid.TENSOR):
            raise NotProvedError("quantises all rows with one scale")
    return _through_axis_maps(scope, node, roles)


def _add_shape(scope: Scope, node: Node) -> None:
    if isinstance(node.op, ops.TreeEnsemble | ops.Determinant):
        scope.declare(node.output, scope.shape(node.inputs[0])[: node.output.rank])
    else:
        scope.add(node)


def _through_axis_maps(scope: Scope, node: Node, roles: Sequence[Role]) -> Rows:
    """The rows of all operands must run along one axis of the result, where the other operands must not vary."""
    axis_maps = axis_maps_of(node)
    found = set[tuple[Rows, SymInt]]()
    for position, (x, role) in enumerate(zip(node.inputs, roles, strict=True)):
        if isinstance(role, Rows):
            axis = axis_maps[position][role.axis] if position < len(axis_maps) else None
            if axis is None:
                raise NotProvedError(_MIXES)
            found.add((Rows(axis, role.groups), scope.shape(x)[role.axis]))
    if len(found) != 1:
        raise NotProvedError(_MISMATCH)
    ((rows, size),) = found
    for x, role, own in zip(node.inputs, roles, axis_maps, strict=False):
        is_along = role is Rowless.SHARED and rows.axis in own
        if is_along and (scope.shape(x)[own.index(rows.axis)] != 1 or isinstance(node.op, _NOT_BROADCASTING)):
            raise NotProvedError("pairs the rows with an axis of a tensor that all of them share")
    if scope.shape(node.output)[rows.axis] != size:
        raise NotProvedError("changes the number of rows")
    return rows


def _arithmetic(scope: Scope, node: Node) -> Rowless:
    for x in node.inputs:
        if scope.role(x) is Rowless.SHARED and x.integers() is not None:
            scope.sizes_in(x)  # This gives a symbol to each element that is not known.
    scope.add(node)
    values = scope.values(node.output) if len(node.outputs) == 1 else None
    if values is None:
        raise NotProvedError(USES_ROW_COUNT)
    return Rowless.SIZES if any(map(scope.varies, values.flat)) else Rowless.SHARED


def _check(scope: Scope, node: Node, checked: Role, condition: Role) -> Role:
    """A batch passes a check of its rows only if each of them does."""
    if condition is Rowless.SIZES or isinstance(condition, RowNumbers):
        raise NotProvedError("takes only some numbers of rows")
    if checked is Rowless.SIZES:
        return _arithmetic(scope, node)
    scope.add(node)
    return checked


def _random(scope: Scope, node: Node, op: ops.Random, shape: Role) -> Rows:
    """Each row must have numbers of its own, which are then distributed as in a single run."""
    if op.seed is not None:
        raise NotProvedError("has a seed, so a row's numbers depend on its place in the batch")
    if shape is not Rowless.SIZES:
        raise NotProvedError("does not draw numbers for each row")
    scope.add(node)
    return Rows(_varying_axis(scope, node, scope.sizes_in(node.inputs[0])))


def _varying_axis(scope: Scope, node: Node, listed: Sequence[SymInt]) -> int:
    """The output's axis for which a shape operand gives a multiple of the number of rows."""
    varying = [position for position, size in enumerate(listed) if scope.varies(size)]
    if len(varying) != 1 or scope.per_row(listed[varying[0]]) is None:
        raise NotProvedError("gives a shape that is not in proportion to the number of rows")
    return varying[0] + node.output.rank - len(listed)


def _broadcast(scope: Scope, node: Node, roles: Sequence[Role]) -> Rows:
    x, shape = node.inputs
    if roles[1] is Rowless.SHARED:
        return _through_axis_maps(scope, node, roles)
    axis = _varying_axis(scope, node, scope.sizes_in(shape))
    rows = _through_axis_maps(scope, node, roles) if isinstance(roles[0], Rows) else Rows(axis)
    own_axis = axis - (node.output.rank - x.rank)
    if rows.axis != axis or (roles[0] is Rowless.SHARED and own_axis >= 0 and scope.shape(x)[own_axis] != 1):
        raise NotProvedError(_MISMATCH)
    return rows


def _check_slice(scope: Scope, node: Node, op: ops.Slice, rows: Rows) -> None:
    whole = scope.shape(node.inputs[0])[rows.axis]
    starts, stops = map(scope.sizes_in, node.inputs[1:])
    for axis, stride, *bounds in zip(op.axes, op.steps, starts, stops, strict=True):
        if axis == rows.axis and (stride != 1 or scope.shape(node.output)[axis] != whole):
            raise NotProvedError("picks among the rows")
        if axis != rows.axis and any(map(scope.varies, bounds)):
            raise NotProvedError(USES_ROW_COUNT)


def _reshape(scope: Scope, node: Node, rows: Rows) -> Rows:
    """The elements are [before, rows, after], whatever the shape. The new one must split them at the same places."""
    old = list(scope.shape(node.inputs[0]))
    old[rows.axis] = sizes.floor_divide(old[rows.axis], scope.row_count)
    axis, new = _shape_of_one_row(scope, node, sizes.product(old))
    scope.declare(node.output, [size * scope.row_count if at == axis else size for at, size in enumerate(new)])

    # Equal sizes may be spelled differently, so either side will do: the run checks that the totals agree.
    groups = exact_quotient(sizes.product(old[: rows.axis]) * rows.groups, sizes.product(new[:axis]))
    if groups is None and (after := exact_quotient(sizes.product(old[rows.axis :]), rows.groups)) is not None:
        share = exact_quotient(after, sizes.product(new[axis + 1 :]))
        groups = None if share is None else exact_quotient(new[axis], share)
    if groups is None or exact_quotient(new[axis], groups) is None:
        raise NotProvedError(_REGROUPS)
    return Rows(axis, groups)


def _shape_of_one_row(scope: Scope, node: Node, count: SymInt) -> tuple[int, list[SymInt]]:
    """The axis of a reshape's result that grows with the rows, and its shape for one row of `count` elements."""
    listed = list(scope.sizes_in(node.inputs[1]))
    if any(map(scope.varies, listed)):
        axis = _varying_axis(scope, node, listed)
        listed[axis] = sizes.floor_divide(listed[axis], scope.row_count)
        are_inferred = [0 if scope.is_negative(size) == 0 else sizes.equal(size, -1) for size in listed]
        are_inferred[axis] = 0  # For several rows, this size cannot be -1.
        given = [sizes.select(is_inferred, 1, size) for is_inferred, size in zip(are_inferred, listed, strict=True)]
        rest = sizes.floor_divide(count, sizes.product(given))
        return axis, [sizes.select(is_it, rest, size) for is_it, size in zip(are_inferred, listed, strict=True)]
    if -1 not in listed:
        raise NotProvedError("gives a shape that does not grow with the number of rows")
    axis = listed.index(-1)
    if (share := exact_quotient(count, sizes.product(listed[:axis] + listed[axis + 1 :]))) is None:
        raise NotProvedError(_REGROUPS)
    listed[axis] = share
    return axis, listed


def _with_row_numbers(scope: Scope, node: Node, roles: Sequence[Role]) -> Role:
    """Exporters spell `x[i, indices[i]]` with `range(rows)` as a column of the positions."""
    numbered = [(position, role) for position, role in enumerate(roles) if isinstance(role, RowNumbers)]
    position, numbers = numbered[0]
    op = node.op
    plain = [role.rows if isinstance(role, RowNumbers) else role for role in roles]
    if len(numbered) > 1:
        raise NotProvedError(USES_ROW_NUMBERS)
    if numbers.column is not None:
        if isinstance(op, ops.GatherNd | ops.ScatterNd) and position == 1:
            return _address_own_row(scope, node, plain, numbers)
        raise NotProvedError(USES_ROW_NUMBERS)

    column = None
    if isinstance(op, ops.Concat) and op.axis == node.output.rank - 1 and Rowless.SIZES not in roles:
        *before, own = (scope.shape(x)[-1] for x in node.inputs[: position + 1])
        start = sum(before)
        if own != 1 or not isinstance(start, int):
            raise NotProvedError(USES_ROW_NUMBERS)
        column = start
    else:
        is_widened = isinstance(op, ops.Convert) and node.output.real_type in _INDEX_TYPES
        if position or not (is_widened or isinstance(op, ops.Reshape | ops.Transpose | ops.Broadcast)):
            raise NotProvedError(USES_ROW_NUMBERS)
    rows = _with_rows(scope, node, plain)
    assert isinstance(rows, Rows)
    return RowNumbers(rows, column)


def _address_own_row(scope: Scope, node: Node, roles: Sequence[Role], numbers: RowNumbers) -> Role:
    x, indices, *updates = node.inputs
    assert numbers.column is not None
    if roles[0] != Rows(numbers.column) or scope.shape(x)[numbers.column] != scope.row_count:
        raise NotProvedError(USES_ROW_NUMBERS)
    scope.add(node)
    if not updates:
        return numbers.rows
    axis = numbers.rows.axis
    if roles[2] != numbers.rows or scope.shape(updates[0])[axis] != scope.shape(indices)[axis]:
        raise NotProvedError(_MISMATCH)
    return roles[0]
