"""Triton's model configuration. A key that changes an answer or a shape is honoured or refused, never ignored."""

import math
import re
from pathlib import PurePath
from typing import Any

import msgspec

from inferd.config import ModelSettings, StateOutput, StateTable
from inferd.graph.limits import MAX_RANK
from inferd.graph.shapes import Shape, compatible
from inferd.modelfiles.text_proto import Message, parse_text_proto

#: These need no mention in the log. A key with a dot is one inside the message before the dot.
_HONOURED = {
    *("name", "platform", "backend", "default_model_filename", "version_policy", "max_batch_size", "parameters"),
    "dynamic_batching.max_queue_delay_microseconds",
    "sequence_batching.state",
    *(f"input.{key}" for key in ("name", "data_type", "dims", "reshape", "format")),
    *(f"output.{key}" for key in ("name", "data_type", "dims", "reshape", "label_filename")),
}
#: With one of these set, Triton would answer otherwise than the model's file does.
_REFUSED = {
    "ensemble_scheduling",
    "batch_input",
    "batch_output",
    "model_operations",
    "model_repository_agents",
    "model_transaction_policy.decoupled",
    *(f"sequence_batching.{key}" for key in ("control_input", "iterative_sequence")),
    *(f"input.{key}" for key in ("allow_ragged_batch", "is_shape_tensor", "is_non_linear_format_io")),
    *(f"output.{key}" for key in ("is_shape_tensor", "is_non_linear_format_io")),
}
_NESTED = {key.partition(".")[0] for key in _HONOURED | _REFUSED if "." in key}
#: These backends only run a model's file. Others, such as `python` and `dali`, run a program around it.
_ENGINES = re.compile("onnx|tflite|litert|executorch|openvino|tensorrt(?!_?llm)|tensorflow|pytorch|inferd")
_FORMATS = ("FORMAT_NONE", "FORMAT_NHWC", "FORMAT_NCHW")
_FALSE = ("false", "False", "f", "0", "")


class PortConfig(msgspec.Struct, frozen=True):
    """An input or an output. Its shapes leave out the batch, if the model has one."""

    name: str
    #: The shape that clients see.
    dims: Shape | None = None
    #: The shape that the model sees, if that is another.
    reshape: Shape | None = None
    format: str | None = None
    label_filename: str | None = None


class TritonConfig(msgspec.Struct, frozen=True):
    """What is honoured of a `config.pbtxt`. The default is that of a model which has none."""

    #: The keys that it adds to the model's table in the daemon's config.
    settings: dict[str, Any] = {}
    max_batch_size: int = 0
    model_filename: str | None = None
    inputs: tuple[PortConfig, ...] = ()
    outputs: tuple[PortConfig, ...] = ()
    parameters: dict[str, str] = {}
    ignored: tuple[str, ...] = ()
    #: It is not among the settings, which apply at once, since it takes over together with its model.
    state: StateTable = {}

    @classmethod
    def from_text(cls, content: bytes) -> "TritonConfig":
        """Raises `ValueError`."""
        try:
            return _read(parse_text_proto(content.decode("utf-8-sig")))
        except UnicodeDecodeError:
            raise ValueError("it is not UTF-8 text; save it as UTF-8") from None

    @classmethod
    def from_json(cls, document: object) -> "TritonConfig":
        """Raises `ValueError`."""
        return _read(_message(_from_json(document), "the configuration"))

    @property
    def is_complete(self) -> bool:
        """Whether Triton takes it as it is. If not, Triton completes it from the model's file."""
        return bool(self.inputs and self.outputs)

    def completed(self, settings: ModelSettings) -> ModelSettings:
        """The settings that a model is compiled with beside this file. The daemon's config ranks above it."""
        if self.state and settings.state is None:
            return msgspec.structs.replace(settings, state=self.state)
        return settings


