"""Thread pools, one for each size, shared by all models in a process."""

from functools import cache

from inferd.driver import DriverError
from inferd_xnnpack.runtime.library import library


class ThreadPool:
    """A pthreadpool, in which the calling thread takes part. It lives as long as the process, asleep while idle.

    The program that is about to run or resize sets how many of its threads are used.
    """

    def __init__(self, size: int) -> None:
        self.size = self._active = size
        self.handle = library().c.pthreadpool_create(size) if size > 1 else library().ffi.NULL
        if size > 1 and not self.handle:
            raise DriverError(f"cannot start a pool of {size} threads")

    def use(self, threads: int) -> None:
        """From now on, at most so many threads take part."""
        threads = min(threads, self.size)
        if threads != self._active:
            self._active = library().c.pthreadpool_set_threads_count(self.handle, threads)


@cache
def thread_pool(size: int) -> ThreadPool:
    return ThreadPool(size)
