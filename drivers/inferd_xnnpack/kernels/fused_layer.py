"""A layer with the nodes around it that its kernel computes too, and a chain of such layers."""

from dataclasses import dataclass
from functools import cached_property

from inferd.graph import ElementType, Graph, Node, Tensor, ops
from inferd_xnnpack.kernels.activations import Activation
from inferd_xnnpack.lowering.weights import Arithmetic, arithmetic_of


@dataclass(frozen=True)
class FusedLayer:
    """A convolution or a fully connected layer, with the nodes that cost next to nothing in its kernel."""

    head: Node
    #: These are all of the nodes, in their order.
    nodes: tuple[Node, ...]
    input: Tensor
    #: Whether the input is quantised, or holds floats that are integers from -255 to 255.
    has_integer_input: bool = False
    #: Whether the input holds such floats, and no two of them are more than 255 apart.
    has_narrow_input: bool = False
    #: If this is not 0, the layer reads planes, and declines a run in which they hold a NaN or a larger number.
    largest_input: float = 0
    #: Each channel of each image of the input is first multiplied by its gate, as in squeeze-and-excite.
    gate: Tensor | None = None
    #: Each channel of the layer's result is multiplied by its scale.
    scale: Tensor | None = None
    #: Each channel's shift is added after that.
    shift: Tensor | None = None
    #: This function of reals follows.
    activation: Activation | None = None
    #: These nodes follow a quantised layer. They are a function of one byte, and become a table.
    byte_function: tuple[Node, ...] = ()
    #: This node adds the residual: last of all, or just before the activation.
    addition: Node | None = None
    residual: Tensor | None = None

    @property
    def op(self) -> ops.Conv | ops.FullyConnected:
        assert isinstance(self.head.op, ops.Conv | ops.FullyConnected)
        return self.head.op

    @property
    def weights(self) -> Tensor:
        return self.head.inputs[1]

    @property
    def output(self) -> Tensor:
        return self.nodes[-1].output

    @property
    def channels(self) -> int:
        return self.weights.fixed_shape[0]

    @property
    def is_quantized(self) -> bool:
        """Whether the layer takes and gives 8-bit integers. Otherwise both are reals."""
        return self.input.quantization is not None

    @property
    def is_of_reals(self) -> bool:
        """Whether neither its input nor its weights are quantised."""
        return not (self.is_quantized or self.weights.quantization)

    @property
    def real_type(self) -> ElementType:
        """The kernel's reals have this type."""
        return ElementType.FLOAT32 if self.is_quantized else self.input.dtype

    @property
    def gives_halves(self) -> bool:
        """Whether the last node converts the result of a float32 layer to float16."""
        return (self.real_type, self.output.dtype) == (ElementType.FLOAT32, ElementType.FLOAT16)

    @cached_property
    def arithmetic(self) -> Arithmetic:
        return arithmetic_of(self.op, self.head)

    @property
    def is_depthwise(self) -> bool:
        shape = self.weights.fixed_shape
        return isinstance(self.op, ops.Conv) and self.op.groups > 1 and (shape[0], shape[3]) == (self.op.groups, 1)

    @property
    def is_pointwise(self) -> bool:
        return self.op.row_rank(self.weights.shape) == 1

    @cached_property
    def graph(self) -> Graph:
        return Graph.around(self.nodes, [self.output])


@dataclass(frozen=True)
class DepthwiseChain:
    """A depthwise convolution of reals, with the dense one before it, or a pointwise one or a pool after it."""

    producer: FusedLayer | None
    depthwise: FusedLayer
    consumer: FusedLayer | None
    #: This max pool of 2 by 2 pixels takes the place of a consumer.
    pool: Node | None = None

    @property
    def layers(self) -> list[FusedLayer]:
        return [layer for layer in (self.producer, self.depthwise, self.consumer) if layer]

    @cached_property
    def graph(self) -> Graph:
        nodes = [*(node for layer in self.layers for node in layer.nodes), *filter(None, [self.pool])]
        return Graph.around(nodes, nodes[-1].outputs)