def _read(config: Message) -> TritonConfig:
    keys = _keys(config)
    _refuse_unsupported(config, keys)
    max_batch_size = _number(config, "max_batch_size")
    return TritonConfig(
        settings=_settings(config, max_batch_size),
        max_batch_size=max_batch_size,
        model_filename=_model_filename(config),
        inputs=_ports(config, "input"),
        outputs=_ports(config, "output"),
        parameters=_parameters(config),
        ignored=tuple(sorted(keys - _HONOURED)),
        state=_state(config, max_batch_size),
    )


def _keys(config: Message) -> set[str]:
    """Gives the keys that are set. A configuration that Triton has printed also has the others, with empty values."""

    def set_in(message: Message) -> list[str]:
        return [key for key, values in message.items() if any(value and value not in _FALSE for value in values)]

    keys = set(set_in(config)) - _NESTED
    for outer in _NESTED:
        for message in _messages(config, outer):
            keys.update(f"{outer}.{key}" for key in set_in(message))
    return keys


def _refuse_unsupported(config: Message, keys: set[str]) -> None:
    unsupported = sorted(keys & _REFUSED)
    for key in ("platform", "backend"):
        if (engine := _text(config, key)) and not _ENGINES.search(engine):
            unsupported.append(f"the {key} {engine!r:.40}")
    if (runtime := _text(config, "runtime")).endswith(".py"):
        unsupported.append(f"the runtime {runtime!r:.40}")
    if unsupported:
        raise ValueError(f"unsupported, and Triton's answers would depend on it: {', '.join(unsupported)}")


def _settings(config: Message, max_batch_size: int) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for policy in _messages(config, "version_policy"):
        settings["versions"] = _versions(policy)
    for batching in _messages(config, "dynamic_batching") if max_batch_size else ():
        settings["max_batch"] = max_batch_size
        settings["batch_delay"] = _number(batching, "max_queue_delay_microseconds") / 1e6
    try:
        msgspec.convert(settings, ModelSettings)
    except msgspec.ValidationError as error:
        raise ValueError(f"a number is out of range: {error}") from None
    return settings


def _state(config: Message, max_batch_size: int) -> StateTable:
    published = {_text(output, "name") for output in _messages(config, "output")}
    table: StateTable = {}
    for batching in _messages(config, "sequence_batching"):
        for state in _messages(batching, "state"):
            name = _text(state, "input_name")
            output = _text(state, "output_name")
            try:
                if not (name and output) or "*" in name + output:
                    raise ValueError("it needs an input_name and an output_name, with no * in them")
                if name in table:
                    raise ValueError("it is listed twice")
                shape = _first_shape(state, max_batch_size)
                table[name] = msgspec.convert(
                    {"output": output, "shape": shape, "publish": output in published}, StateOutput
                )
            except ValueError as error:
                raise ValueError(f"sequence_batching.state {name!r:.80}: {error}") from None
    return table


def _first_shape(state: Message, max_batch_size: int) -> tuple[int, ...] | None:
    """Triton starts a sequence with one row and, if it is given no initial state, with 1 for each free size."""
    dims = _shape(state, "dims")
    batch = (1,) if max_batch_size else ()
    match _messages(state, "initial_state"):
        case [] if "dims" not in state:
            return None
        case []:
            pass
        case [initial] if _text(initial, "data_file"):
            raise ValueError("unsupported, and Triton's answers would depend on it: initial_state.data_file")
        case [initial] if "zero_data" in initial:
            first = _shape(initial, "dims")
            if None in first or not compatible(dims, first):
                raise ValueError("the dims of its initial_state must be fixed, and fit its own")
            dims = first
        case _:
            raise ValueError("it may have one initial_state, which needs zero_data")
    return (*batch, *(1 if size is None else size for size in dims))


def _versions(policy: Message) -> object:
    if "all" in policy:
        return "all"
    for specific in _messages(policy, "specific"):
        return [_whole_number(number, "versions") for number in specific.get("versions", ())]
    if unknown := policy.keys() - {"latest"}:
        raise ValueError(f"version_policy: expected latest, all or specific, got {min(unknown)!r:.40}")
    counts = [_number(latest, "num_versions") for latest in _messages(policy, "latest")]
    return {"latest": max([1, *counts])}


