"""What the commands that need no daemon have in common."""

from pathlib import Path

from inferd.config import Config
from inferd.files import is_model_file
from inferd.labels import OutputLabels
from inferd.log import configure_logging
from inferd.repository.side_files import SideFileReader
from inferd.runtime.model_file import ModelFile


def open_model(path: Path, config: Config) -> ModelFile:
    configure_logging(config.log.level)
    return ModelFile(path, config, owns_process=True)


def labels_for(file: ModelFile, config: Config) -> OutputLabels:
    """As a daemon would find them. A folder's only model may also be served as that folder."""
    path, folder = file.path, file.path.parent
    home = folder.parent if folder.name == str(file.version) and folder.parent.name == file.name else folder
    is_bare = home.name != file.name or (path.stem == file.name and path.with_suffix(".labels.txt").exists())
    reader = SideFileReader(folder if is_bare else home.parent)
    labels = reader.labels_of(file.name, path, config, None if is_bare else reader.triton_of(file.name)[0])
    if is_bare and not labels and sum(map(is_model_file, folder.iterdir())) == 1:
        return SideFileReader(folder.parent).labels_of(folder.name, path, Config(), None)
    return labels
