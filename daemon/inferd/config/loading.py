"""Reads the file and the overrides, and says exactly which key is wrong."""

import copy
import enum
import os
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

import msgspec

from inferd.config.address import Address, Network
from inferd.config.schema import (
    DEFAULT_DRIVERS,
    ByteSize,
    Config,
    CropTable,
    ModelSettings,
    Section,
    StateOutput,
    StateTable,
    TrafficSplit,
    VersionPolicy,
    expand_home,
)
from inferd.driver import CpuOptions, DriverError, OptionsMap
from inferd.errors import ConfigError
from inferd.registry import driver_type, installed_drivers

_Table = dict[str, Any]
#: These keys hold paths. Each is listed with the prefix that comes before its path.
_PATH_KEYS = {
    ("repository", "path"): "",
    ("cache", "dir"): "",
    ("scheduler", "sysfs"): "",
    ("server", "listen"): "unix:",
    ("server", "token_file"): "",
    ("server", "tls_certificate"): "",
    ("server", "tls_key"): "",
}


class Source(NamedTuple):
    """One layer of the config, such as the file or a `--set` flag."""

    #: `inferd check-config` shows this as the origin of its settings.
    name: str
    table: _Table


def load_config(file: Path | None = None, assignments: Iterable[str] = (), flags: _Table | None = None) -> Config:
    return config_from([*read_sources(file, assignments), Source("a flag", flags or {})])


def read_sources(file: Path | None, assignments: Iterable[str]) -> list[Source]:
    overrides = [Source("--set", _parse_assignment(each)) for each in assignments]
    return [read_file(file), *overrides] if file else overrides


def config_from(sources: Iterable[Source]) -> Config:
    """Merges and checks the sources, of which later ones win. Raises `ConfigError`."""
    table: _Table = {}
    for source in sources:
        _merge(table, copy.deepcopy(source.table))
    _check_table(table, Config, "")
    config = msgspec.convert(table, Config, dec_hook=_decode)
    _check_options(config.drivers, "drivers")
    _check_driver_list(config.defaults.drivers, "defaults.drivers")
    for name, overrides in config.models.items():
        _check_table(overrides, ModelSettings, f"models.{name}.")
        _check_options(overrides.get("options", {}), f"models.{name}.options")
        _check_driver_list(overrides.get("drivers", ()), f"models.{name}.drivers")
        _check_limits(config.settings_for(name).options, f"models.{name}.options")
    return config


def read_file(file: Path, folder: Path | None = None) -> Source:
    """Reads a config file. Its relative paths count from `folder`, which by default is the file's own."""
    try:
        return parse_file(file.read_text("utf-8-sig"), file, folder)
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text; save it as UTF-8") from None


def parse_file(text: str, file: Path, folder: Path | None = None) -> Source:
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # Text that was copied from a web page may have these, and they look like spaces.
        hint = "; it has no-break spaces, which TOML allows only in strings" if "\N{NO-BREAK SPACE}" in text else ""
        raise ConfigError(f"{file} is not valid TOML: {error}{hint}") from None
    for (section, key), prefix in _PATH_KEYS.items():
        value = table[section].get(key) if isinstance(table.get(section), dict) else None
        if isinstance(value, str) and value.startswith(prefix):
            path = (folder or file.parent) / expand_home(value.removeprefix(prefix))
            table[section][key] = f"{prefix}{path}"
    return Source(file.name, table)


def _parse_assignment(assignment: str) -> _Table:
    key, equals, value = assignment.partition("=")
    # A value that is not TOML is a bare word, unless it starts as a list, a table or a string does.
    spellings = [value]
    if not re.match(r"\s*[\[{\"']", value):
        spellings.append(msgspec.json.encode(value.strip()).decode())
    for spelling in spellings if equals else ():
        try:
            return tomllib.loads(f"{key} = {spelling}")
        except tomllib.TOMLDecodeError:
            continue
    raise ConfigError(
        f"--set {assignment}: expected a dotted key, '=' and a TOML value, as in defaults.drivers='[\"xnnpack\"]'"
    )


def _merge(table: _Table, override: _Table) -> None:
    for key, value in override.items():
        if isinstance(value, dict) and isinstance(table.get(key), dict):
            _merge(table[key], value)
        else:
            table[key] = value


def _decode(kind: type, value: object) -> object:
    if issubclass(kind, ByteSize | Address | Network):
        return kind.parse(value)
    if not isinstance(value, str):
        raise TypeError("Expected a path")
    return expand_home(value)


def _is_section(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, Section)


def _check_table(table: Mapping[str, object], schema: type[msgspec.Struct], prefix: str) -> None:
    fields = {field.name: field.type for field in msgspec.structs.fields(schema)}
    for key, value in table.items():
        if key not in fields:
            raise ConfigError(f"unknown key '{prefix}{key}'; {_suggest_key(key, fields, prefix)}")
        if _is_section(fields[key]) and isinstance(value, dict):
            _check_table(value, fields[key], f"{prefix}{key}.")
        elif fields[key] == StateTable | None:
            _check_state(value, prefix + key)
        elif fields[key] == TrafficSplit | None:
            _check_traffic(value, prefix + key)
        elif fields[key] == CropTable:
            _check_crops(value, prefix + key)
        elif get_origin(fields[key]) is dict and isinstance(value, dict):
            if loose := [name for name, inner in value.items() if not isinstance(inner, dict)]:
                raise ConfigError(f"'{prefix}{key}.{loose[0]}' must be a table, as in [{prefix}{key}.NAME]")
        else:
            _check_value(value, fields[key], prefix + key)


