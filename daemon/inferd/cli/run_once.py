"""`inferd run`."""

import asyncio
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import click
import msgspec
import numpy as np

from inferd.cli.inputs import read_request
from inferd.cli.offline import interface_for, side_files_for
from inferd.compiler.model_file import ModelFile
from inferd.config import Config
from inferd.errors import ConfigError
from inferd.graph import Array
from inferd.protocols.http.replies import best_classes, encode_reply
from inferd.tasks.vision.drawing import draw
from inferd.tasks.vision.pictures import to_input, upright
from inferd.tasks.vision.pipeline import make_pipeline
from inferd.tasks.vision.predictions import PredictionOptions, predictions, report

_TENSOR_SUFFIXES = (".json", ".npy", ".npz")


def run_once(
    file: ModelFile, config: Config, method: str | None, arguments: Sequence[str], output: Path | None
) -> None:
    if len(arguments) == 1 and not arguments[0].lower().endswith(_TENSOR_SUFFIXES):
        _on_picture(file, config, method, Path(arguments[0]), output)
        return
    model = file.load(method)
    side_files = side_files_for(file, config)
    interface = interface_for(model, side_files)
    ports = interface.signature.outputs
    request = read_request(interface, arguments)
    inputs = [tensor.joined() for tensor in request.inputs]
    outputs = interface.outputs_for_client(model.executor.run(model.method, inputs))
    if output:
        with _naming(output):
            _save(output, {ports[each.position].name: outputs[each.position] for each in request.outputs})
        return
    classify = partial(best_classes, has_batch=bool(interface.max_batch_size), files=side_files.labels)
    parts, _ = asyncio.run(encode_reply(request, model.name, model.version, ports, outputs, classify))
    click.echo(b"".join(parts))


def _on_picture(file: ModelFile, config: Config, method: str | None, picture: Path, output: Path | None) -> None:
    with _naming(picture):
        content = picture.read_bytes()
    model = file.load(method)
    pipeline = make_pipeline(model.name, model.signature, file.settings.image, side_files_for(file, config).labels)
    tensor, framing = to_input(content, pipeline.preprocessing, config.server.max_image_pixels)
    found = predictions(pipeline, model.executor.run(model.method, [tensor]), framing, PredictionOptions())
    if output:
        drawn = upright(content, config.server.max_image_pixels)
        draw(drawn, found)
        with _naming(output):
            drawn.save(output)
    click.echo(msgspec.json.encode(report(model.name, model.version, found, framing)))


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Reports an error in reading or writing as a `ConfigError` that names the file."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def _save(path: Path, arrays: Mapping[str, Array]) -> None:
    """`numpy.savez` takes names as keywords, so it cannot save an output that is called `file`."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