def _model_filename(config: Message) -> str | None:
    name = _text(config, "default_model_filename")
    if not is_inside_folder(name):
        raise ValueError(f"default_model_filename: {name!r:.80} is outside the version's folder")
    return name or None


def is_inside_folder(name: str) -> bool:
    return not PurePath(name).is_absolute() and ".." not in PurePath(name).parts and "\0" not in name


def _ports(config: Message, role: str) -> tuple[PortConfig, ...]:
    ports = []
    for message in _messages(config, role):
        name = _text(message, "name")
        try:
            ports.append(_port(name, message))
        except ValueError as error:
            raise ValueError(f"{role} {name!r:.80}: {error}") from None
    return tuple(ports)


def _port(name: str, message: Message) -> PortConfig:
    dims = _shape(message, "dims") if "dims" in message else None
    reshape = None
    for inner in _messages(message, "reshape"):
        reshape = _shape(inner, "shape")
        if dims is None or _sizes_between_free(dims) != _sizes_between_free(reshape):
            raise ValueError("dims and reshape must have the same number of elements, before and after each -1")
    layout = _text(message, "format")
    if layout in ("0", "1", "2"):  # Protobuf also takes an enum's number.
        layout = _FORMATS[int(layout)]
    if layout and layout not in _FORMATS:
        raise ValueError(f"format: expected one of {', '.join(_FORMATS)}, got {layout!r:.40}")
    return PortConfig(name, dims, reshape, layout or None, _text(message, "label_filename") or None)


def _shape(message: Message, name: str) -> Shape:
    sizes = message.get(name, [])
    if len(sizes) > MAX_RANK:
        raise ValueError(f"{name} has more than {MAX_RANK} axes")
    return tuple(None if size == "-1" else _whole_number(size, name) for size in sizes)


def _sizes_between_free(shape: Shape) -> list[int]:
    groups: list[list[int]] = [[]]
    for size in shape:
        if size is None:
            groups.append([])
        else:
            groups[-1].append(size)
    return [math.prod(group) for group in groups]


def _parameters(config: Message) -> dict[str, str]:
    return {
        _text(entry, "key"): _text(value, "string_value")
        for entry in _messages(config, "parameters")
        for value in _messages(entry, "value") or [{}]
    }


def _messages(message: Message, name: str) -> list[Message]:
    return [_message(value, name) for value in message.get(name, ())]


def _message(value: object, name: str) -> Message:
    if not isinstance(value, dict):
        raise ValueError(f"{name}: expected fields in braces, got {value!r:.40}")
    return value


def _text(message: Message, name: str) -> str:
    """Gives the field's last value, or an empty string if the field is not there."""
    *_, text = message.get(name) or [""]
    if not isinstance(text, str):
        raise ValueError(f"{name}: expected one value, got fields in braces")
    return text


def _number(message: Message, name: str) -> int:
    """Gives 0 if the field is not there."""
    return _whole_number(_text(message, name) or "0", name)


def _whole_number(text: object, name: str) -> int:
    if not (isinstance(text, str) and re.fullmatch("[0-9]{1,18}", text)):
        raise ValueError(f"{name}: expected a whole number, got {text!r:.40}")
    return int(text)


def _from_json(value: object) -> Message | str:
    """Gives what the text format would. Protobuf's JSON may spell a name in camel case, and has objects for maps."""
    if not isinstance(value, dict):
        return _valid_unicode(str(value))
    message: Message = {}
    for name, inner in value.items():
        if name == "parameters" and isinstance(inner, dict):
            inner = [{"key": key, "value": parameter} for key, parameter in inner.items()]
        if inner is not None:
            snake_case = re.sub("([A-Z])", r"_\1", _valid_unicode(name)).lower()
            values = inner if isinstance(inner, list) else [inner]
            message[snake_case] = [_from_json(each) for each in values]
    return message


def _valid_unicode(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no file name, log or reply can hold."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{text!a:.80} is not valid Unicode") from None
    return text
