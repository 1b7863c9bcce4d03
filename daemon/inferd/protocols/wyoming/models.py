"""The speech models as clients see them: what `describe` lists, and which of them answers a request."""

import time
from contextlib import suppress
from typing import Any

from wyoming.info import AsrModel, AsrProgram, Attribution, Info, TtsProgram, TtsVoice, TtsVoiceSpeaker

from inferd import __version__
from inferd.errors import BadRequestError, NotFoundError, SetupError, UnavailableError
from inferd.graph import InferdError
from inferd.log import ThrottledLog
from inferd.modelfiles.task_specs import TaskKind, VoiceSpec, kind_of
from inferd.server.service import Service
from inferd.server.tasks import TaskModel, models_for, task_of
from inferd.tasks.requirements import primary_language

_STILL_LOADING = "the daemon is still loading its models"


def describe(service: Service) -> Info:
    """Home Assistant reads only the first program of each kind, and offers that kind if there is one.

    It keeps what it is told, but asks again after a failure. So no list is better than a part of it.
    """
    if not service.repository.is_ready:
        raise UnavailableError(_STILL_LOADING)
    models = [
        AsrModel(**_artifact(each.version.name), languages=each.languages)
        for each in models_for(service, "transcription")
    ]
    voices = [_voice(each) for each in models_for(service, "speech")]
    program = _artifact("inferd", __version__)
    return Info(
        asr=[AsrProgram(**program, models=models)] if models else [],
        tts=[TtsProgram(**program, voices=voices, supports_synthesize_streaming=True)] if voices else [],
    )


def log_left_out(service: Service, log: ThrottledLog) -> None:
    """Says why `describe` does not list a speech model that is served, since a client has no way to show that."""
    for name in service.catalog.names():
        with suppress(InferdError):
            version = service.router.find(name).version
            if (kind := kind_of(version.description.task)) in ("transcription", "speech"):
                try:
                    task_of(version, kind)
                except SetupError as error:
                    log.warning(f"Wyoming leaves out a model: {error}", time.monotonic())


def choose(service: Service, kind: TaskKind, name: str | None, language: str | None) -> TaskModel:
    """A name decides alone. No error quotes the client, since errors are logged."""
    if name and name in service.catalog.names():
        version = service.router.find(name).version
        return TaskModel(version, task_of(version, kind))
    models = list(models_for(service, kind))
    if not name:
        # Of several that rank alike, `min` and `max` give the first, and the models come in the order of their names.
        if language and (fitting := [each for each in models if _knows(each, language)]):
            return min(fitting, key=lambda each: (not _has_code(each, language), len(each.languages)))
        if models and not language:
            return max(models, key=lambda each: len(each.languages))
    if not service.repository.is_ready:
        raise UnavailableError(_STILL_LOADING)
    if not models:
        raise NotFoundError(f"no model for {kind} is served")
    if name:
        names = ", ".join(each.version.name for each in models)
        raise NotFoundError(f"no model has that name; the models for {kind} are: {names}")
    codes = ", ".join(sorted({code for each in models for code in each.languages}))
    raise NotFoundError(f"no model for {kind} has that language; they have: {codes}")


def check_language(model: TaskModel, language: str | None) -> None:
    if language and not _knows(model, language):
        codes = ", ".join(model.languages)
        raise BadRequestError(f"model '{model.version.name}' does not have that language; it has: {codes}")


def _knows(model: TaskModel, language: str) -> bool:
    return primary_language(language) in map(primary_language, model.languages)


def _has_code(model: TaskModel, language: str) -> bool:
    return _normalized(language) in map(_normalized, model.languages)


def _normalized(code: str) -> str:
    return code.strip().replace("_", "-").lower()


def _voice(model: TaskModel) -> TtsVoice:
    assert isinstance(model.spec, VoiceSpec)
    speakers = [*map(TtsVoiceSpeaker, model.spec.speakers)]
    return TtsVoice(**_artifact(model.version.name), languages=model.languages, speakers=speakers or None)


def _artifact(name: str, version: str | None = None) -> dict[str, Any]:
    """Home Assistant shows a voice's description in the place of its name. A folder does not say who made it."""
    return {
        "name": name,
        "description": name,
        "version": version,
        "installed": True,
        "attribution": Attribution("", ""),
    }
