"""The `metadata.yaml` that Ultralytics writes beside a `.pte`. No fault in it refuses the model."""

import yaml
from msgspec.structs import replace

from inferd.files import METADATA_FILE, ModelFiles, ReadError
from inferd.formats import ultralytics
from inferd.graph.errors import ModelError
from inferd.graph.model import Method, Signature

_MAX_BYTES = 2**20


def described(method: Method, files: ModelFiles) -> Method:
    """Adds what the file says. It does not name its model, so it counts only where it can be no other's."""
    signature = method.signature
    if len(signature.inputs) != 1 or len(signature.inputs[0].shape) != 4:
        return method
    try:
        signature = _described(method, files)
    except ReadError:
        raise
    except ModelError as error:
        signature = replace(
            signature, vision=replace(signature.vision, problem=f"{METADATA_FILE} is not used: {error}")
        )
    return Method(signature, method.graph)


def _described(method: Method, files: ModelFiles) -> Signature:
    if (content := files.beside(METADATA_FILE)) is None:
        return method.signature
    signature = ultralytics.described(method.signature, method.graph, _fields(content))
    if signature is method.signature:
        raise ModelError("it lacks the 'names' and the 'stride' of an Ultralytics export")
    if not ultralytics.fits_exactly(signature):
        raise ModelError(signature.vision.problem or "its size, task or names do not fit this model's shapes")
    if files.path.stem.lower() != "model" and _has_other_programs(files):
        raise ModelError("it may be that of another .pte beside it, so move both into a folder as model.pte")
    return signature


def _fields(content: bytes) -> dict[str, object]:
    if len(content) > _MAX_BYTES:
        raise ModelError(f"it has more than {_MAX_BYTES} bytes")
    try:
        # This loader makes nothing but text, lists and mappings, so a class called `no` or `010` keeps its name.
        fields = yaml.load(content, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ModelError(f"it is not YAML in UTF-8: {' '.join(str(error).split()):.200}") from None
    return fields if isinstance(fields, dict) else {}


def _has_other_programs(files: ModelFiles) -> bool:
    try:
        others = [path for path in files.path.parent.iterdir() if path.name != files.path.name]
    except OSError as error:
        raise ModelError(f"its folder cannot be listed: {error.strerror}") from None
    return any(path.suffix.lower() == ".pte" and not path.name.startswith(".") for path in others)
