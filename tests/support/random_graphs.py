"""Makers of random graphs, some of whose dimensions are free."""

import random
from contextlib import suppress

import numpy as np

from inferd.formats.composites.arranging import pad, pad_axis, split, stack, tile
from inferd.formats.composites.control import branch, scan
from inferd.formats.composites.expression import Expr
from inferd.formats.composites.windows import Geometry, convolve
from inferd.graph import ElementType, Encoding, GraphBuilder, OperandError, Quantization, Tensor, ops
from inferd.graph.ops import BinaryFunction, Reduction, UnaryFunction
from inferd.graph.shapes import min_element_count
from inferd.registry import evaluate
from support.graphs import real


class Maker:
    """Each `add_` method extends a graph by one idiom. All values stay small, and no rounding is near a tie."""

    dtype, tolerance = ElementType.FLOAT32, 1e-4
    other_sizes = (0, 1, 1, 2, 3, 5, 7)

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.builder, self.pick = GraphBuilder(evaluate), self.random.choice
        self.sizes = [self.pick([1, 2, 3, 4]) for _ in range(self.pick([2, 3, 4, 4]))]
        shapes = ([None if self.random.random() < 0.3 else size for size in self.sizes] for _ in range(2))
        self.inputs = [real(*shape, dtype=self.dtype) for shape in shapes]
        self.made = [Expr(self.builder, x) for x in self.inputs]

    def graph(self):
        self.extend(self.idioms(), 4, 24)
        return self.builder.finish(self.inputs, [x.tensor for x in (self.made[-1], self.pick(self.made))])

    def idioms(self):
        return [getattr(self, name) for name in dir(self) if name.startswith("add_")]

    def extend(self, idioms, min_count, max_count):
        for _ in range(self.random.randint(min_count, max_count)):
            with suppress(OperandError, IndexError):
                result = self.pick(idioms)(self.made[-1] if self.random.random() < 0.75 else self.pick(self.made))
                result = result if isinstance(result, Expr) else Expr(self.builder, result)
                if min_element_count([size or 4 for size in result.tensor.shape]) < 2000:
                    self.made.append(result)

    def constant(self, *shape):
        return Tensor.constant(self.numbers.uniform(-1, 1, shape).astype(self.dtype.numpy))

    def weights(self, *shape):
        if self.pick([True, False]):
            return self.constant(*shape)
        stored, scales = self.numbers.integers(-127, 127, shape, np.int8), self.numbers.uniform(0.004, 0.008, shape[0])
        return self.builder.convert(Tensor.constant(stored, Quantization.of(scales, axis=0)), self.dtype)

    def axis(self, x):
        return self.pick(range(x.tensor.rank))

    def add_transpose(self, x):
        return x.transpose(self.random.sample(range(x.tensor.rank), x.tensor.rank))

    def add_unary(self, x):
        return x.apply(UnaryFunction(self.pick(["tanh", "abs", "negate", "sin", "hard_swish", "gelu"])))

    def add_clamp(self, x):
        return x.add(ops.Clamp(self.pick([(0.0, np.inf), (-0.5, 0.7), (0.2, 6.0)])))

    def add_binary(self, x):
        return x.combine(BinaryFunction(self.pick(["add", "subtract", "maximum", "minimum"])), self.pick(self.made))

    def add_gate(self, x):
        mean = x.reduce(Reduction.MEAN, [self.axis(x)], keep_dims=self.pick([True, False]))
        return x * mean.apply(UnaryFunction.TANH)

    def add_affine(self, x):
        shape = [self.pick([1, size or 1]) for size in x.tensor.shape[self.axis(x) :]]
        term = Expr(self.builder, self.constant(*self.pick([shape, shape[-1:], [], [1, *shape]])))
        return self.pick([x + term, x - term, term - x, term * x, x / (term + 2)])

    def add_power(self, x):
        return (x.apply(UnaryFunction.TANH) + 2) ** self.pick([1, 2, 3, -1, 0.5, -0.5]) * 0.2

    def add_reduction(self, x):
        axes = {self.axis(x), self.axis(x)}
        return x.reduce(self.pick([Reduction.MEAN, Reduction.MAX, Reduction.MIN]), axes, self.pick([True, False]))

    def add_softmax(self, x):
        return x.add(self.pick([ops.Softmax, ops.LogSoftmax])(self.axis(x)))

    def add_slice(self, x):
        start, stop, step = self.pick([(0, 99, 1), (0, 2, 1), (-2, 99, 1), (0, 99, 2), (-1, -99, -1), (-3, 99, 2)])
        return self.builder.slice(x.tensor, self.axis(x), start, stop, step)

    def add_gather(self, x):
        return x.take(self.axis(x), self.pick([0, -1, Expr(self.builder, self.builder.pack([-1, 0]))]))

    def add_pad(self, x):
        before, after = ([self.pick([0, 0, 1, 2]) for _ in x.tensor.shape] for _ in range(2))
        return pad(self.builder, x.tensor, before, after, self.pick([0, 0, 0.5]), self.pick([*ops.PadMode]))

    def add_join(self, x):
        if self.pick([True, False]):
            return stack(self.builder, [x.tensor, (-x).tensor], self.axis(x))
        return x.add(ops.Concat(self.axis(x)), self.pick(self.made))

    def add_split(self, x):
        axis = self.axis(x)
        return split(
            self.builder, x.tensor, axis, [1, (Expr(self.builder, self.builder.size(x.tensor, axis)) - 1).size]
        )[0]

    def add_tile(self, x):
        return tile(self.builder, x.tensor, [self.pick([1, 1, 2]) for _ in x.tensor.shape])

    def add_reshape(self, x):
        sizes, axis = self.builder.sizes(x.tensor), self.axis(x)
        return x.reshape(self.pick([sizes[::-1], [*sizes[:axis], -1], [-1, *sizes[axis:]], [*sizes, 1], [1, *sizes]]))

    def add_shape_of_another(self, x):
        shape = self.pick(self.made).add(ops.ShapeOf())
        return x.add(self.pick([ops.Broadcast(), ops.Reshape()]), shape)

    def add_product(self, x):
        if self.pick([True, False]):
            weights = self.builder.transpose(self.weights(self.pick([1, 3]), x.tensor.shape[-1] or 2), (1, 0))
            return x.add(ops.Matmul(), weights)
        last = x.tensor.rank - 1
        scores = x.add(ops.Matmul(), x.transpose([*range(last - 1), last, last - 1])) * 0.1
        return scores.add(ops.Softmax(last)).add(ops.Matmul(), x)

    def add_window(self, x):
        x = x.unsqueeze(*range(4 - x.tensor.rank))
        is_nchw, channels = self.pick([True, False]), self.pick([1, 3])
        if self.pick([True, False]):
            x = Expr(
                self.builder,
                pad(self.builder, x.tensor, *([0, 0, 1, 1], [0, 0, 0, 1]) if is_nchw else [[0, 1, 1, 0]] * 2),
            )
        x = x.transpose((0, 2, 3, 1)) if is_nchw else x
        window = ops.Window(self.pick([(1, 1), (2, 1)]), fit=self.pick([ops.Fit.SAME, ops.Fit.FLOOR]))
        weights = self.weights(channels, self.pick([1, 2]), self.pick([1, 2]), x.tensor.shape[-1] or 2)
        op, *others = self.pick(
            [
                (ops.Conv(window), weights),
                (ops.Conv(window), weights, self.constant(channels)),
                (self.pick([ops.MaxPool, ops.AveragePool])((2, 1), window),),
                (ops.Resize(self.pick([*ops.Interpolation]), ops.Sampling.ASYMMETRIC), self.builder.pack([4, 3])),
            ]
        )
        return x.add(op, *others).transpose((0, 3, 1, 2) if is_nchw else (0, 1, 2, 3))

    def add_quantization(self, x):
        """Quantises an input, perhaps moved about, since only inputs are certain to be rounded alike."""
        x, dtype = self.pick(self.made[:2]), self.pick([ElementType.INT8, ElementType.UINT8, ElementType.INT16])
        moved = self.pick([self.add_transpose, self.add_reshape, lambda x: x])(x)
        stored = self.builder.convert(moved.tensor, Encoding(dtype, Quantization.of(1 / 64, 70)))
        return self.builder.convert(stored, self.dtype)

    def add_control_flow(self, x):
        weights = (Expr(self.builder, self.constant(1100)) * 2).take(0, 7)
        if self.pick([True, False]):
            is_long = Expr(self.builder, self.builder.size(x.tensor, self.axis(x))) > 2
            arms = (lambda b: [(Expr(b, x.tensor) * weights).tensor], lambda b: [x.tensor])
            return branch(self.builder, is_long.tensor, *arms)[0]

        def iteration(builder, values):
            return [(Expr(builder, values[0]) * weights + values[1]).apply(UnaryFunction.TANH).tensor] * 2

        return self.pick(scan(self.builder, [x.take(0, 0).tensor], [x.tensor], iteration))


