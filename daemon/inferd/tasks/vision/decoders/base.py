"""What every decoder is given, and what it must tell."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from inferd.graph import Array
from inferd.graph.model import BoxUnits, DecoderName, Port, Resize
from inferd.graph.shapes import Shape


class MismatchError(Exception):
    """The outputs are not of a decoder's kind. The text says what was expected of them."""


@dataclass(frozen=True)
class Layout:
    """What is known of a head apart from its shapes."""

    #: The number of classes, if the model's file states it.
    classes: int | None = None
    #: The number of labels, which can tell the axis of the classes. They are checked against the classes later.
    label_count: int | None = None
    #: So many mask coefficients or keypoint values follow the scores of a box. None means that any number may.
    extra_values: int | None = 0
    #: Another output has so many maps that may be prototypes. The names then tell whether a box has coefficients.
    prototypes: int = 0
    #: The width and height of the model's input, from which the number of anchors follows.
    picture_size: tuple[int, int] | None = None
    #: A list of boxes has a column for each box. None means that its declared shape does not tell.
    is_transposed: bool | None = None
    #: The number by which the model reports its first class, and whether the config says so.
    first_class: int = 0
    is_first_class_stated: bool = False
    #: The width of another output that has all scores of each box, perhaps with the background's.
    score_columns: int | None = None


class Boxes(NamedTuple):
    """What a detector found, with one entry for each box."""

    #: Left, top, right and bottom, in the model's units.
    corners: Array
    classes: Array
    scores: Array


class Decoder(ABC):
    """Reads one kind of head. It has no state."""

    name: ClassVar[DecoderName]
    #: What it reads, in the order in which the config lists the outputs.
    roles: ClassVar[tuple[str, ...]] = ("scores",)
    #: Among those outputs, these are the positions of the one that has labels and of the one that has scores.
    labelled_output: ClassVar[int] = 0
    scored_output: ClassVar[int] = 0
    #: Its family is trained on pictures that were resized so.
    resize: ClassVar[Resize] = "stretch"

    def with_declared_shapes(self, declared: Sequence[Shape], layout: Layout) -> Layout:
        """Adds to the layout what the declared shapes say, so that it does not change from one run to the next."""
        return layout

    @abstractmethod
    def count_classes(self, shapes: Sequence[Shape], layout: Layout) -> int | None:
        """Gives None if the number cannot be known. Raises `MismatchError` if no values of the free sizes would fit."""


class Detector(Decoder):
    """Reads a head that gives boxes."""

    #: None means that its exporters differ, so the file or the config must say.
    box_units: ClassVar[BoxUnits | None] = None
    needs_suppression: ClassVar[bool] = False

    @abstractmethod
    def boxes(self, outputs: Sequence[Array], ports: Sequence[Port], layout: Layout, threshold: float) -> Boxes:
        """Takes outputs whose shapes fit, as their ports store them, and gives real values.

        It may leave out boxes whose scores lie from 0 to under the threshold.
        """
