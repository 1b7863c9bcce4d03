"""Thread pools, one for each size and set of CPUs, shared by all models in a process."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from inferd.driver import DriverError
from inferd_xnnpack.library import library


@contextmanager
def running_on(cpus: frozenset[int]) -> Iterator[None]:
    """Confine the calling thread, and the threads that it starts meanwhile, to these CPUs."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@cache
def thread_pool(threads: int, cpus: frozenset[int]) -> Any:
    """The calling thread is one of the `threads`. The pool lives as long as the process, asleep while idle."""
    if threads == 1:
        return library().ffi.NULL
    with running_on(cpus):
        pool = library().c.pthreadpool_create(threads)
    if not pool:
        raise DriverError(f"cannot start a pool of {threads} threads")
    return pool
