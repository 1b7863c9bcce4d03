"""A model file, compiled and loaded in this process."""

from dataclasses import dataclass
from pathlib import Path

from inferd.config import Config
from inferd.files import ModelFiles
from inferd.graph.model import Signature
from inferd.log import configure_logging
from inferd.machine.cpus import confine_process, read_topology
from inferd.planning.cache import PlanCache
from inferd.planning.verdict import Verdict
from inferd.runtime.compiler import Compiler
from inferd.runtime.contest import Contest
from inferd.runtime.executor import Executor


@dataclass(frozen=True)
class OfflineModel:
    name: str
    version: int
    executor: Executor
    method: str
    verdict: Verdict | None

    @property
    def signature(self) -> Signature:
        return self.executor.description.methods[self.method]


def load(path: Path, method: str | None, config: Config, *, may_measure: bool = False) -> OfflineModel:
    """Unless it may measure, it is on a device only if the driver list puts it there."""
    configure_logging(config.log.level)
    name, version = _identify(path.absolute(), config)
    topology, settings = read_topology(config.scheduler.sysfs), config.settings_for(name)
    compiler = Compiler(ModelFiles(path), settings, cache := PlanCache(config.cache.dir, config.cache.max_size))
    executor, verdict = compiler.compile(topology).executor, None
    if executor.description.untried_devices and (may_measure or settings.placement == "ordered"):
        contest = Contest(compiler, topology)
        verdict = contest.remembered(cache, compiler.files.sources)
        if not verdict or verdict.cause.is_in_favour:  # only a daemon can have seen it fail on a real request
            verdict, winner = contest.decide()
            executor = winner.executor if winner else executor
    confine_process(topology.within(executor.description.cpu_limits.cpus)[0])
    return OfflineModel(name, version, executor, executor.description.method(method), verdict)


def _identify(path: Path, config: Config) -> tuple[str, int]:
    """The name and version that a daemon would give it, so that its table in the config applies.

    That depends on which folder above it is served, so a reading that the config has a table for comes first.
    """
    folder = path.parent
    in_folder = [(folder.parent.name, int(folder.name))] if folder.name.isdecimal() else []
    in_folder.append((folder.name, 1))
    readings = in_folder if path.stem.lower() == "model" else [(path.stem, 1), *in_folder]
    return next((reading for reading in readings if reading[0] in config.models), readings[0])
