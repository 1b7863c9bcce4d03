"""Finds the whole sentences in a text that arrives in pieces."""

import re

#: A text that goes on for so many characters with no end of a sentence is cut at a space.
_MAX_PENDING = 1000
_STOPS = ".\N{HORIZONTAL ELLIPSIS}\N{DEVANAGARI DANDA}"
_CALLS = "!?\N{ARABIC QUESTION MARK}"
_WIDE_MARKS = "\N{IDEOGRAPHIC FULL STOP}\N{FULLWIDTH EXCLAMATION MARK}\N{FULLWIDTH QUESTION MARK}"
_QUOTES = "\N{RIGHT DOUBLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}\N{LEFT DOUBLE QUOTATION MARK}»«"
_CLOSERS = rf"[\"')\]*{_QUOTES}]{{0,4}}"
#: A voice ends a sentence at each of these too, so the pieces sound as the whole text would.
_END = re.compile(
    rf"[{_STOPS}]{_CLOSERS}\s++(?=(?P<following>\S))|[{_CALLS}]{_CLOSERS}\s|[{_WIDE_MARKS}]"
    rf"|(?<![{_STOPS}\s,;:\"')\]*{_QUOTES}])[^\S\n]*+\n[^\S\n]{{0,80}}\n"
)


class TextStream:
    def __init__(self) -> None:
        #: This much has not been given out.
        self.pending = ""

    def add(self, piece: str) -> str:
        """Gives the sentences that are now whole. Only the next word tells a full stop from an abbreviation's."""
        text = self.pending + piece
        earliest = max(len(text) - _MAX_PENDING, 0)
        ends = [end.end() for end in _END.finditer(text, earliest) if not (end["following"] or "").islower()]
        if ends:
            cut = ends[-1]
        elif earliest:
            cut = text.rfind(" ", earliest) + 1 or len(text)
        else:
            cut = 0
        self.pending = text[cut:]
        return text[:cut]