class SizesMaker(Maker):
    """Makes graphs with the arithmetic on free sizes that exporters write, and with 1-D networks."""

    def __init__(self, seed):
        super().__init__(seed)
        self.sizes = [self.pick([1, 2, 3, 4]) for _ in range(3)]
        shapes = (
            [
                None if self.random.random() < share else size
                for share, size in zip((0.6, 0.2, 0.8), self.sizes, strict=True)
            ]
            for _ in range(2)
        )
        self.inputs = [real(*shape) for shape in shapes]
        self.made = [Expr(self.builder, x) for x in self.inputs]

    def idioms(self):
        own = [getattr(self, name) for name in vars(SizesMaker) if name.startswith("add_")]
        shared = [self.add_transpose, self.add_binary, self.add_reshape, self.add_slice, self.add_pad, self.add_join]
        return own + shared + [self.add_shape_of_another, self.add_clamp, self.add_gate] + [self.add_line_layer] * 3

    def some_size(self):
        """Returns a size that a tensor has, or one that follows from two of those."""
        a, b = (
            Expr(self.builder, self.builder.size(x.tensor, self.axis(x))) for x in self.random.choices(self.made, k=2)
        )
        formulas = [
            lambda: a,
            lambda: a - 1,
            lambda: 2 * a - 1,
            lambda: (a + b) // 2,
            lambda: a.minimum(b),
            lambda: (a - 2).maximum(0) + (a - 2).minimum(0),
            lambda: b.where(a.equal(0), a),
            lambda: (a * b) // b,
            lambda: (a.to(ElementType.FLOAT32) * 0.7).to(ElementType.INT64),
            lambda: a.checked(b > 1, "it is too short"),
        ]
        return self.pick(formulas)()

    def add_computed_slice(self, x):
        start, stop = self.pick([0, 0, 1, self.some_size().size]), self.pick([2**63 - 1, self.some_size().size])
        return self.builder.slice(x.tensor, self.axis(x), start, stop)

    def add_computed_pad(self, x):
        amount = self.some_size().minimum(3).size
        return pad_axis(self.builder, x.tensor, self.axis(x), *self.pick([(0, amount), (amount, amount)]))

    def add_range(self, x):
        length = self.pick([self.some_size(), Expr(self.builder, self.builder.size(x.tensor, -1))])
        return x + Expr(self.builder, 0).add(ops.Range(), length, 1).to(self.dtype) * 0.1

    def add_filled_like(self, x):
        shape = self.pick([x, x, self.pick(self.made)]).add(ops.ShapeOf())
        zeros = Expr(self.builder, self.builder.scalar(0, self.dtype)).add(ops.Broadcast(), shape)
        return self.pick([x + zeros, zeros - x, x * (-zeros).apply(UnaryFunction.EXP), x * 1, x - 0])

    def add_regrouping(self, x):
        """Merges or splits axes between two transposes."""
        x = self.add_transpose(x)
        sizes, axis = self.builder.sizes(x.tensor), self.axis(x)
        merged = [*sizes[:axis], self.builder.product(sizes[axis : axis + 2]), *sizes[axis + 2 :]]
        parted = [*sizes[:axis], *self.pick([(2, -1), (1, sizes[axis]), (sizes[axis], 1)]), *sizes[axis + 1 :]]
        return self.add_transpose(x.reshape(self.pick([merged, parted])))

    def add_scaling(self, x):
        curve = x.apply(UnaryFunction.HARD_SWISH) * self.pick([0.5, -0.7])
        return self.pick([curve, curve + 0.3, (x / self.pick([3, -3])).add(ops.Unary(UnaryFunction.LEAKY_RELU, 0.1))])

    def add_line_layer(self, x):
        channels, taps = x.tensor.shape[1] or 2, self.pick([1, 2, 3])
        margin = self.pick([0, taps // 2])
        geometry = Geometry([self.pick([1, 1, 2])], [1], [margin], [margin])
        weights, bias = self.constant(channels, taps, channels), self.pick([None, self.constant(channels)])
        rows = self.pick([x, self.add_scaling(x)]).transpose((0, 2, 1)).tensor
        result = convolve(self.builder, rows, weights, bias, geometry, 1, self.pick([None, None, [0]]))
        return Expr(self.builder, result).transpose((0, 2, 1)) * 0.5


class HalfMaker(Maker):
    dtype, tolerance = ElementType.FLOAT16, 0.03


class QdqMaker(Maker):
    """Puts only a few idioms between two quantisations, so that answers are at most one quantised level apart."""

    tolerance = 0.031
    other_sizes = (1, 2, 3, 5, 7)  # the mean of nothing is NaN, which cannot be quantised

    def graph(self):
        self.made = [*map(self.qdq, self.made)]
        layers = [self.add_window, self.add_product, self.add_clamp]
        self.extend([idiom for idiom in self.idioms() if idiom != self.add_quantization] + layers * 2, 1, 4)
        return self.builder.finish(self.inputs, [self.qdq(self.made[-1]).tensor])

    def qdq(self, x):
        own = Quantization.of(self.random.uniform(0.005, 0.03), self.random.randint(0, 127))
        dtype = self.pick([ElementType.INT8, ElementType.UINT8] * 3 + [ElementType.INT16])
        stored = self.builder.convert(x.tensor, Encoding(dtype, self.pick([own, Quantization.of(0.0123, 100)])))
        return Expr(self.builder, stored).to(ElementType.FLOAT32)
