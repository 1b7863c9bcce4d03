"""`inferd run`."""

import asyncio
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import click
import numpy as np

from inferd.api.inference import encode_reply
from inferd.cli.inputs import read_request
from inferd.cli.offline import OfflineModel
from inferd.errors import ConfigError
from inferd.graph import Array


def run_once(model: OfflineModel, arguments: Sequence[str], output: Path | None) -> None:
    ports = model.signature.outputs
    request = read_request(model.signature, arguments)
    outputs = model.executor.run(model.method, [tensor.joined() for tensor in request.inputs])
    if output is None:
        parts, _ = asyncio.run(encode_reply(request, model.name, model.version, ports, outputs))
        click.echo(b"".join(parts))
        return
    try:
        _save(output, {ports[position].name: outputs[position] for position, _ in request.outputs})
    except OSError as error:
        raise ConfigError(f"{output}: {error.strerror}") from None


def _save(path: Path, arrays: Mapping[str, Array]) -> None:
    """`numpy.savez` takes names as keywords, so it cannot save an output that is called `file`."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
