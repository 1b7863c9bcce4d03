"""`inferd run`."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import click
import numpy as np

from inferd.api.inference import InferRequest, decode_request, encode_reply
from inferd.cli.offline import OfflineModel
from inferd.errors import ConfigError
from inferd.graph import Array


def run_once(model: OfflineModel, arguments: Sequence[str], output: Path | None) -> None:
    ports = model.signature.outputs
    try:
        outputs = model.executor.run(model.method, _read_inputs(model, arguments))
        if output:
            _save(output, {port.name: array for port, array in zip(ports, outputs, strict=True)})
            return
    except OSError as error:
        raise ConfigError(f"{error.filename}: {error.strerror}") from None
    everything = InferRequest(None, [], [(position, False) for position in range(len(ports))], None)
    click.echo(encode_reply(everything, model.name, 1, ports, outputs)[0])


def _read_inputs(model: OfflineModel, arguments: Sequence[str]) -> list[Array]:
    if len(arguments) == 1 and arguments[0].lower().endswith(".json"):
        return decode_request(Path(arguments[0]).read_bytes(), None, model.signature).inputs
    names = [port.name for port in model.signature.inputs]
    named: dict[str, Array] = {}
    unnamed: list[Array] = []
    for argument in arguments:
        name, _, file = argument.partition("=")
        loaded = _load(Path(file if name in names else argument))
        if isinstance(loaded, Mapping):
            named.update(loaded)
        elif name in names:
            named[name] = loaded
        else:
            unnamed.append(loaded)
    rest = [name for name in names if name not in named]
    if len(unnamed) != len(rest) or not named.keys() <= set(names):
        raise ConfigError(f"the model takes the inputs {names}; got {list(named)} by name and {len(unnamed)} more")
    named.update(zip(rest, unnamed, strict=True))
    return [named[name] for name in names]


def _load(path: Path) -> Array | Mapping[str, Array]:
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise ConfigError(f"{path} is not a .npy or .npz file of numbers") from None


def _save(path: Path, arrays: Mapping[str, Array]) -> None:
    """`numpy.savez` takes names as keywords, so it cannot save an output that is called `file`."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
