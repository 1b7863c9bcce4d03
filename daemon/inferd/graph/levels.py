"""Feature levels: what a driver must know of before it is shown a node."""

from typing import NamedTuple

from inferd.graph import ops
from inferd.graph.enums import ElementType
from inferd.graph.graph import Node
from inferd.graph.tensor import Tensor

LATEST_FEATURE_LEVEL = 6

_STATIC_8_BIT = (ElementType.INT8, ElementType.UINT8, ElementType.INT32)  # int32 is their bias


class LevelRequirement(NamedTuple):
    """The feature level that a node requires of a driver, and the feature that is the reason."""

    level: int
    feature: str


def required_level(node: Node) -> LevelRequirement:
    """Returns the highest level that the operation, its tensors or its bodies need, and the feature that needs it."""
    requirements = [LevelRequirement(node.op.feature_level, node.op.label), *map(_tensor_requirement, node.tensors)]
    requirements += [required_level(inner) for body in node.bodies for inner in body.nodes]
    if isinstance(node.op, ops.Weighted) and node.op.quantize_input:
        requirements.append(LevelRequirement(3, "dynamic quantisation"))
    if _has_exact_masking(node):
        requirements.append(LevelRequirement(5, "exact masking"))
    if isinstance(node.op, ops.Attention) and node.op.group_size > 1:
        requirements.append(LevelRequirement(6, "shared heads"))
    if isinstance(node.op, ops.FullyConnected) and node.op.input_grid is not ops.InputGrid.ROWS:
        requirements.append(LevelRequirement(6, f"dynamic quantisation by {node.op.input_grid}"))
    return max(requirements, key=lambda requirement: requirement.level)


def _has_exact_masking(node: Node) -> bool:
    if not isinstance(op := node.op, ops.Softmax | ops.Attention):
        return False
    is_masked_softmax = isinstance(op, ops.Softmax) and len(node.inputs) > 1
    return is_masked_softmax or op.mask_replaces or op.empty_rows is not ops.EmptyRows.BY_SCORES


def _tensor_requirement(tensor: Tensor) -> LevelRequirement:
    if tensor.is_state:
        return LevelRequirement(4, "state")
    if not tensor.is_fixed:
        return LevelRequirement(3, "a free dimension")
    if tensor.quantization:
        if tensor.quantization.block_size:
            return LevelRequirement(3, "block-wise quantisation")
        if tensor.dtype in _STATIC_8_BIT:
            return LevelRequirement(2, "8-bit quantisation")
        return LevelRequirement(3, f"{tensor.dtype} quantisation")
    is_other_float = tensor.dtype.is_float and tensor.dtype is not ElementType.FLOAT32
    return LevelRequirement(2 if is_other_float else 1, tensor.dtype)
