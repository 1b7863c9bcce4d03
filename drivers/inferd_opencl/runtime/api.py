"""PyOpenCL, set up for a daemon, with its errors as ours."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from inferd.driver import DriverError

# PyOpenCL's caches would write below the home directory. Ours is in programs.py.
os.environ["PYOPENCL_NO_CACHE"] = "1"
try:
    import pyopencl as cl
    from pyopencl import invoker
except ImportError as error:
    raise DriverError(f"there is no OpenCL loader: {error}") from None

__all__ = ["cl", "reporting"]

warnings.filterwarnings("ignore", category=cl.CompilerWarning)

# PyOpenCL generates a module for each kernel object, and never frees its source. Equal kernels can share one.
_GENERATOR = "_generate_enqueue_and_set_args_module"
if generate := getattr(invoker, _GENERATOR, None):
    setattr(invoker, _GENERATOR, cache(generate))


@contextmanager
def reporting(action: str) -> Iterator[None]:
    try:
        yield
    except cl.MemoryError as error:
        raise DriverError(f"the device's memory is exhausted: {error}") from None
    except cl.Error as error:
        raise DriverError(f"cannot {action}: {error}") from None
