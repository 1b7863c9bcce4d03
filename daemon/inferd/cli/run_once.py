"""`inferd run`."""

import asyncio
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import click
import msgspec
import numpy as np

from inferd.cli.inputs import read_request
from inferd.cli.offline import interface_for, naming, open_neighbour, side_files_for
from inferd.cli.run_task import TaskRunner
from inferd.compiler.model_file import ModelFile, OfflineModel
from inferd.config import Config
from inferd.errors import ConfigError
from inferd.files import stamp
from inferd.graph import Array
from inferd.modelfiles.task_specs import Unusable, kind_of
from inferd.protocols.http.replies import best_classes, encode_raw_reply, encode_reply
from inferd.tasks.vision.crops import Crops, check_crops, check_takes_crops
from inferd.tasks.vision.drawing import draw
from inferd.tasks.vision.picture_task import PictureTask
from inferd.tasks.vision.pictures import upright
from inferd.tasks.vision.pipeline import make_pipeline
from inferd.tasks.vision.results import PredictionOptions
from inferd.tasks.vision.task import Answer

_TENSOR_SUFFIXES = (".json", ".npy", ".npz")


def run_once(
    file: ModelFile, config: Config, method: str | None, arguments: Sequence[str], output: Path | None
) -> None:
    model = file.load(method)
    task = model.executor.description.task
    has_tensors = any(each.lower().endswith(_TENSOR_SUFFIXES) for each in arguments)
    if isinstance(task, Unusable) and arguments and not has_tensors:
        raise ConfigError(f"{file.path} takes only tensors: {task.problem}")
    if (kind := kind_of(task)) and not _names_tensors(arguments):
        TaskRunner(model, file.settings, output).run(kind, arguments)
    elif len(arguments) == 1 and not has_tensors:
        _on_picture(_PictureModel(file, model, config), config, Path(arguments[0]), output)
    else:
        _on_tensors(file, model, config, arguments, output)


def _names_tensors(arguments: Sequence[str]) -> bool:
    """A text may happen to end as the name of such a file does."""
    paths = [each for argument in arguments for each in (argument, argument.rpartition("=")[2])]
    return any(path.lower().endswith(_TENSOR_SUFFIXES) and stamp(Path(path)) for path in paths)


def _on_tensors(
    file: ModelFile, model: OfflineModel, config: Config, arguments: Sequence[str], output: Path | None
) -> None:
    side_files = side_files_for(file, config)
    interface = interface_for(model, side_files)
    ports = interface.signature.outputs
    request = read_request(interface, arguments)
    inputs = [tensor.joined() for tensor in request.inputs]
    outputs = interface.outputs_for_client(model.executor.run(model.method, inputs))
    if output:
        with naming(output):
            _save(output, {ports[each.position].name: outputs[each.position] for each in request.outputs})
        return
    classify = partial(best_classes, has_batch=bool(interface.max_batch_size), files=side_files.labels)
    parts, _ = asyncio.run(encode_reply(request, model.name, model.version, ports, outputs, classify))
    click.echo(b"".join(parts))


class _PictureModel:
    """A model that is loaded in this process, with what a worker would do around its runs."""

    def __init__(self, file: ModelFile, model: OfflineModel, config: Config) -> None:
        self.file = file
        self.model = model
        self.side_files = side_files_for(file, config)
        self.pipeline = make_pipeline(file.name, self.model.signature, file.settings.image, self.side_files.labels)
        self._task = PictureTask(self.pipeline, config.server.max_image_pixels)

    def answers(self, content: bytes, wanted: PredictionOptions) -> Iterator[Answer]:
        for batch in self._task.batches([np.frombuffer(content, np.uint8)], [wanted]):
            yield self._task.interpret(self.model.executor.run(self.model.method, batch.inputs), batch)


def _on_picture(first: _PictureModel, config: Config, picture: Path, output: Path | None) -> None:
    with naming(picture):
        content = picture.read_bytes()
    check_crops(first.pipeline)
    (answer,) = first.answers(content, PredictionOptions())
    if first.pipeline.is_raw:
        _show_tensors(first, answer, output)
        return
    (result,) = answer.results
    for name, crops in Crops.by_model(first.pipeline, result.predictions).items():
        file = open_neighbour(first.file, config, name)
        second = _PictureModel(file, file.load(None), config)
        check_takes_crops(second.pipeline, second.model.signature)
        crops.attach([each.results[0] for each in second.answers(content, crops.options)])
    if output:
        drawn = upright(content, config.server.max_image_pixels)
        draw(drawn, result.predictions)
        with naming(output):
            drawn.save(output)
    click.echo(msgspec.json.encode(result.report(first.model.name, first.model.version)))


def _show_tensors(raw: _PictureModel, answer: Answer, output: Path | None) -> None:
    model = raw.model
    interface = interface_for(model, raw.side_files)
    if not output:
        reply = encode_raw_reply(model.name, model.version, interface, answer.tensors, answer.results[0].placement())
        click.echo(b"".join(asyncio.run(reply)))
        return
    if output.suffix.lower() != ".npz":
        raise ConfigError(f'the decoder "raw" gives tensors and nothing to draw, so {output} must end in .npz')
    names = (port.name for port in interface.signature.outputs)
    with naming(output):
        _save(output, dict(zip(names, interface.outputs_for_client(answer.tensors), strict=True)))


def _save(path: Path, arrays: Mapping[str, Array]) -> None:
    """`numpy.savez` takes names as keywords, so it cannot save an output that is called `file`."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
