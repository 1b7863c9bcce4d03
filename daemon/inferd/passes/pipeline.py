"""Runs the passes in their order. Answers agree at every optimisation level."""

from collections.abc import Sequence

from inferd.graph import Graph, GraphBuilder, Node, OperandError, Tensor, ops
from inferd.graph.builder import Evaluator
from inferd.graph.enums import OPTIMIZATION_LEVELS, OptimizationLevel
from inferd.graph.rewriting import replay
from inferd.passes.activations import fuse_activations
from inferd.passes.attention import recognize_attention
from inferd.passes.channel_affine import fuse_channel_affine
from inferd.passes.complex_pairs import rejoin_complex_pairs
from inferd.passes.constants import fold_constants
from inferd.passes.context import Context, Pass
from inferd.passes.dequantized_operands import absorb_dequantization
from inferd.passes.duplicates import merge_duplicates
from inferd.passes.dynamic_slices import convert_slices_to_gathers
from inferd.passes.flattened_rows import unflatten_rows
from inferd.passes.free_sizes import fold_free_sizes
from inferd.passes.gated_activations import recognize_gated_activations
from inferd.passes.identities import drop_identities
from inferd.passes.input_affine import fuse_input_affine
from inferd.passes.int16_quantization import emulate_int16_quantization
from inferd.passes.layer_norm import recognize_layer_norm
from inferd.passes.log_softmax import recognize_log_softmax
from inferd.passes.neutral_arithmetic import drop_neutral_arithmetic
from inferd.passes.padding import fuse_padding
from inferd.passes.products import normalize_products
from inferd.passes.quantized_results import absorb_quantization
from inferd.passes.redundant_rounding import drop_redundant_rounding
from inferd.passes.reflections import recognize_reflection
from inferd.passes.rms_norm import recognize_rms_norm
from inferd.passes.rotary import recognize_rotary
from inferd.passes.shared_heads import recognize_shared_heads
from inferd.passes.simpler_arithmetic import simplify_arithmetic
from inferd.passes.softmax_guards import recognize_softmax_guards
from inferd.passes.split_parts import rejoin_split_parts
from inferd.passes.squeezes import sink_squeezes
from inferd.passes.transposes import sink_transposes
from inferd.passes.upsampled_parts import convolve_before_upsampling
from inferd.passes.upsampling import convolve_phases

_BASIC = OptimizationLevel.BASIC
_EXTENDED = OptimizationLevel.EXTENDED
_ALL = OptimizationLevel.ALL

#: The passes run in this order, each from the optimisation level beside it on. Every pass also drops dead nodes.
PASSES: tuple[tuple[Pass, OptimizationLevel], ...] = (
    (fold_free_sizes, _BASIC),  # first, since it leaves the others far fewer nodes
    (drop_identities, _BASIC),
    (recognize_reflection, _ALL),  # before folding, which would make a table of its indices
    (absorb_dequantization, _EXTENDED),  # before folding, which would turn quantised weights into floats
    (fold_constants, _BASIC),
    (emulate_int16_quantization, _BASIC),
    (simplify_arithmetic, _BASIC),
    (drop_neutral_arithmetic, _BASIC),
    (merge_duplicates, _BASIC),
    (normalize_products, _BASIC),
    (rejoin_complex_pairs, _EXTENDED),
    (convert_slices_to_gathers, _EXTENDED),
    (drop_identities, _BASIC),
    # These come before the fusions, which would take a pattern's first or last node.
    (recognize_gated_activations, _ALL),
    (recognize_layer_norm, _ALL),
    (recognize_rms_norm, _ALL),
    (recognize_rotary, _ALL),
    (recognize_log_softmax, _ALL),
    (recognize_softmax_guards, _ALL),
    (recognize_attention, _ALL),
    (sink_transposes, _EXTENDED),
    (drop_identities, _EXTENDED),
    (recognize_shared_heads, _ALL),  # once the transposes of the keys have cancelled
    (drop_redundant_rounding, _EXTENDED),
    (fuse_channel_affine, _EXTENDED),
    (unflatten_rows, _EXTENDED),
    (sink_squeezes, _EXTENDED),
    (fuse_padding, _EXTENDED),
    (fuse_input_affine, _EXTENDED),
    (convolve_before_upsampling, _EXTENDED),
    (fuse_activations, _EXTENDED),
    (rejoin_split_parts, _EXTENDED),
    (absorb_quantization, _EXTENDED),
    (sink_transposes, _EXTENDED),  # through the concatenations that have just become quantised
    (convolve_phases, _EXTENDED),
    (drop_identities, _EXTENDED),
    (merge_duplicates, _EXTENDED),
)


def optimize(graph: Graph, level: OptimizationLevel, evaluate: Evaluator) -> Graph:
    for rewrite, lowest in PASSES:
        if OPTIMIZATION_LEVELS.encode(level) >= OPTIMIZATION_LEVELS.encode(lowest):
            graph = run_pass(rewrite, graph, evaluate)
    return graph


def run_pass(rewrite: Pass, graph: Graph, evaluate: Evaluator) -> Graph:
    """Runs one pass on the graph, and on the bodies of its branches and loops."""
    return _rewritten(rewrite, Context(graph, GraphBuilder(evaluate), evaluate), graph.inputs)


def _rewritten(rewrite: Pass, context: Context, inputs: Sequence[Tensor]) -> Graph:
    """Returns the context's graph after the pass. A constant among `inputs` takes the place of the graph's input."""

    def rule(node: Node, operands: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...] | None:
        if not isinstance(node.op, ops.ControlFlow):
            return rewrite(context, node, operands)
        # Captured tensors that have become constant move into the bodies, since drivers need constant weights.
        own = operands[: node.op.first_captured]
        captured = operands[node.op.first_captured :]
        try:
            bodies = [rewritten_body(body, captured) for body in node.bodies]
        except OperandError:  # a body that rejects its constants may never run
            return None
        return context.builder.add_node(node.op, [*own, *(x for x in captured if not x.is_constant)], bodies)

    def rewritten_body(body: Graph, captured: Sequence[Tensor]) -> Graph:
        inner = Context(body, GraphBuilder(context.evaluate), context.evaluate, outer=context)
        return _rewritten(rewrite, inner, _with_constants(body.inputs, captured))

    outputs = replay(context.graph, context.builder, inputs, rule)
    return context.builder.finish([x for x in inputs if not x.is_constant], outputs)


def _with_constants(inputs: Sequence[Tensor], captured: Sequence[Tensor]) -> list[Tensor]:
    first = len(inputs) - len(captured)
    replaced = (new if new.is_constant else old for old, new in zip(inputs[first:], captured, strict=True))
    return [*inputs[:first], *replaced]
