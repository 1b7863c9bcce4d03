"""Logging, to standard error, alike in every process."""

import logging
import math
import os
import syslog
from contextlib import suppress
from typing import Annotated, Literal

import msgspec

from inferd.graph.enums import LOG_LEVELS, LogLevel

_PRIORITIES = {
    logging.CRITICAL: syslog.LOG_CRIT,
    logging.ERROR: syslog.LOG_ERR,
    logging.WARNING: syslog.LOG_WARNING,
    logging.INFO: syslog.LOG_INFO,
}
_MAX_THROTTLED_CHARACTERS = 600


class LogSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The log settings, in the form in which Triton's clients read and change them."""

    log_file: str
    log_info: bool
    log_warning: bool
    log_error: bool
    log_verbose_level: Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
    log_format: Literal["default", "ISO8601"]

    @classmethod
    def of(cls, level: LogLevel) -> "LogSettings":
        min_level = LOG_LEVELS.encode(level)
        return cls(
            log_file="",
            log_info=min_level <= logging.INFO,
            log_warning=min_level <= logging.WARNING,
            log_error=min_level <= logging.ERROR,
            log_verbose_level=int(min_level <= logging.DEBUG),
            log_format="default",
        )

    @property
    def shown(self) -> dict[LogLevel, bool]:
        flags = self.log_verbose_level > 0, self.log_info, self.log_warning, self.log_error, True
        return dict(zip(LogLevel, flags, strict=True))

    @property
    def level(self) -> LogLevel:
        return next(level for level, is_shown in self.shown.items() if is_shown)


class _OneLine(logging.Formatter):
    """Escapes line breaks and control characters in a record's message."""

    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        return printable(super().formatMessage(record))


class _ForJournal(_OneLine):
    """Formats for systemd's journal, which adds the time itself and reads each line's level from its start."""

    def format(self, record: logging.LogRecord) -> str:
        reached = (priority for min_level, priority in _PRIORITIES.items() if record.levelno >= min_level)
        priority = next(reached, syslog.LOG_DEBUG)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).split("\n"))


class ThrottledLog:
    """Warns of what clients can cause at any rate. In each period it logs only a few texts, and each of them once."""

    def __init__(self, logger: logging.Logger, max_lines: int = 5, period: float = 60) -> None:
        self._logger = logger
        self._max_lines = max_lines
        self._period = period
        self._period_end = -math.inf
        self._logged: set[str] = set()
        self._left_out = 0

    def warning(self, text: str, now: float) -> None:
        """`now` is the time in seconds on a monotonic clock."""
        if now >= self._period_end:
            self._period_end = now + self._period
            self._logged.clear()
        text = text[:_MAX_THROTTLED_CHARACTERS]
        if text in self._logged or len(self._logged) == self._max_lines:
            self._left_out += 1
            return
        self._logged.add(text)
        count = f" ({self._left_out} more since the last such line were not logged)" if self._left_out else ""
        self._left_out = 0
        self._logger.warning("%s%s", text, count)


def printable(text: str) -> str:
    """Escapes what is not printable, so that a name from a file or a client cannot forge a line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def configure_logging(level: LogLevel, settings: LogSettings | None = None) -> None:
    settings = settings or LogSettings.of(level)
    handler = logging.StreamHandler()
    style = "%Y-%m-%dT%H:%M:%S%z" if settings.log_format == "ISO8601" else "%Y-%m-%d %H:%M:%S"
    formatter = _ForJournal() if _goes_to_journal() else _OneLine("%(asctime)s %(levelname)s %(message)s", style)
    handler.setFormatter(formatter)
    hidden = {LOG_LEVELS.encode(each) for each, is_shown in settings.shown.items() if not is_shown}
    handler.addFilter(lambda record: record.levelno not in hidden)
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("inferd").setLevel(LOG_LEVELS.encode(level))


def _goes_to_journal() -> bool:
    """The variable alone is not enough, since a shell that runs under systemd passes it on."""
    with suppress(OSError):
        status = os.fstat(2)
        return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"
    return False
