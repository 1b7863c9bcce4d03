"""The names of a model's classes, from a file as people save it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from inferd.errors import SetupError

#: Stand for a class that is not used.
PLACEHOLDERS = ("???", "n/a")
_BACKGROUNDS = (*PLACEHOLDERS, "background", "__background__")
_NUMBERED = re.compile(r"([0-9]{1,9})(?:\s*[:;,=]\s*|\.?\s+)(\S.*)")
_MOST_CLASSES = 2**20


@dataclass(frozen=True)
class Labels:
    #: Where they come from, for errors.
    source: str
    #: With the blank ones.
    lines: tuple[str, ...] = ()
    #: Why the file cannot be used.
    problem: str | None = None
    may_be_numbered: bool = True

    @classmethod
    def parse(cls, source: str, content: bytes) -> "Labels":
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            return cls(source, problem="it is not UTF-8 text; save it as UTF-8")
        return cls(source, tuple(line.strip() for line in re.split(r"\r\n|\r|\n", text.rstrip())))

    def fitted(self, classes: int | None, may_have_background: bool = False) -> tuple[str, ...]:
        """By class, with an empty one for each that has no name. Raises `SetupError` rather than shift any."""
        filled = [line for line in self.lines if line]
        if self.problem or not filled:
            raise SetupError(f"{self.source}: {self.problem or 'it has no label'}")
        if self.may_be_numbered and all(matches := [*map(_NUMBERED.fullmatch, filled)]):
            return self._numbered([(int(match[1]), match[2]) for match in matches if match], classes)
        if classes is None and "" in self.lines[self.lines.index(filled[0]) :]:
            raise SetupError(f"{self.source} has blank lines among its labels: remove them, or write ??? for a gap")
        has_background = may_have_background and filled[0].lower() in _BACKGROUNDS
        for labels in (filled, self.lines, *[filled[1:]] * has_background):
            if classes in (None, len(labels)):
                return tuple(labels)
        raise SetupError(f"{self.source} has {len(filled)} labels, and the model has {classes} classes")

    def _numbered(self, entries: list[tuple[int, str]], classes: int | None) -> tuple[str, ...]:
        by_number = dict(entries)
        if len(by_number) < len(entries):
            raise SetupError(f"{self.source} gives one number to two labels")
        if (last := max(by_number)) >= (classes or _MOST_CLASSES):
            counted = f"the model's {classes} classes count" if classes else "classes count"
            raise SetupError(f"{self.source} has a label with the number {last}, and {counted} from 0")
        return tuple(by_number.get(number, "") for number in range(classes or last + 1))


#: By output, and under None for any.
OutputLabels = Mapping[str | None, Labels]
