"""What is honoured of a Triton model's configuration: its version policy, its batching and its label files."""

import re
from dataclasses import dataclass, field
from typing import Any

import msgspec

from inferd.config import ModelSettings
from inferd.repository.text_proto import Message, parse_text_proto

#: The model's file says all this itself.
_RESTATED = {"name", "platform", "backend", "data_type", "dims"}
_HONOURED = {
    "version_policy": None,
    "max_batch_size": None,
    "dynamic_batching": {"max_queue_delay_microseconds"},
    "input": set[str](),
    "output": {"label_filename"},
}


@dataclass(frozen=True)
class TritonConfig:
    #: As the keys of a model's table.
    settings: dict[str, Any] = field(default_factory=dict)
    max_batch_size: int = 0
    #: By output.
    label_files: dict[str, str] = field(default_factory=dict)
    ignored: tuple[str, ...] = ()

    @classmethod
    def from_text(cls, content: bytes) -> "TritonConfig":
        """Raises `ValueError`."""
        try:
            return cls._of(parse_text_proto(content.decode("utf-8-sig")))
        except UnicodeDecodeError:
            raise ValueError("it is not UTF-8 text; save it as UTF-8") from None

    @classmethod
    def from_json(cls, document: object) -> "TritonConfig":
        """Raises `ValueError`."""
        return cls._of(_message(_from_json(document), "the configuration"))

    @classmethod
    def _of(cls, config: Message) -> "TritonConfig":
        settings, rows = dict[str, Any](), _number(config, "max_batch_size")
        for policy in config.get("version_policy", ()):
            settings["versions"] = _versions(_message(policy, "version_policy"))
        for batching in config.get("dynamic_batching", ()) if rows else ():
            delay = _number(_message(batching, "dynamic_batching"), "max_queue_delay_microseconds")
            settings |= {"max_batch": rows, "batch_delay": delay / 1e6}
        try:
            msgspec.convert(settings, ModelSettings)
        except msgspec.ValidationError as error:
            raise ValueError(f"a number is out of range: {error}") from None
        outputs = [_message(output, "output") for output in config.get("output", ())]
        files = {
            str(each["name"][0]): str(name)
            for each in outputs
            if each.get("name")
            for name in each.get("label_filename", ())
            if name
        }
        return cls(settings, rows, files, tuple(sorted(_ignored(config))))


def _versions(policy: Message) -> object:
    if "all" in policy:
        return "all"
    for specific in policy.get("specific", ()):
        numbers = _message(specific, "specific").get("versions", ())
        return [_number({"versions": [number]}, "versions") for number in numbers]
    if unknown := policy.keys() - {"latest"}:
        raise ValueError(f"version_policy: expected latest, all or specific, got {min(unknown)!r:.40}")
    return {
        "latest": max([1, *(_number(_message(each, "latest"), "num_versions") for each in policy.get("latest", ()))])
    }


def _ignored(config: Message) -> set[str]:
    names = config.keys() - _HONOURED.keys() - _RESTATED
    for name, honoured in _HONOURED.items():
        for inner in config.get(name, ()) if honoured is not None else ():
            names |= {f"{name}.{key}" for key in _message(inner, name).keys() - (honoured or set()) - _RESTATED}
    return names


def _message(value: object, name: str) -> Message:
    if not isinstance(value, dict):
        raise ValueError(f"{name}: expected fields in braces, got {value!r:.40}")
    return value


def _number(message: Message, name: str) -> int:
    """0 if it is not there."""
    *_, text = message.get(name) or ["0"]
    if not (isinstance(text, str) and re.fullmatch("[0-9]{1,18}", text)):
        raise ValueError(f"{name}: expected a whole number, got {text!r:.40}")
    return int(text)


def _from_json(value: object) -> Message | str:
    """Protobuf's JSON may spell a name in camel case."""
    if not isinstance(value, dict):
        return str(value)
    return {
        re.sub("([A-Z])", r"_\1", name).lower(): [*map(_from_json, inner if isinstance(inner, list) else [inner])]
        for name, inner in value.items()
        if inner is not None
    }
