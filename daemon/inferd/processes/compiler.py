"""A compiler process: one model, at low priority, under a memory and a time limit. A bad file can kill only this."""

import logging
import os
import resource
import signal
from pathlib import Path
from typing import BinaryIO

from inferd.files import ModelFiles, ReadError
from inferd.graph import InferdError
from inferd.ipc.channel import Channel
from inferd.ipc.messages import Compile, Compiled, Placed, Refused, Unchanged

_logger = logging.getLogger(__name__)


def run_compile_job(channel: Channel) -> None:
    job, _ = channel.receive()
    assert isinstance(job, Compile)
    _limit(job)
    files = ModelFiles(Path(os.fsdecode(job.path)))
    may_pass = False
    try:
        if job.serving and files.match(job.serving):
            channel.send(Unchanged(files.stamps, files.checksums))
        else:
            reply, plan = _compile(job, files)
            channel.send(reply, [plan.fileno()] if plan else [])
        return
    except InferdError as error:
        reason = str(error)
        may_pass = isinstance(error, ReadError)
    except MemoryError:
        reason = f"compiling it needs more than {job.memory >> 20} MiB (repository.compile_memory)"
    except ConnectionError:  # the front has gone
        raise
    except Exception as error:
        _logger.exception("%s: the compiler failed", files.path)
        reason = f"internal error in the compiler: {error!r}"
    channel.send(Refused(reason, files.stamps, may_pass))


def _compile(job: Compile, files: ModelFiles) -> tuple[Compiled | Placed, BinaryIO | None]:
    # Not at the top: the spawner would hold the readers, and every worker with it.
    from inferd.compiler.compiler import Compiler
    from inferd.compiler.placement_benchmark import PlacementBenchmark
    from inferd.formats.storage import tail_digest

    compiler = Compiler(files, job.settings, cache := job.cache.open())
    if order := job.for_device:
        contest = PlacementBenchmark(compiler, order.topology, order.likely_shapes)
        verdict, plan = contest.plan_file(cache, order.sources, order.may_measure)
        return (Placed(verdict, plan.preface.description), plan.file) if plan else (Placed(verdict, None), None)
    if tuning := job.for_tuning:
        file, preface, is_new = compiler.tuned_plan_file(cache, tuning.sources, tuning.likely_shapes, tuning.room)
    elif job.earlier:
        file, preface, is_new = compiler.earlier_plan_file(cache, job.earlier, job.may_be_tuned)
    else:
        file, preface, is_new = compiler.plan_file(cache, job.may_be_tuned)
    del compiler  # Finding a tail parses the file again, so the graph makes room first.
    tails = {}
    if job.known_digests is not None:
        new = [name for name, digest in preface.sources.items() if digest and digest not in job.known_digests]
        tails = {name: tail_digest(files, name) for name in new}
    return Compiled(preface.description, preface.sources, files.stamps, not is_new, files.checksums, tails), file


def _limit(job: Compile) -> None:
    os.nice(10)
    signal.setitimer(signal.ITIMER_REAL, job.seconds)  # its default action ends the process, also inside a C call
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(
        resource.RLIMIT_DATA, (job.memory if hard == resource.RLIM_INFINITY else min(job.memory, hard), hard)
    )
