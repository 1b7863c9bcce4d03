"""The names of a model's classes, from a file as people save it."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from inferd.errors import SetupError

#: These names stand for a class that is not used.
PLACEHOLDERS = ("???", "n/a")
#: A mark between a number and a name says that the number is an index. A space leaves it open, as in `30 km/h`.
_NUMBERED_LINE = re.compile(r"(?P<number>[0-9]{1,9})(?:(?P<mark>\s*[:;,=]\s*|\t\s*)|\.?\s+)(?P<name>\S.*)")
_MAX_CLASSES = 2**20


@dataclass(frozen=True)
class Labels:
    """The lines of a label file or list. Which class each names is settled once the model's classes are known."""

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
        return len(self.lines if self.is_positional else self._filled())

    @property
    def may_leave_classes_out(self) -> bool:
        """A list with no gaps must name every class, since a line that it lacks may have shifted the rest."""
        numbers = sorted(int(match["number"]) for match in self._numbered_lines())
        return self.is_positional or numbers != list(range(len(numbers)))

    def check(self) -> None:
        """Raises `SetupError` if these can be no model's labels."""
        if self.problem:
            raise SetupError(f"{self.source}: {self.problem}")
        if not self.is_positional and not any(self.lines):
            raise SetupError(f"{self.source}: it has no label")

    def fitted(self, classes: int | None) -> tuple[str, ...]:
        """Gives a name for each class, which is empty if it has none. Raises `SetupError` rather than shift any."""
        self.check()
        numbered = self._numbered(classes, spare=0)
        if not numbered:
            return self._in_order(classes)
        if classes not in (None, len(numbered)) and not self.may_leave_classes_out:
            raise SetupError(f"{self.source} has {len(numbered)} labels, and the model has {classes} classes")
        return _by_index(numbered, classes)

    def listed(self, counts: Collection[int]) -> tuple[tuple[str, ...], bool]:
        """Gives the names in the list's own places, and whether it numbers them. It may have one more at each end.

        The model has one of `counts` classes, or any number if that is empty. The length is not checked.
        """
        self.check()
        if numbered := self._numbered(max(counts, default=None), spare=1):
            return _by_index(numbered, None), True
        if self.is_positional or not counts:
            return self._in_order(None), False
        filled = self._filled()
        return filled if len(filled) in counts or len(filled) - 1 in counts else self.lines, False

    def _filled(self) -> tuple[str, ...]:
        return tuple(line for line in self.lines if line)

    def _in_order(self, classes: int | None) -> tuple[str, ...]:
        if self.is_positional:
            if classes is not None and len(self.lines) > classes:
                raise SetupError(f"{self.source} has {len(self.lines)} lines, and the model has {classes} classes")
            return self.lines + ("",) * ((classes or 0) - len(self.lines))

        filled = self._filled()
        if classes is None and filled and "" in self.lines[self.lines.index(filled[0]) :]:
            raise SetupError(f"{self.source} has blank lines among its labels: remove them, or write ??? for a gap")
        for lines in (filled, self.lines):
            if classes in (None, len(lines)):
                return lines
        raise SetupError(f"{self.source} has {len(filled)} labels, and the model has {classes} classes")

    def _numbered_lines(self) -> list[re.Match[str]]:
        """Gives none unless each line begins with a number that can be told from its name."""
        filled = self._filled()
        matches = [match for line in filled if (match := _NUMBERED_LINE.fullmatch(line))]
        if not self.may_be_numbered or len(matches) < len(filled):
            return []
        # A mark between two digits is part of a name, as in `0,5 l`, unless other lines show that it follows an index.
        separators = {match["mark"] for match in matches if not match["name"][0].isdigit()}
        marks = {match["mark"] for match in matches if match["mark"] and not match["mark"][-1].isspace()}
        return matches if marks <= separators else []

    def _numbered(self, classes: int | None, spare: int) -> dict[int, str] | None:
        """Gives the names by index, or None if the lines are names. The list may have `spare` more at each end."""
        filled = self._filled()
        matches = self._numbered_lines()
        names = {int(match["number"]): match["name"] for match in matches}
        is_marked = all(match["mark"] for match in matches)
        is_one_unit = len(matches) > 1 and len({match["name"].removesuffix("s") for match in matches}) == 1
        if not matches or (is_one_unit and not is_marked):
            return None

        if len(names) < len(matches):
            fault = "gives one number to two labels"
        elif max(names) >= (classes or _MAX_CLASSES) + 2 * spare:
            counted = f"the model's {classes} classes count" if classes else "classes count"
            fault = f"has a label with the number {max(names)}, and {counted} from 0"
        elif min(names) > spare and not is_marked:
            raise SetupError(
                f"{self.source}: the number in {filled[0]!r} may be a class or a part of its name; "
                "put a colon after each that is a class, or else list the names in the model's key 'labels'"
            )
        else:
            return names

        if not is_marked and classes in (None, len(filled), len(self.lines)):
            return None
        raise SetupError(f"{self.source} {fault}")


def _by_index(names: Mapping[int, str], classes: int | None) -> tuple[str, ...]:
    return tuple(names.get(index, "") for index in range(classes or max(names) + 1))


#: The labels of each output by its name. Those under None are for any output.
OutputLabels = Mapping[str | None, Labels]
