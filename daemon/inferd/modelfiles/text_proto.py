"""Protobuf's text format, read with no schema. The library's own parser would need Triton's, and load protobuf."""

import codecs
import re
from typing import Any

_TOKEN = re.compile(r"""\s+|#[^\n]*|(?P<token>"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[\w.+-]+|.)""")
_CLOSERS = {"{": "}", "<": ">"}
_MAX_DEPTH = 32

#: Every field is taken for a repeated one. Numbers, names and strings are all text.
Message = dict[str, list[Any]]


def parse_text_proto(text: str) -> Message:
    """Raises `ValueError`, which names the line."""
    return _Parser(re.sub(r"\r\n?", "\n", text)).message("", 0)


class _Parser:
    """A recursive-descent parser with one token of lookahead. The empty token marks the end of the text."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._matches = (match for match in _TOKEN.finditer(text) if match["token"])
        self._token = ""
        self._offset = 0
        self._advance()

    def message(self, closer: str, depth: int) -> Message:
        fields: Message = {}
        while not self._skip(closer):
            if not self._token.isidentifier() or depth > _MAX_DEPTH:
                raise self._expected(f"a field's name or {closer}" if closer else "a field's name")
            values = fields.setdefault(self._advance(), [])
            has_colon = self._skip(":")
            if self._skip("["):
                while not self._skip("]"):
                    values.append(self._value(depth))
                    if not self._skip(",") and self._token != "]":
                        raise self._expected("a comma or ]")
            elif has_colon or self._token in _CLOSERS:
                values.append(self._value(depth))
            else:
                raise self._expected("a colon")
            if not self._skip(","):
                self._skip(";")
        return fields

    def _value(self, depth: int) -> Message | str:
        if self._token in _CLOSERS:
            return self.message(_CLOSERS[self._advance()], depth + 1)
        if re.match(r"[\w.+-]", self._token):
            return self._advance()
        parts = []
        while len(self._token) > 1 and self._token[0] in "\"'":
            parts.append(codecs.escape_decode(self._advance()[1:-1].encode())[0])
        if not parts:
            raise self._expected("a value")
        return b"".join(parts).decode(errors="replace")

    def _skip(self, token: str) -> bool:
        if is_there := self._token == token:
            self._advance()
        return is_there

    def _advance(self) -> str:
        passed = self._token
        match = next(self._matches, None)
        self._token = match["token"] if match else ""
        self._offset = match.start() if match else len(self._text)
        return passed

    def _expected(self, what: str) -> ValueError:
        line = self._text.count("\n", 0, self._offset) + 1
        found = f"{self._token!r:.40}" if self._token else "the end"
        return ValueError(f"line {line}: expected {what}, got {found}")
