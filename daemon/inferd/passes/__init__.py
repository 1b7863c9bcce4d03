"""Rewrites from graph to graph. Answers agree at every optimisation level."""

from dataclasses import replace

from inferd.graph import Graph, GraphBuilder
from inferd.graph.builder import Evaluator
from inferd.graph.enums import OPTIMIZATION_LEVELS, OptimizationLevel
from inferd.graph.rewriting import replay
from inferd.passes.activations import fuse_activations
from inferd.passes.channel_affine import fuse_channel_affine
from inferd.passes.constants import fold_constants
from inferd.passes.context import Context, Pass
from inferd.passes.fully_connected import recognize_fully_connected
from inferd.passes.identities import drop_identities
from inferd.passes.transposes import sink_transposes

#: In the order in which they run, each with the lowest level that has it. Every one also drops dead nodes.
PASSES: tuple[tuple[Pass, OptimizationLevel], ...] = (
    (fold_constants, OptimizationLevel.BASIC),
    (drop_identities, OptimizationLevel.BASIC),
    (sink_transposes, OptimizationLevel.ALL),
    (drop_identities, OptimizationLevel.ALL),
    (recognize_fully_connected, OptimizationLevel.BASIC),
    (fuse_channel_affine, OptimizationLevel.EXTENDED),
    (fuse_activations, OptimizationLevel.EXTENDED),
)


def optimize(graph: Graph, level: OptimizationLevel, evaluate: Evaluator) -> Graph:
    for rewrite, lowest in PASSES:
        if OPTIMIZATION_LEVELS.encode(level) >= OPTIMIZATION_LEVELS.encode(lowest):
            graph = run_pass(rewrite, graph, evaluate)
    return graph


def run_pass(rewrite: Pass, graph: Graph, evaluate: Evaluator) -> Graph:
    """On the graph and on the bodies in it."""
    nodes = [
        replace(node, bodies=tuple(run_pass(rewrite, body, evaluate) for body in node.bodies)) if node.bodies else node
        for node in graph.nodes
    ]
    graph = replace(graph, nodes=tuple(nodes))
    context = Context(graph, GraphBuilder(evaluate), evaluate)
    outputs = replay(graph, context.builder, graph.inputs, lambda node, operands: rewrite(context, node, operands))
    return context.builder.finish(graph.inputs, outputs)
