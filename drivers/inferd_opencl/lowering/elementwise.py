"""Operations on each element by itself."""

from inferd.graph import Array, ElementType, Node, ops
from inferd_opencl.lowering.addressing import spread
from inferd_opencl.lowering.encodings import UNBOUNDED, grid_of, is_plain_integer, stage
from inferd_opencl.lowering.fusion import ACTIVATIONS
from inferd_opencl.lowering.table import lowering
from inferd_opencl.runtime.lowered_graph import Recipe, Value

#: In the order of the enums in unary.cl and binary.cl.
_UNARY = (
    *ACTIVATIONS,
    *("affine", "to_bool", "to_half", "abs", "negate", "square", "sign", "ceil", "floor", "round", "trunc", "not"),
    *("sqrt", "rsqrt", "exp", "log", "expm1", "log1p", "softplus", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "asinh", "acosh", "atanh", "erf"),
)
_BINARY = (
    *("add", "subtract", "multiply", "divide", "floor_divide", "modulo", "remainder", "power", "maximum", "minimum"),
    *("prelu", "and", "or", "xor", "atan2", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
)


def mapped(recipe: Recipe, function: str, operand: Value, settling: Array) -> Value:
    result = recipe.blank(operand.shape)
    recipe.launch("map_unary", result.work, operand, result, result.width, _UNARY.index(function), settling)
    return result


@lowering(ops.Unary)
def unary(op: ops.Unary, recipe: Recipe, node: Node) -> None:
    recipe[node.output] = mapped(recipe, op.function, recipe[node.inputs[0]], stage(node.output, alpha=op.alpha))


@lowering(ops.Clamp)
def clamp(op: ops.Clamp, recipe: Recipe, node: Node) -> None:
    recipe[node.output] = mapped(recipe, "identity", recipe[node.inputs[0]], stage(node.output, op.bounds))


def _refuse_cast(op: ops.Convert, node: Node) -> str | None:
    is_lossy = is_plain_integer(node.output) and node.inputs[0].dtype is not ElementType.BOOL
    return f"it has no cast to {node.output.dtype}" if is_lossy else None


@lowering(ops.Convert, refusal=_refuse_cast, takes_integers=True)
def convert(op: ops.Convert, recipe: Recipe, node: Node) -> None:
    value = recipe[node.inputs[0]]
    if node.output.dtype is not ElementType.FLOAT32:
        function = {ElementType.BOOL: "to_bool", ElementType.FLOAT16: "to_half"}.get(node.output.dtype, "identity")
        value = mapped(recipe, function, value, stage(node.output))
    recipe[node.output] = value


@lowering(ops.Reinterpret, takes_integers=True)
def reinterpret(op: ops.Reinterpret, recipe: Recipe, node: Node) -> None:
    """By way of the number of steps, since the ratio of the scales may not fit a float."""
    old_scale, old_zero = grid_of(node.inputs[0])
    new_scale, new_zero = grid_of(node.output)
    value = recipe[node.inputs[0]]
    if old_scale != 1:
        value = mapped(recipe, "affine", value, stage(alpha=1 / old_scale))
    settling = stage(node.output, alpha=new_scale, beta=(old_zero - new_zero) * new_scale)
    recipe[node.output] = mapped(recipe, "affine", value, settling)


@lowering(ops.Binary, ops.Compare)
def binary(op: ops.Binary | ops.Compare, recipe: Recipe, node: Node) -> None:
    result = recipe.result(node.output)
    left, right = (spread(recipe, recipe[operand], result.shape) for operand in node.inputs)
    settling = stage(node.output, op.activation if isinstance(op, ops.Binary) else UNBOUNDED)
    recipe.launch("map_binary", result.work, *left, *right, result, result.width, _BINARY.index(op.function), settling)


@lowering(ops.Where, takes_integers=True)
def where(op: ops.Where, recipe: Recipe, node: Node) -> None:
    result = recipe.result(node.output)
    operands = [part for operand in node.inputs for part in spread(recipe, recipe[operand], result.shape)]
    recipe.launch("choose", result.work, *operands, result, result.width, stage(node.output))
