"""Writes .tflite files through LiteRT's own schema classes, so that the reader's slots are checked against them."""

from dataclasses import dataclass, field, replace

import flatbuffers
import ml_dtypes
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

_OPTIONS = {name.lower().removesuffix("options"): name for name in vars(schema) if name.endswith("Options")}
_SHARED_OPTIONS = {
    "Pool2D": "AVERAGE_POOL_2D L2_POOL_2D MAX_POOL_2D",
    "Reducer": "MEAN REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN REDUCE_PROD SUM",
    "Random": "MULTINOMIAL RANDOM_STANDARD_NORMAL RANDOM_UNIFORM",
    "Conv3D": "CONV_3D_TRANSPOSE",
    "L2Norm": "L2_NORMALIZATION",
    "SequenceRNN": "UNIDIRECTIONAL_SEQUENCE_RNN",
}
_OPTIONS |= {
    name.lower().replace("_", ""): f"{kind}Options" for kind, names in _SHARED_OPTIONS.items() for name in names.split()
}
_BUILTINS = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
_BITS = {"int4": 4, "uint4": 4, "int2": 2}
#: The only versions that LiteRT, or MediaPipe, has of these.
_VERSIONS = dict.fromkeys(
    ("BROADCAST_TO", "Landmarks2TransformMatrix", "TransformLandmarks", "TransformTensorBilinear"), 2
)


def make(kind, **fields):
    table = getattr(schema, f"{kind}T")()
    assert fields.keys() <= vars(table).keys()
    vars(table).update(fields)
    return table


@dataclass(frozen=True, eq=False)
class Spec:
    """A tensor. As an operand it is a constant if it has data, else a variable or an input."""

    dtype: str = "float32"
    shape: tuple = ()
    data: np.ndarray | None = None
    scale: object = None
    zero_point: int = 0
    axis: int = 0
    block: int = 0
    #: What an input is fed: given values, or random ones within bounds.
    values: np.ndarray | None = None
    bounds: tuple | None = None
    #: Its axes that stay fixed when the others are declared free.
    fixed: tuple = ()
    #: Other fields of the schema's table.
    fields: dict = field(default_factory=dict)

    def but(self, **changes):
        return replace(self, **changes)

    @property
    def result(self):
        """An output of the same encoding, whose shape the file does not give."""
        return Spec(self.dtype, scale=self.scale, zero_point=self.zero_point)

    def draw(self, random):
        if self.values is not None:
            return self.values
        if self.dtype == "bool":
            return np.asarray(random.random(self.shape) < 0.5)
        if "int" in self.dtype:
            limits = ml_dtypes.iinfo(self.dtype)
            bounds = self.bounds or ((limits.min, limits.max) if self.scale is not None else (max(limits.min, -9), 9))
            return np.asarray(random.integers(*bounds, self.shape, endpoint=True)).astype(self.dtype)
        values = random.uniform(*self.bounds, self.shape) if self.bounds else random.normal(size=self.shape)
        return np.asarray(values).astype(self.dtype)


def constant(values, dtype=None, **fields):
    """Python's integers are int32, and its other numbers float32."""
    array = np.asarray(values, dtype)
    if dtype is None and not isinstance(values, np.ndarray | np.generic):
        array = array.astype({"b": bool, "i": np.int32, "f": np.float32}[array.dtype.kind])
    return Spec(array.dtype.name, array.shape, array, **fields)


