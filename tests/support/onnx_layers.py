"""Small ONNX models of layers, and their comparison with ONNX Runtime, live."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from onnx import helper

from inferd.registry import REFERENCE, installed_drivers
from support.models import assert_close, load, onnx_model
from support.onnx_graphs import assert_answers, onnx_runtime

RANDOM = np.random.default_rng(0)
MICROSOFT = "com.microsoft"
DRIVERS = frozenset(installed_drivers())


def noise(*shape, scale=1.0):
    return np.asarray(RANDOM.normal(0, scale, shape), np.float32)


def uniform(low, high, *shape):
    return np.asarray(RANDOM.uniform(low, high, shape), np.float32)


def steps(dtype, *shape):
    return np.asarray(RANDOM.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))


def seven_bits(*shape):
    """Weights with which ONNX Runtime's products of uint8 and int8 do not saturate, as they can without VNNI."""
    return steps(np.int8, *shape) // 2


def reals(*values):
    return np.array(values, np.float32)


@dataclass
class Fed:
    """An input of the model. In the variant with free dimensions, these axes are free; by default, all."""

    value: np.ndarray
    free: tuple[int, ...] | None = None

    def declared(self, with_free_dimensions):
        free = range(self.value.ndim) if self.free is None else self.free
        shape = [None if with_free_dimensions and axis in free else n for axis, n in enumerate(self.value.shape)]
        return helper.np_dtype_to_tensor_dtype(self.value.dtype), shape


def pinned(value):
    return Fed(np.asarray(value), ())


@dataclass
class Case:
    nodes: list
    #: By name: a `Fed`, or a constant.
    operands: dict
    outputs: list[str]
    opset: int = 21
    #: As a share of each output's range.
    tolerance: float = 1e-5
    #: Whether XNNPACK must do all multiply-adds.
    accelerated: bool = True
    inputs: dict = field(init=False)

    def __post_init__(self):
        self.inputs = {name: x.value for name, x in self.operands.items() if isinstance(x, Fed)}

    def __str__(self):
        return self.nodes[-1].op_type

    def model(self, with_free_dimensions=False):
        inputs = {name: self.operands[name].declared(with_free_dimensions) for name in self.inputs}
        constants = {name: x for name, x in self.operands.items() if name not in inputs}
        model = onnx_model(self.nodes, inputs, self.outputs, constants, self.opset)
        model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
        model.ir_version = 10
        return model

    def load(self, folder, with_free_dimensions=False):
        (path := folder / "model.onnx").write_bytes(self.model(with_free_dimensions).SerializeToString())
        return load(path)


def node(kind, *operands, outputs=1, opset=21, tolerance=1e-5, accelerated=True, **attributes):
    """A model of one node. An operand may be None; `outputs` is a count, or the positions of those that are wanted."""
    names = ["" if x is None else f"x{position}" for position, x in enumerate(operands)]
    wanted = range(outputs) if isinstance(outputs, int) else outputs
    results = [f"y{position}" if position in wanted else "" for position in range(max(wanted) + 1)]
    given = {name: x for name, x in zip(names, operands, strict=True) if name}
    nodes = [helper.make_node(kind, names, results, **attributes)]
    return Case(nodes, given, [*filter(None, results)], opset, tolerance, accelerated)


def microsoft(kind, *operands, **settings):
    return node(kind, *operands, domain=MICROSOFT, **settings)


def compare(model, inputs, want, folder, tolerance, accelerated=True, drivers=DRIVERS):
    """Returns the plan on XNNPACK."""
    (path := folder / "model.onnx").write_bytes(model.SerializeToString())
    executors = {
        driver: load(path, drivers=(*{driver} - {REFERENCE}, REFERENCE), placement="ordered") for driver in drivers
    }
    for executor in executors.values():
        assert_close(executor.run("forward", [*inputs.values()]), want, tolerance)
    plan = executors["xnnpack"].report("forward", [x.shape for x in inputs.values()])
    assert not (accelerated and [step for step in plan if step.macs and step.driver != "xnnpack"])
    return plan


def check(case, folder, want=None):
    """With fixed and with free dimensions, against ONNX Runtime unless the answer is given."""
    want = want or onnx_runtime(case.model())(case.inputs.values())
    rest = case.inputs, want, folder, case.tolerance, case.accelerated
    return compare(case.model(), *rest), compare(case.model(with_free_dimensions=True), *rest, DRIVERS - {REFERENCE})


def check_at_every_level(case, folder):
    """On every driver, with fixed and with free dimensions, against ONNX Runtime."""
    for with_free_dimensions in (False, True):
        assert_answers(folder, case.model(with_free_dimensions), [[*case.inputs.values()]])


def each(*cases):
    return pytest.mark.parametrize("case", cases, ids=str)