def _check_state(table: object, key: str) -> None:
    if not isinstance(table, dict):
        raise ConfigError(f'\'{key}\' cannot be {table!r}: expected a table, as in {{"past.*" = "present.*"}}')
    for name, value in table.items():
        if isinstance(value, dict) and "output" not in value:
            raise ConfigError(f"'{key}.{name}' names no output; if the input's name has dots, put it in quotes")
        if isinstance(value, dict):
            _check_table(value, StateOutput, f"{key}.{name}.")
        else:
            _check_value(value, str, f"{key}.{name}")
    try:
        msgspec.convert({"state": table}, ModelSettings)
    except msgspec.ValidationError as error:
        raise ConfigError(f"'{key}': {error}") from None


def _check_traffic(table: object, key: str) -> None:
    try:
        weights = msgspec.convert(table, TrafficSplit)
    except msgspec.ValidationError:
        raise ConfigError(
            f"'{key}' cannot be {table!r}: expected a weight for each version's number, as in {{1 = 90, 2 = 10}}"
        ) from None
    if not any(weights.values()):
        raise ConfigError(f"'{key}' gives no version any requests: at least one weight must be above 0")


def _check_crops(table: object, key: str) -> None:
    try:
        msgspec.convert(table, CropTable)
    except msgspec.ValidationError:
        raise ConfigError(
            f"'{key}' cannot be {table!r}: expected a model's name for each label, as in {{bird = \"species\"}}"
        ) from None


def _check_value(value: object, kind: Any, key: str) -> None:
    try:
        msgspec.convert(value, kind, dec_hook=_decode)
    except msgspec.ValidationError as error:
        if kind == VersionPolicy:
            forms = '"latest", "all", {latest = 2} for the highest two, or a list such as [1, 3]'
            raise ConfigError(f"'{key}' cannot be {value!r}: expected {forms}") from None
        if (choices := _choices(kind)) and (isinstance(value, str) or get_origin(kind) is not Union):
            raise ConfigError(f"'{key}' cannot be {value!r}; {_nearest(str(value), choices)}") from None
        problem = str(error).partition(" - at ")[0].replace("`", "")
        raise ConfigError(f"'{key}' cannot be {value!r}: {problem[0].lower()}{problem[1:]}") from None


def _choices(kind: Any) -> list[str]:
    if isinstance(kind, enum.EnumType):
        return list(map(str, kind.__members__.values()))
    if get_origin(kind) is Union:
        return [choice for option in get_args(kind) for choice in _choices(option)]
    return list(get_args(kind)) if get_origin(kind) is Literal else []


def _nearest(word: str, known: Collection[str], prefix: str = "") -> str:
    import difflib  # A daemon with a good config need not hold it.

    if close := difflib.get_close_matches(word.lower(), known, n=1):
        return f"did you mean '{prefix}{close[0]}'?"
    return f"expected one of {', '.join(known)}"


def _suggest_key(key: str, fields: Collection[str], prefix: str) -> str:
    """The key may be spelled right, and be in the wrong table."""
    for table in msgspec.structs.fields(ModelSettings) if prefix.startswith("models.") else ():
        if _is_section(table.type) and key in table.type.__struct_fields__:
            return f"did you mean '{prefix}{table.name}.{key}'?"
    elsewhere = next((known for known in dotted_keys() if known.endswith(f".{key}")), None)
    return f"did you mean '{elsewhere}'?" if elsewhere else _nearest(key, fields, prefix)


def dotted_keys() -> Iterator[str]:
    for section in msgspec.structs.fields(Config):
        if _is_section(section.type):
            yield from (f"{section.name}.{key}" for key in section.type.__struct_fields__)
    for driver in sorted(installed_drivers(), reverse=True):
        try:
            yield from (f"drivers.{driver}.{key}" for key in driver_type(driver).options_type.__struct_fields__)
        except DriverError:
            continue


def _check_installed(driver: str, key: str) -> None:
    if driver not in installed_drivers():
        raise ConfigError(
            f"'{key}': no driver '{driver}' is installed; {_nearest(driver, sorted(installed_drivers()))}"
        )


def _check_driver_list(drivers: Iterable[str], key: str) -> None:
    for driver in drivers:
        if driver not in DEFAULT_DRIVERS:  # The default drivers are passed over where they are missing.
            _check_installed(driver, key)


def _check_limits(options: Mapping[str, _Table], key: str) -> None:
    try:
        OptionsMap(options)
    except ValueError as error:
        raise ConfigError(f"'{key}': {error}") from None


def _check_options(options: Mapping[str, _Table], key: str) -> None:
    _check_limits(options, key)
    for driver, table in options.items():
        _check_installed(driver, f"{key}.{driver}")
        try:
            schema = driver_type(driver).options_type
            _check_table(table, schema, f"{key}.{driver}.")
            checked = msgspec.convert(table, schema)  # This runs the driver's own checks.
        except (DriverError, msgspec.ValidationError) as error:
            raise ConfigError(f"'{key}.{driver}': {error}") from None
        allowed = os.sched_getaffinity(0)
        if isinstance(checked, CpuOptions) and (missing := checked.cpus - allowed):
            raise ConfigError(
                f"'{key}.{driver}': cpus names {sorted(missing)}, and this process may use only {sorted(allowed)}"
            )
