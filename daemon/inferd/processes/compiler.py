"""A compiler process. It fills one order at low priority, under limits of memory and time, and then exits."""

import gc
import logging
import os
import resource
import signal
from itertools import filterfalse
from pathlib import Path
from typing import BinaryIO

from inferd.files import ModelFiles, ReadError, is_side_file
from inferd.graph import InferdError
from inferd.ipc.channel import Channel
from inferd.ipc.messages import Build, Compile, Compiled, Place, Placed, Refused, Restore, Tune, Unchanged
from inferd.machine.memory import PrivateMemory, map_large_blocks

_logger = logging.getLogger(__name__)

#: OpenBLAS maps a buffer of this size at its first product, and uses little of it.
_UNTOUCHED_BYTES = 32 * 2**20


def run_compile_job(channel: Channel) -> None:
    job, _ = channel.receive()
    assert isinstance(job, Compile)
    _limit(job)
    if isinstance(job.order, Build):  # The other orders time runs, which page faults would disturb.
        map_large_blocks()
    files = ModelFiles(Path(os.fsdecode(job.path)))
    is_transient = False
    lacks_memory = False
    try:
        if isinstance(job.order, Build) and job.order.serving and files.match(job.order.serving):
            channel.send(Unchanged(files.stamps, files.checksums))
        else:
            reply, plan = _compile(job, files)
            channel.send(reply, [plan.fileno()] if plan else [])
        return
    except InferdError as error:
        reason = str(error)
        is_transient = isinstance(error, ReadError)
    except MemoryError:
        reason = f"compiling it needs more than {job.memory >> 20} MiB (repository.compile_memory)"
        lacks_memory = True
    except ConnectionError:  # The front has gone.
        raise
    except Exception as error:
        _logger.exception("%s: the compiler failed", files.path)
        reason = f"internal error in the compiler: {error!r}"
    channel.send(Refused(reason, files.stamps, is_transient, lacks_memory))


def _compile(job: Compile, files: ModelFiles) -> tuple[Compiled | Placed, BinaryIO | None]:
    # If these were imported at the top, the spawner would hold the readers, and so would every worker.
    from inferd.compiler.compiler import Compiler
    from inferd.compiler.placement_benchmark import PlacementBenchmark
    from inferd.formats.storage import tail_digest

    cache = job.cache.open()
    compiler = Compiler(files, job.settings, cache, isinstance(job.order, Build | Restore) and job.order.is_compact)
    match order := job.order:
        case Place():
            benchmark = PlacementBenchmark(compiler, order.topology, order.likely_shapes)
            verdict, placed = benchmark.plan_file(cache, order.sources, order.may_measure)
            if not placed:
                return Placed(verdict, None), None
            return Placed(verdict, placed.preface.description), placed.file
        case Tune():
            plan = compiler.tuned_plan_file(cache, order.sources, order.likely_shapes, order.room)
        case Restore():
            plan = compiler.earlier_plan_file(cache, order.sources)
        case Build():
            plan = compiler.plan_file(cache)
    del compiler  # Finding a tail parses the file again, so the graph makes room first.
    gc.collect()
    file, preface, is_new = plan
    tails = {}
    if isinstance(order, Build):
        new = [name for name, digest in preface.sources.items() if digest and digest not in order.known_digests]
        for name in filterfalse(is_side_file, new):
            tails[name] = tail_digest(files, name)
            files.release(name)
    return Compiled(preface.description, preface.sources, files.stamps, not is_new, files.checksums, tails), file


def _limit(job: Compile) -> None:
    os.nice(10)
    # The signal ends the process, also inside a C call. Tuning gives way to requests, so only its own time counts.
    signal.setitimer(signal.ITIMER_PROF if isinstance(job.order, Tune) else signal.ITIMER_REAL, job.seconds)
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = min(job.memory, PrivateMemory().start.mapped + _UNTOUCHED_BYTES + job.reserved)
    resource.setrlimit(resource.RLIMIT_DATA, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard))
