"""Model folders as they are downloaded or exported: where their graphs lie, and which of those is served."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from inferd.files import stamp
from inferd.modelfiles.graph_names import MAIN_PARTS, GraphName

_CONFIGS = ("config.json", "genai_config.json")
_CHECKPOINTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
#: `hf download` writes each file here, and then moves it into its place.
_UNFINISHED = ".cache/huggingface/download/**/*.incomplete"
#: A download that has written nothing for so long has been given up.
_STALL_SECONDS = 30


def is_described(folder: Path) -> bool:
    """Whether the folder has an exporter's config, so that the names of its graphs have their usual meanings."""
    return any(os.path.lexists(folder / name) for name in _CONFIGS)


def is_voice(graph: Path) -> bool:
    return os.path.lexists(f"{graph}.json")


def is_unexported(folder: Path) -> bool:
    """Whether it has a model's weights for transformers, which are no graph."""
    return is_described(folder) and any(os.path.lexists(folder / name) for name in _CHECKPOINTS)


def is_downloading(folder: Path) -> bool:
    with suppress(OSError):
        statuses = filter(None, map(stamp, folder.glob(_UNFINISHED)))
        return any(0 <= time.time() - status.changed_ns / 1e9 < _STALL_SECONDS for status in statuses)
    return False


def main_graphs(files: Sequence[Path]) -> dict[Path, str]:
    """Gives the graphs that can stand for a version, each with its variant. They are all of one part."""
    names = {file: name for file in files if (name := GraphName.of(file))}
    of_each_part = ({file: name.variant for file, name in names.items() if name.part == part} for part in MAIN_PARTS)
    return next(filter(None, of_each_part), {})
