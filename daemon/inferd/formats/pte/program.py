"""A method as the file states it: a table of values, and instructions that name them by index."""

from dataclasses import dataclass

from inferd.formats.common import checked_sizes
from inferd.formats.flatbuffer import Table, item
from inferd.graph import ElementType
from inferd.graph.enums import EnumTable
from inferd.graph.errors import ModelError, UnsupportedError

SCALAR_TYPES = EnumTable(
    "ExecuTorch scalar type",
    {
        ElementType.UINT8: 0,
        ElementType.INT8: 1,
        ElementType.INT16: 2,
        ElementType.INT32: 3,
        ElementType.INT64: 4,
        ElementType.FLOAT16: 5,
        ElementType.FLOAT32: 6,
        ElementType.FLOAT64: 7,
        ElementType.BOOL: 11,
        ElementType.BFLOAT16: 15,
        ElementType.UINT16: 27,
        ElementType.UINT32: 28,
        ElementType.UINT64: 29,
    },
)
#: Each complex type maps to the type of its two parts.
_COMPLEX_TYPES = {8: ElementType.FLOAT16, 9: ElementType.FLOAT32, 10: ElementType.FLOAT64}
_BOUNDED = 1


@dataclass(frozen=True)
class DeclaredTensor:
    """A tensor in the table of values."""

    #: For complex numbers, this is the type of each part.
    dtype: ElementType
    is_complex: bool
    #: These are the logical sizes, or their upper bounds if the tensor is dynamic.
    sizes: tuple[int, ...]
    #: These are the logical axes in the order in which memory holds them.
    dim_order: tuple[int, ...]
    is_dynamic: bool
    is_bounded: bool
    #: This is the arena and the offset, if the exporter planned the tensor's memory.
    allocation: tuple[int, int] | None
    #: This indexes the initial states if the tensor has an allocation, and else the constants. 0 means no data.
    data_index: int
    state_segment: int
    name: str
    is_external: bool

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The file does not say which axes of a dynamic tensor vary, but one whose bound is 1 cannot."""
        if not self.is_dynamic:
            return self.sizes
        return tuple(1 if size == 1 and self.is_bounded else None for size in self.sizes)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """Returns the sizes in the order of memory. The two parts of complex numbers are a last axis."""
        return tuple(self.sizes[axis] for axis in self.dim_order) + (2,) * self.is_complex

    @property
    def has_data(self) -> bool:
        return self.is_external or self.data_index > 0

    @property
    def is_constant(self) -> bool:
        return self.has_data and not self.allocation


@dataclass(frozen=True)
class ValueList:
    """A list of other values, which may change while the method runs. -1 is None."""

    indices: tuple[int, ...]


Value = None | bool | int | float | str | list[float] | list[bool] | ValueList | DeclaredTensor


@dataclass(frozen=True)
class KernelCall:
    """An instruction that runs an operator on the values at these indices."""

    operator: str
    arguments: tuple[int, ...]


@dataclass(frozen=True)
class DelegateCall:
    """An instruction that runs a delegate on the values at these indices."""

    delegate: int
    arguments: tuple[int, ...]


@dataclass(frozen=True)
class Move:
    """An instruction that assigns one value to another."""

    source: int
    target: int


@dataclass(frozen=True)
class JumpIfFalse:
    """An instruction that goes on at `destination` if the value at `condition` is false."""

    condition: int
    destination: int


@dataclass(frozen=True)
class Free:
    """Releases memory, which a graph does not need to be told."""


Instruction = KernelCall | DelegateCall | Move | JumpIfFalse | Free


class Program:
    """The values and instructions of one method, which ExecuTorch's schema calls an `ExecutionPlan`.

    It is read-only.
    """

    def __init__(self, table: Table) -> None:
        self.name = table.string(0)
        self.values = [_value(*value.union(0, "a value")) for value in table.tables(2)]
        self.inputs = table.integers(3)
        self.outputs = table.integers(4)
        self.delegates = table.tables(7)
        operators = [".".join(filter(None, (entry.string(0), entry.string(1)))) for entry in table.tables(6)]
        chains = table.tables(5)
        if len(chains) > 1:
            raise UnsupportedError("method with more than one chain")
        self.instructions = [
            _instruction(*entry.union(0, "an instruction"), operators) for chain in chains for entry in chain.tables(2)
        ]

    def value(self, index: int) -> Value:
        return item(self.values, index, "value")

    def members(self, index: int) -> tuple[int, ...]:
        """Returns the values in a list, or else the value itself."""
        value = self.value(index)
        return value.indices if isinstance(value, ValueList) else (index,)

    def tensor(self, index: int) -> DeclaredTensor:
        if not isinstance(value := self.value(index), DeclaredTensor):
            raise ModelError(f"corrupt file: value {index} is not a tensor")
        return value


def _value(tag: int, table: Table) -> Value:
    match tag:
        case 1:
            return None
        case 2:
            return table.integer(0, "q")
        case 3:
            return bool(table.integer(0, "B"))
        case 4:
            return table.real(0, "d")
        case 5:
            return _tensor(table)
        case 6:
            return table.string(0)
        case 7:
            return ValueList(table.integers(0, "q"))
        case 8:
            return [float(number) for number in table.array(0, "d")]
        case 9:
            return [bool(flag) for flag in table.integers(0, "B")]
        case 10 | 11:
            return ValueList(table.integers(0))
    raise UnsupportedError(f"ExecuTorch value kind {tag}")


def _tensor(table: Table) -> DeclaredTensor:
    sizes = checked_sizes(table.integers(2))
    dim_order = table.integers(3, "B")
    if sorted(dim_order) != list(range(len(sizes))):
        raise ModelError(f"corrupt file: a tensor of rank {len(sizes)} has the axis order {list(dim_order)}")
    if table.integer(1, "i"):
        raise UnsupportedError("tensor with a storage offset")
    plan = table.table(6)
    extra = table.table(9)
    dynamism = table.integer(8, "b")
    scalar_type = table.integer(0, "b")
    return DeclaredTensor(
        dtype=_COMPLEX_TYPES.get(scalar_type) or SCALAR_TYPES.decode(scalar_type),
        is_complex=scalar_type in _COMPLEX_TYPES,
        sizes=sizes,
        dim_order=dim_order,
        is_dynamic=dynamism != 0,
        is_bounded=dynamism == _BOUNDED,
        allocation=(plan.integer(0), plan.integer(1) + (plan.integer(2) << 32)) if plan else None,
        data_index=table.integer(5),
        state_segment=extra.integer(0, "Q") if extra else 0,
        name=extra.string(1) if extra else "",
        is_external=extra is not None and extra.integer(2, "b") == 1,
    )


def _instruction(tag: int, table: Table, operators: list[str]) -> Instruction:
    match tag:
        case 1:
            return KernelCall(item(operators, table.integer(0, "i"), "operator"), table.integers(1))
        case 2:
            return DelegateCall(table.integer(0, "i"), table.integers(1))
        case 3:
            return Move(table.integer(0, "i"), table.integer(1, "i"))
        case 4:
            return JumpIfFalse(table.integer(0, "i"), table.integer(1, "i"))
        case 5:
            return Free()
    raise UnsupportedError(f"ExecuTorch instruction kind {tag}")
