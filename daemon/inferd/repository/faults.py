"""Tells a version what a child process's failure means for it."""

import logging
import time

from inferd.errors import ProcessError, WrongAnswerError
from inferd.ipc.child import ChildEndedError
from inferd.planning.verdict import Cause
from inferd.repository.plan import ServedPlan
from inferd.repository.version import Version

_logger = logging.getLogger(__name__)


def died_outside_model(error: Exception) -> bool:
    """Such a death is no plan's fault: a client's picture must not cost other clients their model or its device."""
    return isinstance(error, ChildEndedError) and error.was_outside_model


def blame(version: Version, plan: ServedPlan, error: ProcessError, is_second: bool = False) -> None:
    """Counts a crash on one of its plans against the version, unless a picture or a damaged file explains it."""
    if died_outside_model(error):
        return
    if plan.is_damaged:
        if plan is version.plan:
            version.note_damage()
        return
    was_kill = isinstance(error, ChildEndedError) and error.was_from_outside
    version.note_crash(str(error), time.monotonic(), was_kill, is_second)


def leave_device(version: Version, error: Exception) -> None:
    """Has the version go on without its device plan."""
    if isinstance(error, ChildEndedError):
        cause = Cause.HUNG if error.cause == "hung" else Cause.CRASHED
    else:
        cause = Cause.WRONG if isinstance(error, WrongAnswerError) else Cause.FAILED
    assert version.placement.verdict
    verdict = version.placement.verdict.changed(cause, str(error))
    _logger.warning("%s: version %d is %s", *version.key, verdict)
    version.place(verdict, time.monotonic())
