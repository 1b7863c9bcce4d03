"""Where each setting that is in force comes from."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from inferd.config.loading import Source
from inferd.config.schema import Config
from inferd.driver import DriverError
from inferd.registry import driver_type

_Key = tuple[str, ...]


class Setting(NamedTuple):
    """A key of the config, the value that is in force for it, and the name of the source that gave it."""

    key: _Key
    value: object
    #: A default value has no origin.
    origin: str | None


def daemon_settings(config: Config, sources: Sequence[Source]) -> Iterator[Setting]:
    """Yields the settings that belong to no model."""
    for key, value in _flattened(msgspec.to_builtins(config, enc_hook=_plain)):
        if key[0] not in ("defaults", "drivers", "models"):
            yield Setting(key, value, _last_with(key, sources))


def model_settings(config: Config, name: str, sources: Sequence[Source]) -> Iterator[Setting]:
    """Yields a model's settings, with the options of each driver that it lists. `sources` has the weakest first."""
    settings = config.settings_for(name)
    table = msgspec.to_builtins(settings) | {"options": {}}
    for driver in settings.drivers:
        try:
            options = msgspec.convert(settings.options.get(driver, {}), driver_type(driver).options_type)
        except DriverError:  # A driver that cannot be imported is passed over.
            continue
        table["options"][driver] = msgspec.to_builtins(options, order="deterministic")
    for key, value in _flattened(table):
        shared = ("drivers", *key[1:]) if key[0] == "options" else ("defaults", *key)
        origin = _last_with(("models", name, *key), sources)
        if not origin and (shared_origin := _last_with(shared, sources)):
            origin = f"{shared_origin}, [{'.'.join(shared[:-1])}]"
        yield Setting(key, value, origin)


def _plain(value: object) -> object:
    return int(value) if isinstance(value, int) else str(value)


def _flattened(table: Mapping[str, Any], prefix: _Key = ()) -> Iterator[tuple[_Key, object]]:
    for name, value in table.items():
        if isinstance(value, dict) and name != "versions":  # A version policy is one value.
            yield from _flattened(value, (*prefix, name))
        else:
            yield (*prefix, name), value


def _last_with(key: _Key, sources: Sequence[Source]) -> str | None:
    return next((source.name for source in reversed(sources) if _has(source.table, key)), None)


def _has(table: object, key: _Key) -> bool:
    return not key or (isinstance(table, dict) and key[0] in table and _has(table[key[0]], key[1:]))
