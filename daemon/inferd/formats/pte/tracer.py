"""Follows a method's instructions once, and leaves a graph that does what they do."""

from collections.abc import Sequence

from inferd.formats.common import error_context
from inferd.formats.composites.control import add_if
from inferd.formats.flatbuffer import item
from inferd.formats.pte import aten
from inferd.formats.pte.blocks import Block, Branch, Loop
from inferd.formats.pte.memory import Complex, Memory, RuntimeScalar, Uncomputed
from inferd.formats.pte.program import DeclaredTensor, DelegateCall, KernelCall, Move, Program
from inferd.formats.pte.xnn_graph import Delegate
from inferd.graph import ElementType, Encoding, Graph, GraphBuilder, Tensor, ops
from inferd.graph.builder import Size, scalar
from inferd.graph.errors import ModelError, OperandError, UnsupportedError
from inferd.graph.shapes import compatible, format_shape, inverse_permutation, require

_VIEW = "executorch_prim::et_view.default"
_STORE_ROW = "executorch_prim::et_copy_index.tensor"
#: These operators concern memory and not values, so the tracer follows them itself.
MEMORY_OPERATORS = (_VIEW, _STORE_ROW)


def _name(block: Block) -> str:
    """The file has no names for its instructions, so a call goes by what it calls."""
    match block:
        case KernelCall(operator):
            return operator
        case DelegateCall(delegate):
            return f"delegate {delegate}"
    return ""


