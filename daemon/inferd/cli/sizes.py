"""The inputs that `--size`, `--shape` and `--value` ask for."""

import math
import random
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from inferd.errors import ConfigError
from inferd.graph import Array
from inferd.graph.limits import MAX_ELEMENTS
from inferd.graph.model import Port
from inferd.graph.shapes import format_shape
from inferd.runtime.trials import Shapes, is_batch, random_inputs

_SIZES = re.compile(r"(\d{1,18})(?:\.\.(\d{1,18})(?::(\d{1,18}))?)?", re.ASCII)
_MAX_RUNS = 100_000
_MAX_NAMES_SHOWN = 12

#: A size from each range. Equal ranges are one key, so their axes change together.
Choice = dict[range, int]


class SizeFlags(NamedTuple):
    """The values of `--size`, `--shape` and `--value`, each as it was typed: `NAME=...`."""

    sizes: Sequence[str] = ()
    shapes: Sequence[str] = ()
    values: Sequence[str] = ()


class SizedInputs:
    """Invents a model's inputs at the sizes that the flags give.

    Making one raises `ConfigError` unless the flags give every free dimension but the batch, which is otherwise 1.
    """

    def __init__(self, ports: Sequence[Port], flags: SizeFlags) -> None:
        self._ports = ports
        inputs = {port.name: port for port in ports}
        names = [term for port in ports for axis in _free_axes(port) for term in _terms(port, axis)]
        sizes = _assignments("--size", flags.sizes, names, "free dimension")
        self._named = {name: _parse_sizes(f"--size {name}", text) for name, text in sizes.items()}
        shapes = _assignments("--shape", flags.shapes, inputs, "input")
        self._shaped = {name: _parse_shape(inputs[name], text) for name, text in shapes.items()}
        for name, given in self._shaped.items():
            for axis in _free_axes(inputs[name]):
                dimension = inputs[name].dim_names[axis]
                if dimension in sizes and self._named[dimension] != given[axis]:
                    raise ConfigError(f"--size {dimension} and --shape {name} disagree")
                if dimension:
                    self._named.setdefault(dimension, given[axis])
        #: For each axis of each input, the ranges whose sizes add up to that of the axis.
        self._axes = [[self._ranges_of(port, axis) for axis in range(len(port.shape))] for port in ports]
        self._ranges = list(dict.fromkeys(each for axes in self._axes for ranges in axes for each in ranges))
        values = _assignments("--value", flags.values, inputs, "input")
        self._values = {name: [part.strip() for part in text.split(",")] for name, text in values.items()}
        for port, shape in zip(ports, self.shapes(self.largest), strict=True):
            port.check_shape(shape)
            if math.prod(shape) > MAX_ELEMENTS:
                raise ConfigError(f"input '{port.name}': {format_shape(shape)} has more than {MAX_ELEMENTS} elements")

    @property
    def smallest(self) -> Choice:
        return {each: each[0] for each in self._ranges}

    @property
    def middle(self) -> Choice:
        return {each: each[len(each) // 2] for each in self._ranges}

    @property
    def largest(self) -> Choice:
        return {each: each[-1] for each in self._ranges}

    def others(self) -> Iterator[Choice]:
        """Yields every choice but the middle one, each once, and in the same shuffled order at every call."""
        count = math.prod(map(len, self._ranges))
        generator = random.Random(0)
        seen = {tuple(self.middle.values())}
        while len(seen) < min(count, _MAX_RUNS):
            sizes = tuple(map(generator.choice, self._ranges))
            if sizes not in seen:
                seen.add(sizes)
                yield dict(zip(self._ranges, sizes, strict=True))

    def shapes(self, choice: Choice) -> Shapes:
        return [tuple(sum(choice[each] for each in ranges) for ranges in axes) for axes in self._axes]

    def inputs(self, choice: Choice) -> list[Array]:
        """Gives random inputs, but for those whose values are given."""
        invented = random_inputs(self._ports, self.shapes(choice), 0)
        return [
            self._filled(port, x.shape, choice) if port.name in self._values else x
            for port, x in zip(self._ports, invented, strict=True)
        ]

    def _ranges_of(self, port: Port, axis: int) -> list[range]:
        if port.name in self._shaped:
            return [self._shaped[port.name][axis]]
        if (fixed := port.shape[axis]) is not None:
            return [range(fixed, fixed + 1)]
        if port.dim_names[axis] in self._named:
            return [self._named[port.dim_names[axis]]]
        terms = _terms(port, axis)
        missing = [term for term in terms if term not in self._named]
        if terms and not missing:
            return [self._named[term] for term in terms]
        if is_batch(port, axis, self._ports):
            return [range(1, 2)]
        shape = ",".join("N" if dim is None else str(dim) for dim in port.shape)
        flag = f"--size {missing[0]}=N" if missing else f"--shape {port.name}={shape}"
        raise ConfigError(f"axis {axis} of the input '{port.name}' needs a size: give {flag}")

    def _filled(self, port: Port, shape: tuple[int, ...], choice: Choice) -> Array:
        texts = self._values[port.name]
        if len(texts) not in (1, math.prod(shape)):
            raise ConfigError(f"--value {port.name}: {len(texts)} numbers do not fill {format_shape(shape)}")
        parse = float if port.dtype.is_float else int
        try:
            numbers = [choice[self._named[text]] if text in self._named else parse(text) for text in texts]
            return np.resize(np.array(numbers, port.dtype.numpy), shape)
        except (ValueError, OverflowError, KeyError):
            raise ConfigError(
                f"--value {port.name}: expected {port.dtype} numbers or dimensions' names; got {','.join(texts)!r}"
            ) from None


def _free_axes(port: Port) -> list[int]:
    return [axis for axis, dim in enumerate(port.shape) if dim is None]


def _terms(port: Port, axis: int) -> list[str]:
    """Exporters of decoders write names such as `past_sequence_length + sequence_length`."""
    return port.dim_names[axis].split(" + ") if port.dim_names[axis] else []


def _assignments(flag: str, arguments: Sequence[str], names: Collection[str], kind: str) -> dict[str, str]:
    given: dict[str, str] = {}
    for argument in arguments:
        name, is_assigned, text = (part.strip() for part in argument.rpartition("="))
        if not is_assigned:
            raise ConfigError(f"{flag} {argument}: expected a name and '=' before it")
        if name not in names:
            known = list(dict.fromkeys(names))
            shown = ", ".join(known[:_MAX_NAMES_SHOWN])
            if len(known) > _MAX_NAMES_SHOWN:
                shown += ", ..."
            raise ConfigError(f"{flag}: the model has no {kind} named {name!r}; its names are: {shown or 'none'}")
        if name in given:
            raise ConfigError(f"{flag}: {name} is given twice")
        given[name] = text
    return given


def _parse_shape(port: Port, text: str) -> list[range]:
    """A shape may be written as a list, or with an x between the sizes."""
    parts = re.split("[,x]", text.strip("[]()").rstrip(", "))
    shape = [_parse_sizes(f"--shape {port.name}", part) for part in parts if text.strip("[]() ")]
    port.check_shape(tuple(each[0] for each in shape))
    return shape


def _parse_sizes(where: str, text: str) -> range:
    if match := _SIZES.fullmatch(text.strip()):
        low = int(match[1])
        high = int(match[2] or match[1])
        stride = int(match[3] or 1)
        if low <= high and stride:
            return range(low, high + 1, stride)
    raise ConfigError(
        f"{where}: expected a size such as 64, or a rising range such as 5..64 or 32..640:32; got {text!r}"
    )
