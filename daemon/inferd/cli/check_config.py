"""`inferd check-config`."""

import json
import re
from collections.abc import Iterable, Sequence

import click
import msgspec

from inferd.config import Config
from inferd.config.loading import Source, config_from
from inferd.config.origins import Setting, daemon_settings, model_settings
from inferd.log import printable
from inferd.protocols.http.access import Gate
from inferd.protocols.optional import check_optional_protocols
from inferd.repository.source.layout import Scan
from inferd.repository.source.side_files import DirectoryReader, Listing

_REMARK_COLUMN = 48


def check_config(sources: Sequence[Source], is_quiet: bool) -> None:
    """Raises `ConfigError` for whatever would stop a daemon, but for an address that is taken. Prints TOML."""
    config = config_from(sources)
    Gate(config.server)
    check_optional_protocols(config)
    root = config.repository.path
    listing = DirectoryReader(root).read_first(config) if root else Listing(Scan())
    scan = listing.scan
    for warning in (*listing.problems(), *_warnings(config, scan)):
        click.echo(printable(f"Warning: {warning}"), err=True)
    if is_quiet:
        return
    tables = {name: each.settings for name, each in listing.triton.items()}
    for name, each in listing.triton.items():
        if each.state:
            tables[name] = each.settings | {"state": msgspec.to_builtins(each.state)}
    config = config.with_tables(tables)
    sources = [Source("config.pbtxt", {"models": tables}), *sources]
    _show(daemon_settings(config, sources))
    for name in sorted(scan.models.keys() | config.models.keys()):
        click.echo(f"\n[models.{_dotted([name])}]")
        _show(model_settings(config, name, sources))


def _warnings(config: Config, scan: Scan) -> Iterable[str]:
    if not config.repository.path:
        return ["repository.path is not set, so `inferd serve` needs DIR"]
    names = sorted(config.models.keys() - scan.models.keys())
    unused = [f"[models.{_dotted([name])}] is for no model in {config.repository.path}" for name in names]
    return unused + [
        f"models.{_dotted([name])}.image.crops names '{second}', which is no model in {config.repository.path}"
        for name in config.models
        for second in sorted({*config.settings_for(name).image.crops.values()} - scan.models.keys())
    ]


def _show(settings: Iterable[Setting]) -> None:
    for key, value, origin in settings:
        if value is None:
            click.echo(f"# {_dotted(key)} is not set")
        else:
            line = f"{_dotted(key)} = {_toml(value)}"
            click.echo(f"{line:{_REMARK_COLUMN - 2}}  # {printable(origin or 'default')}")


def _dotted(key: Sequence[str]) -> str:
    return ".".join(part if re.fullmatch(r"[A-Za-z0-9_-]+", part) else _toml(part) for part in key)


def _toml(value: object) -> str:
    if isinstance(value, dict):
        entries = ", ".join(f"{_dotted([str(key)])} = {_toml(inner)}" for key, inner in value.items())
        return "{" + entries + "}"
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else json.dumps(value)
