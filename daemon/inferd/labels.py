"""The names of a model's classes, from a file as people save it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from inferd.errors import SetupError

#: These names stand for a class that is not used.
PLACEHOLDERS = ("???", "n/a")
#: A mark between a number and a name says that the number is an index. A space leaves it open, as in `30 km/h`.
_NUMBERED_LINE = re.compile(r"(?P<number>[0-9]{1,9})(?:(?P<mark>\s*[:;,=]\s*|\t\s*)|\.?\s+)(?P<name>\S.*)")
_MAX_CLASSES = 2**20


class _Numbering:
    """What the lines of a label file say if the number that begins each is a class index. It never changes."""

    def __init__(self, lines: list[re.Match[str]]) -> None:
        self.names = {int(line["number"]): line["name"] for line in lines}
        self.lowest = min(self.names)
        self.highest = max(self.names)
        self.has_duplicates = len(self.names) < len(lines)
        #: Whether each line has a mark, such as a colon, after its number.
        self.is_marked = all(line["mark"] for line in lines)
        #: Whether the lines are amounts of one unit, such as `1 euro` and `2 euros`.
        self.is_one_unit = len(lines) > 1 and len({line["name"].removesuffix("s") for line in lines}) == 1

    @cached_property
    def by_index(self) -> tuple[str, ...]:
        """The names up to the highest number, with an empty one for each gap."""
        return tuple(self.names.get(index, "") for index in range(self.highest + 1))


@dataclass(frozen=True)
class Labels:
    """The lines of a label file or list. Which class each names is settled once the model's classes are known.

    Requests call `fitted` on the event loop, so the lines are parsed only once. The results are cached properties and
    not fields, so they take no part in comparing, hashing or encoding.
    """

    #: Errors call the labels by this name.
    source: str
    #: Blank lines are kept, since they may stand for classes that have no name.
    lines: tuple[str, ...] = ()
    #: This says why the file cannot be used, if it cannot.
    problem: str | None = None
    may_be_numbered: bool = True
    #: By Triton's rule line i names class i, even if it is blank, and classes past the last line have no name.
    is_positional: bool = False

    @classmethod
    def parse(cls, source: str, content: bytes) -> "Labels":
        """Never raises: a file that is not text gives labels with a `problem`."""
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            return cls(source, problem="it is not UTF-8 text; save it as UTF-8")
        return cls(source, tuple(line.strip() for line in re.split(r"\r\n|\r|\n", text.rstrip())))

    @classmethod
    def parse_triton(cls, source: str, content: bytes) -> "Labels":
        """Reads the file that a `label_filename` in Triton's `config.pbtxt` names."""
        return replace(cls.parse(source, content), may_be_numbered=False, is_positional=True)

    @property
    def count(self) -> int:
        """The number of classes that these name, if they leave none out."""
        return len(self.lines if self.is_positional else self._filled)

    @property
    def may_leave_classes_out(self) -> bool:
        """A list with no gaps must name every class, since a line that it lacks may have shifted the rest."""
        if self.is_positional:
            return True
        numbering = self._numbering
        return numbering is not None and (numbering.has_duplicates or numbering.highest >= len(numbering.names))

    def check(self) -> None:
        """Raises `SetupError` if these can be no model's labels."""
        if self.problem:
            raise SetupError(f"{self.source}: {self.problem}")
        if not self.is_positional and not self._filled:
            raise SetupError(f"{self.source}: it has no label")

    def fitted(self, classes: int | None) -> tuple[str, ...]:
        """Gives a name for each class, which is empty if it has none. Raises `SetupError` rather than shift any."""
        self.check()
        numbering = self._fitting_numbering(classes, spare=0)
        if not numbering:
            return self._in_order(classes)
        count = len(numbering.names)
        if classes not in (None, count) and not self.may_leave_classes_out:
            raise SetupError(f"{self.source} has {count} labels, and the model has {classes} classes")
        return self._padded(numbering.by_index, classes)

    def listed(self, counts: Collection[int]) -> tuple[tuple[str, ...], bool]:
        """Gives the names in the list's own places, and whether it numbers them. It may have one more at each end.

        The model has one of `counts` classes, or any number if that is empty. The length is not checked.
        """
        self.check()
        if numbering := self._fitting_numbering(max(counts, default=None), spare=1):
            return numbering.by_index, True
        if self.is_positional or not counts:
            return self._in_order(None), False
        filled = self._filled
        fits_without_blanks = len(filled) in counts or len(filled) - 1 in counts
        return (filled if fits_without_blanks else self.lines), False

    @cached_property
    def _filled(self) -> tuple[str, ...]:
        """The lines that are not blank."""
        return tuple(line for line in self.lines if line)

    @cached_property
    def _has_blanks_after_first_label(self) -> bool:
        return bool(self._filled) and "" in self.lines[self.lines.index(self._filled[0]) :]

    @cached_property
    def _numbering(self) -> _Numbering | None:
        """It is None unless each line begins with a number that can be told from its name."""
        if not self.may_be_numbered:
            return None
        matches = [match for line in self._filled if (match := _NUMBERED_LINE.fullmatch(line))]
        if not matches or len(matches) < len(self._filled):
            return None
        # A mark between two digits is part of a name, as in `0,5 l`, unless other lines show that it follows an index.
        separators = {match["mark"] for match in matches if not match["name"][0].isdigit()}
        marks = {match["mark"] for match in matches if match["mark"] and not match["mark"][-1].isspace()}
        return _Numbering(matches) if marks <= separators else None

    @cached_property
    def _last_padded(self) -> dict[int, tuple[str, ...]]:
        """The latest result of `_padded`, under its class count."""
        return {}

    def _padded(self, names: tuple[str, ...], classes: int | None) -> tuple[str, ...]:
        """Adds an empty name for each class past the last label.

        A request can decide the class count, so only one result is kept, and none that is very long.
        """
        if classes is None or classes <= len(names):
            return names
        if padded := self._last_padded.get(classes):
            return padded
        padded = names + ("",) * (classes - len(names))
        if classes <= _MAX_CLASSES:
            self._last_padded.clear()
            self._last_padded[classes] = padded
        return padded

    def _in_order(self, classes: int | None) -> tuple[str, ...]:
        if self.is_positional:
            if classes is not None and len(self.lines) > classes:
                raise SetupError(f"{self.source} has {len(self.lines)} lines, and the model has {classes} classes")
            return self._padded(self.lines, classes)

        if classes is None and self._has_blanks_after_first_label:
            raise SetupError(f"{self.source} has blank lines among its labels: remove them, or write ??? for a gap")
        for lines in (self._filled, self.lines):
            if classes in (None, len(lines)):
                return lines
        raise SetupError(f"{self.source} has {len(self._filled)} labels, and the model has {classes} classes")

    def _fitting_numbering(self, classes: int | None, spare: int) -> _Numbering | None:
        """Gives None if the lines are names and not numbered. The list may have `spare` more entries at each end."""
        numbering = self._numbering
        if not numbering or (numbering.is_one_unit and not numbering.is_marked):
            return None

        if numbering.has_duplicates:
            fault = "gives one number to two labels"
        elif numbering.highest >= (classes or _MAX_CLASSES) + 2 * spare:
            counted = f"the model's {classes} classes count" if classes else "classes count"
            fault = f"has a label with the number {numbering.highest}, and {counted} from 0"
        elif numbering.lowest > spare and not numbering.is_marked:
            raise SetupError(
                f"{self.source}: the number in {self._filled[0]!r} may be a class or a part of its name; "
                "put a colon after each that is a class, or else list the names in the model's key 'labels'"
            )
        else:
            return numbering

        if not numbering.is_marked and classes in (None, len(self._filled), len(self.lines)):
            return None
        raise SetupError(f"{self.source} {fault}")


#: The labels of each output by its name. Those under None are for any output.
OutputLabels = Mapping[str | None, Labels]
