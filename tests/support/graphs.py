"""Shorthand for building and running graphs."""

import tempfile

import numpy as np

from inferd.config import ModelSettings
from inferd.graph import ElementType, GraphBuilder, Quantization, Tensor
from inferd.graph.model import Method, Model, Port, Signature
from inferd.graph.validation import validate
from inferd.planning.plan_file import MappedPlan, PlanWriter
from inferd.planning.planner import plan_model
from inferd.registry import evaluate, open_driver
from inferd.runtime.executor import Executor
from support.models import with_cpu_device


def real(*shape, dtype=ElementType.FLOAT32):
    return Tensor(dtype, shape)


def quantized(*shape, scale=0.05, zero_point=3, dtype=ElementType.INT8):
    return Tensor(dtype, shape, Quantization.of(scale, zero_point))


def constant(*shape, seed=0, dtype=np.float32):
    return Tensor.constant(np.random.default_rng(seed).normal(size=shape).astype(dtype))


def integers(*values):
    return Tensor.constant(np.array(values, np.int64))


def build(function, *inputs):
    """The graph of `function(builder, *inputs)`, which returns a tensor or a tuple of them."""
    builder = GraphBuilder(evaluate)
    outputs = function(builder, *inputs)
    graph = builder.finish(inputs, outputs if isinstance(outputs, tuple) else [outputs])
    validate(graph)
    return graph


def labels(graph):
    return [node.op.label for node in graph.nodes]


def random_inputs(graph, seed=1):
    random = np.random.default_rng(seed)
    return [
        np.asarray(
            random.normal(size=x.shape)
            if x.dtype.is_float
            else random.integers(*(x.dtype.limits if x.dtype.is_integer else (0, 1)), x.shape, endpoint=True)
        ).astype(x.dtype.numpy)
        for x in graph.inputs
    ]


def method_of(graph):
    sides = [[Port.of(f"{i}", x) for i, x in enumerate(side)] for side in (graph.inputs, graph.outputs)]
    return Method(Signature(*map(tuple, sides)), graph)


def compile_graph(graph, instances=None, **settings):
    """Plans a graph as it is, on the drivers that the settings list or else on the given instances."""
    settings = ModelSettings(
        **{"drivers": ("xnnpack", "reference"), "strict_slices": True, **with_cpu_device(settings)}
    )
    model = Model("test", {"forward": method_of(graph)})
    instances = instances or {name: open_driver(name, settings.options_map) for name in settings.drivers}
    return plan_model(model, instances, {}, settings), settings


def executor_of(graph, threads=2, **settings):
    return Executor(*compile_graph(graph, **settings), threads)


def stored_executor_of(graph, **settings):
    """After a trip through a plan file, as a worker gets it."""
    model, settings = compile_graph(graph, **settings)
    with tempfile.TemporaryFile() as file:
        PlanWriter(model, "", {}).write(file)
        return Executor(MappedPlan(file.fileno()).model, settings)


def run(graph, inputs, driver="reference", **settings):
    return [np.array(output) for output in executor_of(graph, drivers=(driver,), **settings).run("forward", inputs)]
