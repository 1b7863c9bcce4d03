"""A compiler process: one model, at low priority, under a memory and a time limit. A bad file can kill only this."""

import logging
import os
import resource
import signal
from contextlib import suppress
from pathlib import Path

from inferd.files import ModelFiles, ReadError
from inferd.graph import InferdError
from inferd.runtime.channel import Channel
from inferd.runtime.messages import Compile, Compiled, Refused, Unchanged

_logger = logging.getLogger(__name__)


def run_compile_job(channel: Channel) -> None:
    job, _ = channel.receive()
    assert isinstance(job, Compile)
    _limit(job)
    files, may_pass = ModelFiles(Path(os.fsdecode(job.path))), False
    try:
        if job.serving and files.match(job.serving):
            channel.send(Unchanged(files.stamps))
            return
        # Not at the top: the spawner would hold the readers, and every worker with it.
        from inferd.planning.cache import PlanCache
        from inferd.runtime.compiler import Compiler

        cache, compiler = PlanCache(Path(os.fsdecode(job.cache_dir)), job.cache_size), Compiler(files, job.settings)
        if job.earlier:
            (file, preface), is_new = compiler.earlier_plan_file(cache, job.earlier), False
        else:
            file, preface, is_new = compiler.plan_file(cache)
    except InferdError as error:
        reason, may_pass = str(error), isinstance(error, ReadError)
    except MemoryError:
        reason = f"compiling it needs more than {job.memory >> 20} MiB (repository.compile_memory)"
    except Exception as error:
        _logger.exception("%s: the compiler failed", files.path)
        reason = f"internal error in the compiler: {error!r}"
    else:
        channel.send(Compiled(preface.description, preface.sources, files.stamps, not is_new), [file.fileno()])
        return
    channel.send(Refused(reason, files.stamps, may_pass))


def _limit(job: Compile) -> None:
    os.nice(10)
    signal.setitimer(signal.ITIMER_REAL, job.seconds)  # its default action ends the process, also inside a C call
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(
        resource.RLIMIT_DATA, (job.memory if hard == resource.RLIM_INFINITY else min(job.memory, hard), hard)
    )
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
