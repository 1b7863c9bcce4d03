"""`inferd install-service`, and its undoing."""

import os
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import click

from inferd.cli import sandbox
from inferd.cli.service_files import (
    CONFIG,
    NVIDIA_SERVICE,
    OPTIONAL_SOCKETS,
    SERVICE,
    SOCKET,
    UNITS,
    USERS,
    config_text,
    is_unedited,
    system_files,
)
from inferd.config.loading import Source, config_from, parse_file, read_file
from inferd.errors import ConfigError
from inferd.protocols.http.access import Gate
from inferd.protocols.optional import check_optional_protocols

_UNIT_NAMES = [unit.name for unit in (SOCKET, *OPTIONAL_SOCKETS, SERVICE)]


@dataclass(frozen=True)
class Installer:
    """Installs or removes the systemd service.

    Paths are those that the service will see. `root` goes in front of them only where a file is touched.
    """

    root: Path
    is_dry: bool

    def install(self, board: str | None) -> None:
        """Checks everything before it writes anything. Raises `ConfigError`."""
        present = self._content(CONFIG)
        is_kept = present is not None and not (board and is_unedited(present))
        text = config_text(board)
        source = read_file(self._actual(CONFIG), CONFIG.parent) if is_kept else parse_file(text, CONFIG)
        config = config_from([Source("the unit", {"cache": {"dir": str(sandbox.CACHE)}}), source])
        if not config.repository.path:
            raise ConfigError(f"{self._actual(CONFIG)} must set repository.path")
        if self._is_live:
            Gate(config.server)
        check_optional_protocols(config)
        files = system_files(config)
        sockets = [path for path in (SOCKET, *OPTIONAL_SOCKETS) if path in files]
        has_moved = self._content(SOCKET) and any(self._content(path) != files[path].encode() for path in sockets)

        os.umask(0o022)  # The service's user must be able to read what is made.
        if is_kept:
            why = ", which was edited" if board else ""
            self._announce(f"keep {self._actual(CONFIG)}{why}")
        else:
            self._write(CONFIG, text)
        self._make_folder(config.repository.path)
        for path, content in files.items():
            self._write(path, content)
        for path in OPTIONAL_SOCKETS:
            if path not in files and self._content(path) is not None:
                if self._is_live:
                    self._run("systemctl", "stop", path.name)
                self._remove_unless_edited(path)
        if self._is_live:
            self._run("systemd-sysusers", str(USERS))
            self._run("systemctl", "daemon-reload")
        for obstacle in filter(None, (*sandbox.obstacles(config, self.root), sandbox.cache_obstacle(config.cache.dir))):
            click.echo(f"Warning: {obstacle}.", err=True)
        click.echo(f"\n{self._next_step(sockets if has_moved else [])}")

    def uninstall(self) -> None:
        """Models, edited files, the cache and the user stay."""
        if self._is_live and (names := [name for name in _UNIT_NAMES if (UNITS / name).exists()]):
            self._run("systemctl", "stop", *names)
        for link in sorted(self._actual(UNITS).glob("*.wants/*")):
            if link.name in _UNIT_NAMES:
                self._remove(link)
        for path in (SERVICE, SOCKET, *OPTIONAL_SOCKETS, NVIDIA_SERVICE, USERS, CONFIG):
            self._remove_unless_edited(path)
        if not self.is_dry:
            with suppress(OSError):
                self._actual(CONFIG.parent).rmdir()
        if self._is_live:
            self._run("systemctl", "daemon-reload")
        click.echo(f"\nThe models, the user {sandbox.USER} and {self._actual(sandbox.CACHE)} are left as they are.")

    @property
    def _is_live(self) -> bool:
        """Whether the files are those of a running systemd."""
        return self.root == Path("/") and Path("/run/systemd/system").is_dir()

    def _next_step(self, moved: Sequence[Path]) -> str:
        if not self._is_live:
            return "On that system, run: systemd-sysusers && systemctl enable --now inferd"
        if moved:
            units = " ".join(unit.name for unit in moved)
            return f"To listen on the new address, run: systemctl restart {units} inferd"
        return "To start it, run: systemctl enable --now inferd\nAfter an upgrade, run: systemctl restart inferd"

    def _actual(self, path: Path) -> Path:
        return self.root / path.relative_to("/")

    def _content(self, path: Path) -> bytes | None:
        actual = self._actual(path)
        with _reporting("read", actual), suppress(FileNotFoundError):
            return actual.read_bytes()
        return None

    def _write(self, path: Path, text: str) -> None:
        actual = self._actual(path)
        present = self._content(path)
        if present == text.encode():
            self._announce(f"keep {actual}")
        elif present is not None and not is_unedited(present):
            self._announce(f"keep {actual}, which was edited; to have it written again, delete it")
        elif self._announce(f"write {actual}"):
            with _reporting("write", actual):
                actual.parent.mkdir(parents=True, exist_ok=True)
                unfinished = actual.with_name(f".{actual.name}.part")
                with unfinished.open("wb") as file:
                    file.write(text.encode())
                    file.flush()
                    os.fsync(file.fileno())
                unfinished.replace(actual)

    def _make_folder(self, path: Path) -> None:
        actual = self._actual(path)
        with _reporting("make", actual):
            if not actual.is_dir() and self._announce(f"make {actual}"):
                actual.mkdir(parents=True)

    def _remove_unless_edited(self, path: Path) -> None:
        if (content := self._content(path)) is None:
            return
        if is_unedited(content):
            self._remove(self._actual(path))
        else:
            self._announce(f"keep {self._actual(path)}, which was edited")

    def _remove(self, actual: Path) -> None:
        if self._announce(f"remove {actual}"):
            with _reporting("remove", actual):
                actual.unlink()

    def _run(self, *command: str) -> None:
        if self._announce(f"run {shlex.join(command)}"):
            with _reporting("run", command[0]):
                if subprocess.run(command, check=False).returncode:
                    raise ConfigError(f"`{shlex.join(command)}` failed")

    def _announce(self, action: str) -> bool:
        """Prints an action, and returns whether to carry it out."""
        click.echo(f"would {action}" if self.is_dry else action)
        return not self.is_dry


@contextmanager
def _reporting(verb: str, subject: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "; run it as root" if isinstance(error, PermissionError) else ""
        raise ConfigError(f"cannot {verb} {subject}: {error.strerror}{remedy}") from None
