"""Logging, to standard error, alike in every process."""

import logging
import os

from inferd.graph.enums import LOG_LEVELS, LogLevel


def configure_logging(level: LogLevel) -> None:
    # The journal adds the time itself.
    time = "" if "JOURNAL_STREAM" in os.environ else "%(asctime)s "
    logging.basicConfig(format=f"{time}%(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S", force=True)
    logging.getLogger("inferd").setLevel(LOG_LEVELS.encode(level))
