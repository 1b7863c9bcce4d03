"""Lets code that is about to take much memory say so first. Only in a worker does anybody listen."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

#: It takes a number of bytes, and raises `MemoryError` to refuse them.
Listener = Callable[[int], None]

listener = ContextVar[Listener | None]("listener", default=None)


def reserve_memory(size: int) -> None:
    """Announces that this thread is about to fill so many more bytes. Raises `MemoryError` if it may not.

    NumPy's arrays announce themselves. Nothing has to be said when memory is freed.
    """
    if reserve := listener.get():
        reserve(size)


@contextmanager
def reserved_already() -> Iterator[None]:
    """Meanwhile, this thread announces nothing, and so is refused nothing."""
    token = listener.set(None)
    try:
        yield
    finally:
        listener.reset(token)
