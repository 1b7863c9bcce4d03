"""What the commands that need no daemon have in common."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from inferd.compiler.model_file import ModelFile, OfflineModel
from inferd.config import Config
from inferd.errors import ConfigError
from inferd.files import is_model_file, version_folder
from inferd.log import configure_logging
from inferd.modelfiles.interface import Interface
from inferd.modelfiles.side_files import SideFiles
from inferd.modelfiles.triton_config import TritonConfig
from inferd.repository.source.layout import FoundVersion, scan_model_folder
from inferd.repository.source.side_files import DirectoryReader

_logger = logging.getLogger(__name__)


def open_model(path: Path, config: Config) -> ModelFile:
    """Takes a model's file, or its folder. Of a folder's versions, the highest is opened."""
    configure_logging(config.log.level)
    if path.is_dir():
        key, graph = _graph_in(Path(os.path.abspath(path)), config)  # noqa: PTH100 (Path's keeps a `..`)
        file = ModelFile(graph, config, owns_process=True, key=key)
    else:
        file = ModelFile(path, config, owns_process=True)
    file.settings = _find_side_files(file, config)[0].triton.completed(file.settings)
    return file


def _graph_in(folder: Path, config: Config) -> tuple[tuple[str, int], Path]:
    name = folder.name
    scan = scan_model_folder(folder, config.settings_for(name).variant)
    if not (versions := scan.models.get(name)):
        raise ConfigError("; ".join(scan.problems()) or f"{folder} has no model")
    found = versions[max(versions)]
    if found.conflict:
        raise ConfigError(found.conflict)
    return (name, max(versions)), found.path


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Reports an error in reading or writing as a `ConfigError` that names the file."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def side_files_for(file: ModelFile, config: Config) -> SideFiles:
    side_files, fault = _find_side_files(file, config)
    if fault:
        _logger.warning("a daemon would refuse this model, and it runs without its configuration: %s", fault)
    return side_files


def _find_side_files(file: ModelFile, config: Config) -> tuple[SideFiles, str | None]:
    """Finds the side files as a daemon would, and what is wrong with them, if anything.

    A folder's only model may also be served as that folder.
    """
    folder = version_folder(file.path)
    found = FoundVersion(file.path, folder)
    root = _model_directory(file)
    is_bare = root == folder
    read = DirectoryReader(root).side_files_of(file.name, found, config)
    side_files = read.content
    if is_bare and not side_files.labels and sum(map(is_model_file, folder.iterdir())) == 1:
        return DirectoryReader(folder.parent).side_files_of(folder.name, found, Config()).content, read.fault
    return side_files, read.fault


def open_neighbour(file: ModelFile, config: Config, name: str) -> ModelFile:
    """Opens the highest version of a model beside this one, or else in `repository.path`. Raises `ConfigError`."""
    for root in filter(None, (_model_directory(file), config.repository.path)):
        if versions := DirectoryReader(root).read_first(config).scan.models.get(name):
            return open_model(versions[max(versions)].path, config)
    raise ConfigError(f"there is no model '{name}' in {_model_directory(file)}")


def _model_directory(file: ModelFile) -> Path:
    path = file.path
    folder = version_folder(path)
    home = folder.parent if folder.name == str(file.version) and folder.parent.name == file.name else folder
    is_bare = home.name != file.name or (path.stem == file.name and path.with_suffix(".labels.txt").exists())
    return folder if is_bare else home.parent


def interface_for(model: OfflineModel, side_files: SideFiles) -> Interface:
    is_default = model.method == model.executor.description.method(None)
    return Interface.of(model.signature, side_files.triton if is_default else TritonConfig())
