"""Remembers in the cache which plans were serving, so that they can serve again if a restart finds their files bad."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from inferd.files import Sources
from inferd.planning.cache import digest_of, open_regular, write_atomically
from inferd.scheduling.served import ServedModel


class Served(msgspec.Struct, frozen=True):
    path: bytes
    sources: Sources


_Record = dict[str, dict[int, Served]]


class LastGood:
    """It only names plans by content, so a record that is damaged or another build's finds none."""

    def __init__(self, cache: Path, root: Path) -> None:
        self._path = cache / f"{digest_of(bytes(root))}.served"
        self._saved: _Record = {}
        with suppress(OSError, ValueError, msgspec.DecodeError), open_regular(self._path) as file:
            self._saved = msgspec.msgpack.decode(file.read(), type=_Record)
        #: By name and version: those from before the start that may yet be needed. Their owner removes the others.
        self.earlier: _Record = {name: dict(versions) for name, versions in self._saved.items()}

    def changed_record(self, serving: Iterable[ServedModel]) -> _Record | None:
        """None if there is nothing to write."""
        record = {name: dict(versions) for name, versions in self.earlier.items() if versions}
        for model in serving:
            record.setdefault(model.name, {})[model.version] = Served(bytes(model.path), model.sources)
        return None if record == self._saved else record

    def save(self, record: _Record) -> None:
        """Blocks. A cache that cannot be written has been reported by the compiler."""
        self._saved = record
        with suppress(OSError):
            write_atomically(self._path, lambda file: file.write(msgspec.msgpack.encode(record))).close()