class Tracer:
    """Lowers the instructions of one method or body in order. It owns its builder and its `Memory` meanwhile."""

    def __init__(
        self,
        program: Program,
        delegates: Sequence[Delegate],
        builder: GraphBuilder,
        memory: Memory,
        iterations: Size | None = None,
    ) -> None:
        self._program = program
        self._delegates = delegates
        self._builder = builder
        self._memory = memory
        #: This is the number of iterations of the loop whose body is traced, if it is one.
        self._iterations = iterations

    def run(self, blocks: Sequence[Block]) -> None:
        for block in blocks:
            with self._builder.naming(_name(block)):
                self._follow(block)

    def _follow(self, block: Block) -> None:
        match block:
            case KernelCall(operator, (base, sizes, view)) if operator == _VIEW:
                ctx = aten.KernelContext(self._builder, [self._program.tensor(view)])
                (result,) = aten.lower("aten::view_copy.out", ctx, [*map(self._memory.argument, (base, sizes))])
                self._memory.alias(view, base, result)
            case KernelCall(operator, (stack, row, index)) if operator == _STORE_ROW:
                self._store_row(stack, self._memory.read(row), self.tensor(index))
            case KernelCall():
                self._call_kernel(block)
            case DelegateCall():
                self._call_delegate(block)
            case Move(source, target):
                self._store(target, self.tensor(source))
            case Branch():
                self._branch(block)
            case Loop():
                self._loop(block)

    def tensor(self, index: int) -> Tensor:
        """Returns a value as a tensor, also if it is a number."""
        value = self._memory.argument(index)
        if isinstance(value, Complex):
            raise UnsupportedError("complex numbers as an output, or as a result of a branch or loop")
        if not isinstance(value, Tensor | RuntimeScalar | int | float):
            raise UnsupportedError(f"{type(value).__name__} as an input, an output or a result")
        return aten.as_tensor(value)

    def _store(self, index: int, result: aten.Result) -> None:
        declared = self._program.value(index)
        if not isinstance(declared, DeclaredTensor):
            if not isinstance(result, Tensor):
                raise ModelError(f"corrupt file: value {index} is not a tensor")
            self._memory.write_scalar(index, self._builder.reshape(result, []))
            return

        def fitted(part: Tensor) -> Tensor:
            # The exporter knew each result's shape, so a difference means that we would compute something else.
            wanted = (None,) * len(declared.sizes) if declared.is_dynamic else declared.sizes
            if not compatible(part.shape, wanted):
                raise OperandError(f"a result is {part}, where the file says {format_shape(declared.sizes)}")
            return self._builder.convert(part, declared.dtype)

        if not isinstance(result, Uncomputed):
            require(isinstance(result, Complex) == declared.is_complex, "of a result and its tensor, one is complex")
            result = result.map(fitted) if isinstance(result, Complex) else fitted(result)
        self._memory.write(index, result)

    def _call_kernel(self, instruction: KernelCall) -> None:
        """Arguments are the operator's own, then its out tensors, then the slot of its return value."""
        name = instruction.operator
        arguments = instruction.arguments
        operator = aten.OPERATORS.get(name)
        if not operator or len(arguments) <= operator.arity:
            raise ModelError(f"corrupt file: {name} is called with {len(arguments)} arguments")
        # With no out tensor, the result goes into the first argument of an in-place operator, or else is returned.
        slots = arguments[operator.arity : -1]
        if not slots:
            slots = arguments[:1] if name.endswith("_") else arguments[-1:]
        targets = [target for slot in slots for target in self._program.members(slot)]
        outputs = [value for value in map(self._program.value, targets) if isinstance(value, DeclaredTensor)]
        # A scan starts by copying into tensors that hold nothing yet.
        skipped = int(name == "aten::copy_" and self._memory.is_blank(arguments[0]))
        values = [None] * skipped + [self._memory.argument(index) for index in arguments[skipped : operator.arity]]
        first = self._program.value(arguments[0])
        ctx = aten.KernelContext(self._builder, outputs, first.dim_order if isinstance(first, DeclaredTensor) else ())
        with error_context(name):
            for position in operator.mutates:
                if self._program.tensor(arguments[position]).is_constant:
                    raise UnsupportedError("a constant to write to")
                targets.append(arguments[position])
            results = aten.lower(name, ctx, values)
            if len(results) != len(targets):
                raise OperandError(f"it has {len(results)} results, and the file expects {len(targets)}")
            for target, result in zip(targets, results, strict=True):
                self._store(target, result)

    def _call_delegate(self, instruction: DelegateCall) -> None:
        """XNNPACK sees tensors in memory order, and a scalar as one element."""
        builder = self._builder

        def fetch(position: int) -> Tensor:
            index = item(instruction.arguments, position, "delegate argument")
            x = builder.transpose(self._memory.read(index), self._program.tensor(index).dim_order)
            return x if x.rank else builder.reshape(x, [1])

        delegate = item(self._delegates, instruction.delegate, "delegate")
        for position, result in delegate.inline(builder, fetch).items():
            index = item(instruction.arguments, position, "delegate argument")
            order = self._program.tensor(index).dim_order
            stored = builder.reinterpret(result, Encoding(result.dtype))
            logical = builder.transpose(stored, inverse_permutation(order)) if order else builder.reshape(stored, [])
            self._store(index, logical)

    def _nested(self, iterations: Size | None) -> "Tracer":
        builder = self._builder.nested()
        return Tracer(self._program, self._delegates, builder, self._memory.nested(builder), iterations)

    def _branch(self, branch: Branch) -> None:
        """Each arm ends by moving its results to the same values."""
        flags = self._builder.convert(self.tensor(branch.condition), ElementType.BOOL)
        condition = self._builder.add(ops.Reduce(ops.Reduction.MIN, tuple(range(flags.rank))), flags)
        targets = list(dict.fromkeys(move.target for arm in branch.arms for move in arm if isinstance(move, Move)))
        tracers = [self._nested(None), self._nested(None)]
        bodies = []
        for tracer, arm in zip(tracers, branch.arms, strict=True):
            # Results are taken where they are moved from: a target's planned memory may hold another result still.
            tracer.run([block for block in arm if not isinstance(block, Move)])
            sources = {move.target: move.source for move in arm if isinstance(move, Move)}
            bodies.append(tracer._builder.finish(None, [tracer.tensor(sources.get(at, at)) for at in targets]))
        self._leave(tracers, targets, add_if(self._builder, condition, bodies))

    def _loop(self, loop: Loop) -> None:
        """Carries the counter, the tensors that the body copies into, and those that it stacks rows in."""
        builder = self._builder
        count = self.tensor(loop.limit)
        iterations: Size = int(count.value) if count.is_constant else count
        start = {loop.counter: self.tensor(loop.counter)}
        shapes = {loop.counter: start[loop.counter].shape}
        for block in loop.body:
            match block:
                case KernelCall("aten::copy_", (target, *_)):
                    start[target] = self.tensor(target)
                    shapes[target] = self._program.tensor(target).shape
                case KernelCall(operator, (stack, row, _)) if operator == _STORE_ROW:
                    declared = self._program.tensor(row)
                    zero = scalar(0, declared.dtype)
                    start[stack] = builder.broadcast(zero, [iterations, *(dim or 1 for dim in declared.shape)])
                    shapes[stack] = (start[stack].shape[0], *declared.shape)

        def should_continue(tracer: Tracer) -> Tensor:
            return tracer._builder.add(ops.Compare(ops.Comparison.LESS), tracer.tensor(loop.counter), count)

        inner = self._nested(iterations)
        carried = [Tensor(tensor.dtype, shapes[index]) for index, tensor in start.items()]
        for index, tensor in zip(start, carried, strict=True):
            inner._store(index, tensor)
        inner.run(loop.body)
        body = inner._builder.finish(None, [should_continue(inner), *map(inner.tensor, start)])
        captured = [tensor for tensor in body.inputs if tensor not in carried]
        body = Graph((Tensor(ElementType.BOOL, ()), *carried, *captured), body.nodes, body.outputs)
        results = builder.add_node(
            ops.While(len(body.outputs)), (should_continue(self), *start.values(), *captured), [body]
        )
        self._leave([inner], list(start), results[1:])

    def _leave(self, bodies: Sequence["Tracer"], targets: Sequence[int], results: Sequence[Tensor]) -> None:
        for body in bodies:
            self._memory.forget_writes_of(body._memory)
        for target, result in zip(targets, results, strict=True):
            self._store(target, result)

    def _store_row(self, stack: int, row: Tensor, index: Tensor) -> None:
        if self._iterations is None:
            raise UnsupportedError(f"{_STORE_ROW} outside a loop")
        builder = self._builder
        # Where rows have free dimensions, the stack starts with a size of 1 there, and takes theirs here.
        rows = builder.broadcast(self._memory.read(stack), [self._iterations, *builder.sizes(row)])
        self._store(stack, builder.add(ops.ScatterNd(wrap_negative=False), rows, builder.reshape(index, [1]), row))
