"""A model file, compiled and loaded in this process."""

from dataclasses import dataclass
from pathlib import Path

from inferd.config import Config
from inferd.files import ModelFiles
from inferd.graph.model import Signature
from inferd.log import configure_logging
from inferd.runtime.compiler import Compiler
from inferd.runtime.executor import Executor


@dataclass(frozen=True)
class OfflineModel:
    name: str
    executor: Executor
    method: str

    @property
    def signature(self) -> Signature:
        return self.executor.description.methods[self.method]


def load(path: Path, method: str | None, config: Config) -> OfflineModel:
    configure_logging(config.log.level)
    name = _name_of(path.absolute())
    _, executor = Compiler(ModelFiles(path), config.settings_for(name)).compile()
    return OfflineModel(name, executor, executor.description.method(method))


def _name_of(path: Path) -> str:
    """What a daemon would call it, so that its table in the config applies."""
    if path.parent.name.isdecimal():
        return path.parent.parent.name
    return path.parent.name if path.stem.lower() == "model" else path.stem