class Net:
    """A subgraph. The first one of a file owns the lists that all of them share."""

    def __init__(self, owner=None):
        self.owner = owner or self
        self.specs, self.operators, self.inputs, self.outputs = [], [], [], []
        self.nets, self.codes, self.signatures, self.metadata = [], [], {}, {}
        self.index = len(self.owner.nets)
        self.owner.nets.append(self)

    def subgraph(self, *inputs):
        """A new one, and its inputs."""
        net = Net(self.owner)
        return net, *map(net.input, inputs)

    def tensor(self, spec):
        """None is an operand that is left out, and anything but a `Spec` is a constant."""
        if spec is None:
            return Index(-1)
        if isinstance(spec, Index):
            return spec
        self.specs.append(spec if isinstance(spec, Spec) else constant(spec))
        return Index(len(self.specs) - 1)

    def input(self, spec):
        self.inputs.append(self.tensor(spec))
        return self.inputs[-1]

    def _operand(self, spec):
        is_input = isinstance(spec, Spec) and spec.data is None and not spec.fields.get("isVariable")
        return self.input(spec) if is_input else self.tensor(spec)

    def add(self, name, /, *operands, out=None, custom=None, intermediates=(), version=None, **options):
        """Without `out`, there is one output, encoded as the first operand is. `custom` is a map, or bytes."""
        inputs = [*map(self._operand, operands)]
        out = self.specs[inputs[0]].result if out is None else out
        outputs = [*map(self.tensor, out if isinstance(out, list) else [out])]
        number = getattr(schema.BuiltinOperator, name if custom is None else "CUSTOM")
        code = make("OperatorCode", builtinCode=number, deprecatedBuiltinCode=min(number, 127))
        code.version, code.customCode = version or _VERSIONS.get(name, 1), None if custom is None else name
        self.owner.codes.append(code)
        operator = make("Operator", opcodeIndex=len(self.owner.codes) - 1, inputs=inputs, outputs=outputs)
        operator.intermediates = [*map(self.tensor, intermediates)]
        if custom is not None:
            operator.customOptions = list(custom if isinstance(custom, bytes) else flexbuffers.Dumps(custom))
        elif kind := _OPTIONS.get(name.lower().replace("_", "")):
            union, slot = ("BuiltinOptions", "") if hasattr(schema.BuiltinOptions, kind) else ("BuiltinOptions2", "2")
            setattr(operator, f"builtinOptions{slot}Type", getattr(getattr(schema, union), kind))
            setattr(operator, f"builtinOptions{slot}", make(kind, **options))
        else:
            assert not options
        self.operators.append(operator)
        return outputs if isinstance(out, list) else outputs[0]

    def returns(self, *outputs, signature=None):
        self.outputs = [*map(self.tensor, outputs)]
        if signature:
            self.owner.signatures[signature] = self
        return self

    @property
    def operator_names(self):
        return [
            f"{code.customCode} (custom)" if code.customCode else _BUILTINS[code.builtinCode] for code in self.codes
        ]

    def model(self, free=False):
        """With `free`, the inputs of the methods have free dimensions."""
        buffers = [make("Buffer")]

        def buffer(data):
            buffers.append(make("Buffer", data=np.frombuffer(data, np.uint8)))
            return len(buffers) - 1

        methods = self.signatures.values() or [self]
        graphs = [net._table(buffer, free and net in methods) for net in self.nets]
        model = make("Model", version=3, operatorCodes=self.codes, subgraphs=graphs, buffers=buffers)
        model.metadata = [make("Metadata", name=name, buffer=buffer(data)) for name, data in self.metadata.items()]
        model.signatureDefs = [
            make(
                "SignatureDef",
                signatureKey=key,
                subgraphIndex=net.index,
                inputs=_map("in", net.inputs),
                outputs=_map("out", net.outputs),
            )
            for key, net in self.signatures.items()
        ]
        return model

    def content(self, free=False):
        return pack(self.model(free))

    def _table(self, buffer, free):
        tensors, extras = [], []
        for index, spec in enumerate(self.specs):
            tensors.append(_tensor(spec, f"t{index}", buffer))
            if free and index in self.inputs:
                tensors[-1].shapeSignature = [size if at in spec.fixed else -1 for at, size in enumerate(spec.shape)]
            if spec.block:
                details = make(
                    "BlockwiseQuantization", scales=len(self.specs) + len(extras), zeroPoints=-1, blockSize=spec.block
                )
                tensors[-1].quantization = make("QuantizationParameters", detailsType=2, details=details)
                extras.append(_tensor(constant(spec.scale, np.float16), f"scales{index}", buffer))
        return make(
            "SubGraph", tensors=tensors + extras, operators=self.operators, inputs=self.inputs, outputs=self.outputs
        )


class Index(int):
    """Of a tensor, where a plain number would be a constant."""


def pack(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _map(prefix, indices):
    return [make("TensorMap", name=f"{prefix}{position}", tensorIndex=at) for position, at in enumerate(indices)]


def _tensor(spec, name, buffer):
    tensor = make("Tensor", **{"name": name, "shape": list(spec.shape), **spec.fields})
    tensor.type = getattr(schema.TensorType, spec.dtype.upper())
    if spec.scale is not None and not spec.block:
        scales = np.ravel(spec.scale).tolist()
        tensor.quantization = make(
            "QuantizationParameters",
            scale=scales,
            zeroPoint=[spec.zero_point] * len(scales),
            quantizedDimension=spec.axis,
        )
    if spec.data is not None and spec.data.size:
        data = spec.data
        if bits := _BITS.get(spec.dtype):
            unpacked = np.unpackbits(data.astype(np.int8).view(np.uint8).reshape(-1, 1), 1, bits, "little")
            data = np.packbits(unpacked, bitorder="little")
        tensor.buffer = buffer(data.tobytes())
    return tensor
