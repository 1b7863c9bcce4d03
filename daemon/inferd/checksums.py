"""Reads `.sha256` files, as `sha256sum`, BSD's `sha256`, OpenSSL and Windows write them."""

import codecs
import re
from pathlib import PureWindowsPath

_DIGEST = r"(?<![0-9a-f])(?P<digest>[0-9a-f]{64})(?![0-9a-f])"
#: A line is tried as BSD's tagged form first, and then as any line with a digest, which a name may follow.
_LINES = [
    re.compile(form, re.IGNORECASE) for form in (rf"\((?P<name>.+)\) ?= ?{_DIGEST}", rf"{_DIGEST}\s*\*?(?P<name>.*)")
]


def stated_digests(content: bytes, name: str) -> tuple[set[str], set[str]]:
    """Returns the digests on the lines that name the file, in whatever folder, and then all digests."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    named = set()
    every = set()
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    for line in text.splitlines():
        if found := next(filter(None, (form.search(line.strip()) for form in _LINES)), None):
            every.add(found["digest"].lower())
            if PureWindowsPath(found["name"]).name == PureWindowsPath(name).name:  # This takes either kind of slash.
                named.add(found["digest"].lower())
    return named, every
