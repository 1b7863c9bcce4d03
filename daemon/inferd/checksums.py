"""Reads `.sha256` files, as `sha256sum`, BSD's `sha256`, OpenSSL and Windows write them."""

import codecs
import re
from pathlib import PureWindowsPath

_DIGEST = r"(?<![0-9a-f])(?P<digest>[0-9a-f]{64})(?![0-9a-f])"
#: A line is tried as BSD's tagged form first, and then as any line with a digest, which a name may follow.
_LINES = [
    re.compile(form, re.IGNORECASE) for form in (rf"\((?P<name>.+)\) ?= ?{_DIGEST}", rf"{_DIGEST}\s*\*?(?P<name>.*)")
]


def stated_digests(content: bytes, name: str, is_exact: bool = False) -> tuple[set[str], set[str]]:
    """Returns the digests on the lines that name the file, and then all digests.

    A line may have the file in whatever folder, unless `is_exact` is set.
    """
    wanted = _parts(name, is_exact)
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    named = set()
    every = set()
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    for line in text.splitlines():
        if found := next(filter(None, (form.search(line.strip()) for form in _LINES)), None):
            every.add(found["digest"].lower())
            if _parts(found["name"], is_exact) == wanted:
                named.add(found["digest"].lower())
    return named, every


def _parts(name: str, with_folders: bool) -> list[str]:
    parts = [part for part in PureWindowsPath(name).parts if part != ".."]  # This takes either kind of slash.
    return parts if with_folders else parts[-1:]
