"""How each tensor of a joined run relates to the same tensor in the runs of the single requests."""

import enum
from dataclasses import dataclass

from inferd.graph import Array, Node, Tensor, sizes
from inferd.graph.sizes import Expression, SymInt
from inferd.graph.symbolic import SymbolicShapes


class NotProvedError(Exception):
    """An operation may not keep the rows apart. The text completes a sentence whose subject is that operation."""


class Rowless(enum.Enum):
    """The roles of a tensor that has no axis of rows."""

    #: The tensor is the same in every run.
    SHARED = enum.auto()
    #: Its elements are known expressions, some of them in the number of rows. It is good only for making shapes.
    SIZES = enum.auto()


@dataclass(frozen=True)
class Rows:
    """The tensor is those of the single runs, joined along an axis. No other size depends on the number of rows."""

    axis: int
    #: The axis is [groups, rows, any], merged. So batch x heads has one group, and time x batch one for each time.
    groups: SymInt = 1


@dataclass(frozen=True)
class RowNumbers:
    """Like `Rows`, but some elements are the number of their own row. They are good only for addressing that row."""

    rows: Rows
    #: Their position along the last axis. None means all elements.
    column: int | None = None


#: A tensor's role says how its value in a joined run follows from its values in the single runs.
Role = Rowless | Rows | RowNumbers


def exact_quotient(x: SymInt, divisor: SymInt) -> SymInt | None:
    """Returns None unless the quotient is whole for all sizes."""
    quotient = sizes.floor_divide(x, divisor)
    return quotient if quotient * divisor == x else None


class Scope(SymbolicShapes):
    """The shapes and roles of one graph or body, which the proof fills in node by node.

    No symbol but `row_count` differs between the runs.
    """

    def __init__(self, row_count: Expression) -> None:
        super().__init__()
        self.row_count = row_count
        self.roles: dict[Tensor, Role] = {}
        #: The elements of a body's inputs, where the graph around it knows them.
        self.captured: dict[Tensor, Array] = {}
        self._varies: dict[Expression, bool] = {}

    def values(self, x: Tensor) -> Array | None:
        return self.captured[x] if x in self.captured else super().values(x)

    def role(self, x: Tensor) -> Role:
        return Rowless.SHARED if x.is_constant else self.roles[x]

    def operand_roles(self, node: Node) -> list[Role]:
        return [*map(self.role, node.inputs)]

    def varies(self, size: SymInt) -> bool:
        """Tells whether it may depend on the number of rows."""
        if isinstance(size, int):
            return False
        if size not in self._varies:
            self._varies[size] = self.row_count.atom in sizes.atoms_in([size])
        return self._varies[size]

    def per_row(self, size: SymInt) -> SymInt | None:
        """Gives the size for one row, or None unless the size is in proportion to the number of rows."""
        share = exact_quotient(size, self.row_count)
        return None if share is None or share == 0 or self.varies(share) else share

    def assign(self, x: Tensor, role: Role) -> None:
        """Raises `NotProvedError` if the tensor's shape does not fit the role."""
        rows = role.rows if isinstance(role, RowNumbers) else role
        for axis, size in enumerate(self.shape(x)):
            if isinstance(rows, Rows) and axis == rows.axis:
                if self.per_row(size) is None:
                    raise NotProvedError("does not keep one part of its result for each row")
            elif self.varies(size):
                raise NotProvedError("makes the size of another axis depend on the number of rows")
        self.roles[x] = role
