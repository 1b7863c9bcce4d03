"""`inferd run`."""

import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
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
        request = _read_request(model, arguments)
    except OSError as error:
        raise ConfigError(f"{error.filename}: {error.strerror}") from None
    outputs = model.executor.run(model.method, request.inputs)
    if output is None:
        click.echo(encode_reply(request, model.name, model.version, ports, outputs)[0])
        return
    try:
        _save(output, {ports[position].name: outputs[position] for position, _ in request.outputs})
    except OSError as error:
        raise ConfigError(f"{output}: {error.strerror}") from None


def _read_request(model: OfflineModel, arguments: Sequence[str]) -> InferRequest:
    """No output is binary, whatever a file asks for."""
    if len(arguments) == 1 and arguments[0].lower().endswith(".json"):
        request = decode_request(Path(arguments[0]).read_bytes(), None, model.signature)
        return replace(request, outputs=[(position, False) for position, _ in request.outputs])
    everything = [(position, False) for position in range(len(model.signature.outputs))]
    return InferRequest(None, _read_arrays(model, arguments), everything)


def _read_arrays(model: OfflineModel, arguments: Sequence[str]) -> list[Array]:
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
