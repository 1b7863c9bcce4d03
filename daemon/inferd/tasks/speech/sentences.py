"""Splits a text into sentences, and spells those as a Piper voice has learnt them: phonemes, with the punctuation."""

import re
import textwrap
import unicodedata
from collections.abc import Callable, Iterator

from inferd.tasks.speech.espeak import MAX_CHARACTERS

#: A run's time and memory grow with its length. A sentence is cut at the first clause that ends past this.
_MAX_PHONEMES = 200
#: A clause of numbers has many phonemes for each character. Past this, it is cut between two words.
_MAX_CLAUSE_PHONEMES = 300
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
    """`spell` gives the phonemes of a clause. Accents come as characters of their own.

    An empty string follows each clause that ends no sentence, so the caller is never kept for long.
    """
    sentence = ""
    for phonemes, is_end in _spelled(text, spell):
        sentence += phonemes and phonemes + " "
        if is_end or len(sentence) > _MAX_PHONEMES:
            yield unicodedata.normalize("NFD", sentence.rstrip())
            sentence = ""
        else:
            yield ""
    yield unicodedata.normalize("NFD", sentence.rstrip())


def _spelled(text: str, spell: Callable[[str], str]) -> Iterator[tuple[str, bool]]:
    """Gives the phonemes of each clause, or of each part of a long one, and whether a sentence ends there."""
    for clause, mark in _clauses(text):
        *parts, last = textwrap.wrap(clause, MAX_CHARACTERS, break_on_hyphens=False) or [""]
        for part in parts:
            yield from ((piece, False) for piece in _pieces(spell(part)))
        phonemes = last and spell(last + mark)
        *pieces, ending = _pieces(phonemes and phonemes.removesuffix(mark) + mark)
        yield from ((piece, False) for piece in pieces)
        yield ending, bool(last) and mark in ".!?"


def _pieces(phonemes: str) -> list[str]:
    return textwrap.wrap(phonemes, _MAX_CLAUSE_PHONEMES) if len(phonemes) > _MAX_CLAUSE_PHONEMES else [phonemes]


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
