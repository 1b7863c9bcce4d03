"""Splits a text into sentences, and spells those as a Piper voice has learnt them: phonemes, with the punctuation."""

import re
import textwrap
import unicodedata
from collections.abc import Callable, Iterator

from inferd.tasks.speech.espeak import MAX_CHARACTERS

#: A run's time and memory grow with its length. A sentence is cut at the first clause that ends past this.
_MAX_PHONEMES = 200
#: Each mark stands for the one that voices know.
_MARKS = {mark: mark for mark in ".!?,;:"} | {
    "\N{HORIZONTAL ELLIPSIS}": ".",
    "\N{EN DASH}": ";",
    "\N{EM DASH}": ";",
    "\N{DEVANAGARI DANDA}": ".",
    "\N{ARABIC COMMA}": ",",
    "\N{ARABIC QUESTION MARK}": "?",
}
#: No space follows these.
_WIDE_MARKS = {
    "\N{IDEOGRAPHIC FULL STOP}": ".",
    "\N{IDEOGRAPHIC COMMA}": ",",
    "\N{FULLWIDTH COMMA}": ",",
    "\N{FULLWIDTH EXCLAMATION MARK}": "!",
    "\N{FULLWIDTH QUESTION MARK}": "?",
}
_CLOSERS = "\"')]*\N{RIGHT DOUBLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}\N{LEFT DOUBLE QUOTATION MARK}»«"
#: A clause ends at a mark with a space behind it, at a wide mark, or with its paragraph. Of "?!", the first counts.
_CLAUSE_END = re.compile(
    rf"(?P<mark>[{''.join(_MARKS)}])[!?]{{0,8}}[{re.escape(_CLOSERS)}]{{0,4}}(?:\s+|\Z)"
    rf"|(?P<wide>[{''.join(_WIDE_MARKS)}])"
    r"|\n[^\S\n]{0,80}\n"
)


def sentences(text: str, spell: Callable[[str], str]) -> Iterator[str]:
    """`spell` gives the phonemes of a clause. Accents come as characters of their own."""
    sentence = ""
    for clause, mark in _clauses(text):
        parts = textwrap.wrap(clause, MAX_CHARACTERS, break_on_hyphens=False)
        for number, part in enumerate(parts, 1):
            is_last = number == len(parts)
            if phonemes := spell(part + mark if is_last else part):
                sentence += phonemes.removesuffix(mark) + (mark if is_last else "") + " "
            if sentence and ((is_last and mark in ".!?") or len(sentence) > _MAX_PHONEMES):
                yield unicodedata.normalize("NFD", sentence.rstrip())
                sentence = ""
    if sentence:
        yield unicodedata.normalize("NFD", sentence.rstrip())


def _clauses(text: str) -> Iterator[tuple[str, str]]:
    """Gives each clause with its mark, which is empty at the end of a paragraph or of the text."""
    start = 0
    for end in _CLAUSE_END.finditer(text):
        mark = (_MARKS | _WIDE_MARKS).get(end["mark"] or end["wide"], "")
        # A full stop with a small letter behind it ends an abbreviation.
        if not (end["mark"] and mark == "." and text[end.end() : end.end() + 1].islower()):
            yield " ".join(text[start : end.start()].split()), mark
            start = end.end()
    yield " ".join(text[start:].split()), ""
