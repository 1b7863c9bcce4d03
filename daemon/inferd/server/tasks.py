"""Which models take text or speech. The front works this out to refuse early, and never tokenises or decodes."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from inferd.graph import InferdError
from inferd.modelfiles.task_specs import TaskKind, TaskSpec, kind_of
from inferd.repository.version import Version
from inferd.server.service import Service
from inferd.tasks.requirements import check_installed, configured, languages_of


class TaskModel(NamedTuple):
    """A model that can do its task now."""

    version: Version
    spec: TaskSpec

    @property
    def languages(self) -> list[str]:
        return languages_of(self.spec, self.version.settings.speech)


def task_of(version: Version, kind: TaskKind) -> TaskSpec:
    """Raises `BadRequestError`, which says what is missing, unless the version can do that task."""
    spec = configured(version.name, version.description.task, version.settings.text, kind)
    check_installed(version.name, spec)
    return spec


def models_for(service: Service, kind: TaskKind) -> Iterator[TaskModel]:
    """Gives the models that are served and can do the task, in the order of their names. It waits for no load."""
    for name in sorted(service.catalog.names()):
        with suppress(InferdError):
            version = service.router.find(name).version
            if kind_of(version.description.task) == kind:
                yield TaskModel(version, task_of(version, kind))
