"""A method's tensors as clients see them: those of its file, with what `config.pbtxt` says about them."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from inferd.errors import SetupError
from inferd.graph import Array
from inferd.graph.errors import ModelError
from inferd.graph.model import Port, Signature
from inferd.graph.shapes import Shape, compatible
from inferd.modelfiles.triton_config import PortConfig, TritonConfig

#: Triton reports this for a model whose batch it has found by itself.
_DEFAULT_MAX_BATCH_SIZE = 4


@dataclass(frozen=True)
class Reshape:
    """Two shapes of the same elements, whose free dimensions correspond in their order."""

    source: Shape
    target: Shape

    def apply(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape must fit `source`."""
        free = (size for size, declared in zip(shape, self.source, strict=True) if declared is None)
        return tuple(next(free) if size is None else size for size in self.target)


@dataclass(frozen=True)
class Interface:
    """Translates between a request's tensors and the model's. Ports keep their positions."""

    config: TritonConfig
    #: Its ports have the shapes that clients send and get.
    signature: Signature
    #: It is 0 unless the first axis of every tensor is a batch.
    max_batch_size: int
    #: The positions of the outputs that are published, and that a request gets if it names none.
    default_outputs: tuple[int, ...]
    #: The reshapes from a client's shape to the model's, by the input's position.
    input_reshapes: dict[int, Reshape]
    #: The reshapes from the model's shape to a client's, by the output's position.
    output_reshapes: dict[int, Reshape]
    #: What the configuration says and the model's file contradicts. The file counts.
    contradictions: tuple[str, ...]

    @classmethod
    def of(cls, signature: Signature, config: TritonConfig) -> "Interface":
        """Raises `ModelError` if a `reshape` does not fit the model."""
        inputs = _Ports("input", signature.inputs, config.inputs, config)
        outputs = _Ports("output", signature.outputs, config.outputs, config)
        seen = replace(signature, inputs=tuple(inputs.ports), outputs=tuple(outputs.ports))
        contradictions = (*inputs.contradictions, *outputs.contradictions)
        is_selection = config.is_complete and not contradictions
        default_outputs = sorted(outputs.listed) if is_selection else range(len(seen.outputs))
        return cls(
            config=config,
            signature=seen,
            max_batch_size=_max_batch_size(seen, config),
            default_outputs=tuple(default_outputs),
            input_reshapes={at: Reshape(outer, inner) for at, (outer, inner) in inputs.reshaped.items()},
            output_reshapes={at: Reshape(inner, outer) for at, (outer, inner) in outputs.reshaped.items()},
            contradictions=contradictions,
        )

    def outputs_for_client(self, outputs: Sequence[Array]) -> Sequence[Array]:
        if not self.output_reshapes:
            return outputs
        reshaped = list(outputs)
        for position, reshape in self.output_reshapes.items():
            output = outputs[position]
            if not compatible(reshape.source, output.shape):
                raise SetupError(
                    f"output '{self.signature.outputs[position].name}' has the shape {list(output.shape)}, "
                    f"and its reshape in config.pbtxt expects {published(reshape.source)}"
                )
            reshaped[position] = output.reshape(reshape.apply(output.shape))
        return reshaped


class _Ports:
    """The inputs or the outputs of a model, with the configuration applied to them."""

    def __init__(self, role: str, ports: Sequence[Port], entries: Sequence[PortConfig], config: TritonConfig) -> None:
        self.ports = list(ports)
        self.listed: set[int] = set()
        #: For the position of each reshaped port: the shape that clients see, and the one that the model sees.
        self.reshaped: dict[int, tuple[Shape, Shape]] = {}
        self.contradictions: list[str] = []
        # Whether the batch is left out of the shapes is open only where Triton would complete the configuration.
        self._batches: list[Shape]
        if config.max_batch_size:
            self._batches = [(None,)]
        elif config.is_complete:
            self._batches = [()]
        else:
            self._batches = [(), (None,)]
        positions = {port.name: position for position, port in enumerate(ports)}
        for entry in entries:
            if (position := positions.get(entry.name)) is None:
                mismatch: str | None = f"the model has only {list(positions)}"
            else:
                self.listed.add(position)
                mismatch = self._apply(position, ports[position], entry)
            if mismatch:
                text = f"config.pbtxt does not fit the model: {role} {entry.name!r:.80}: {mismatch}"
                if entry.reshape is not None:
                    raise ModelError(text)
                self.contradictions.append(text)

    def _apply(self, position: int, port: Port, entry: PortConfig) -> str | None:
        """Returns why the entry does not fit the port, if it does not."""
        dims = entry.dims
        reshape = entry.reshape
        if dims is None:
            return None
        # Triton has no scalars, and gives one as a tensor whose sizes are all 1.
        if port.shape == () and reshape is None and set(dims) == {1}:
            reshape = ()
        expected = dims if reshape is None else reshape
        batch = next((batch for batch in self._batches if compatible(port.shape, batch + expected)), None)
        if batch is None:
            return f"its shape is {port.published_shape}, not {published(self._batches[0] + expected)}"
        outer = batch + dims
        if reshape is None:
            narrowed = tuple(own if size is None else size for own, size in zip(port.shape, outer, strict=True))
            self.ports[position] = replace(port, shape=narrowed)
        else:
            self.ports[position] = replace(port, shape=outer, max_shape=None, dim_names=("",) * len(outer))
            self.reshaped[position] = outer, batch + reshape
        return None


def _max_batch_size(signature: Signature, config: TritonConfig) -> int:
    if not has_free_first_axes(signature):
        return 0
    if config.max_batch_size or config.is_complete:
        return config.max_batch_size
    # If every input is a vector, its axis holds the values of one example, such as the samples of a sound.
    return _DEFAULT_MAX_BATCH_SIZE if any(len(port.shape) > 1 for port in signature.inputs) else 0


def has_free_first_axes(signature: Signature) -> bool:
    return bool(signature.inputs) and all(port.shape[:1] == (None,) for port in signature.inputs + signature.outputs)


def published(shape: Shape) -> list[int]:
    """Gives the shape as clients see it, with -1 for a free dimension."""
    return [-1 if size is None else size for size in shape]
