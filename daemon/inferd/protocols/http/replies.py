"""The body of an inference's reply."""

from collections.abc import Callable, Mapping, Sequence

import msgspec
import numpy as np

from inferd.errors import BadRequestError
from inferd.graph import Array
from inferd.graph.model import Port
from inferd.graph.tensor import to_bytes
from inferd.labels import OutputLabels
from inferd.pacing import Bytes, Pace
from inferd.protocols.http.inference import InferRequest, Output
from inferd.protocols.http.json_tensors import to_text
from inferd.server.validation import DATATYPES

_MAX_CLASSES = 2**16

#: It takes an output, its value and a number, and gives the shape and the texts of so many of its best classes.
Classify = Callable[[Port, Array, int], tuple[tuple[int, ...], list[str]]]


async def encode_reply(
    request: InferRequest, model: str, version: int, ports: Sequence[Port], outputs: Sequence[Array], classify: Classify
) -> tuple[list[Bytes], int | None]:
    """Returns the parts of the body and, if binary tensors follow its JSON, the length of that."""
    echo = {} if request.id is None else {"id": request.id}
    text: list[Bytes] = [_opened({"model_name": model, "model_version": str(version), **echo}), b',"outputs":[']
    binary = list[Bytes]()
    pace = Pace()
    for number, wanted in enumerate(request.outputs):
        port = ports[wanted.position]
        array = outputs[wanted.position]
        if number:
            text.append(b",")
        if wanted.classes:
            text.append(_of_strings(port.name, *classify(port, array, wanted.classes), wanted, binary))
            continue
        text.append(_opened({"name": port.name, "datatype": DATATYPES.encode(port.dtype), "shape": array.shape}))
        if wanted.window:
            await wanted.window.write(to_bytes(array))
            text.append(b"}")  # Triton's C++ client takes an output that has parameters for a binary one.
        elif wanted.is_binary:
            text.append(b',"parameters":{"binary_data_size":%d}}' % array.nbytes)
            binary.append(to_bytes(array))
        else:
            text.append(b',"data":[')
            for part in to_text(array):
                text.append(part)
                await pace.keep()
            text.append(b"]}")
    text.append(b"]}")
    return [*text, *binary], sum(map(len, text)) if binary else None


def best_classes(
    port: Port, array: Array, count: int, has_batch: bool, files: OutputLabels
) -> tuple[tuple[int, ...], list[str]]:
    """Gives `score:index` or `score:index:label`, as Triton does, for each row of a batch or else for the whole."""
    rows = (
        array.reshape(len(array) if has_batch else 1, -1)
        if array.size
        else np.empty((len(array) if has_batch else 1, 0))
    )
    if len(rows) * (count := min(count, rows.shape[1])) > _MAX_CLASSES:
        raise BadRequestError(f"classification gives at most {_MAX_CLASSES} classes at once")
    # Several rows that are not declared a batch count as one, as in Triton.
    classes = array.shape[-1] if rows.shape[1] not in array.shape and array.ndim else rows.shape[1]
    file = files.get(port.name) or files.get(None)
    labels = file.fitted(classes) if file and count else () if port.labels_name_values else port.labels
    texts = []
    for row in rows if count else ():
        keys = -row.astype(np.float64)
        best = np.flatnonzero(~(keys > np.partition(keys, count - 1)[count - 1]))
        for index in best[np.argsort(keys[best], kind="stable")[:count]].tolist():
            score = int(row[index]) if row.dtype.kind in "iub" else f"{float(row[index]):f}"
            texts.append(
                f"{score}:{index}:{labels[index]}" if index < len(labels) and labels[index] else f"{score}:{index}"
            )
    return (len(rows), count) if has_batch else (count,), texts


def _of_strings(name: str, shape: tuple[int, ...], texts: list[str], wanted: Output, binary: list[Bytes]) -> bytes:
    tensor = {"name": name, "datatype": "BYTES", "shape": shape}
    if not wanted.is_binary:
        return msgspec.json.encode(tensor | {"data": texts})
    binary.append(b"".join(len(each).to_bytes(4, "little") + each for each in map(str.encode, texts)))
    return msgspec.json.encode(tensor | {"parameters": {"binary_data_size": len(binary[-1])}})


def _opened(members: Mapping[str, object]) -> bytes:
    """Encodes an object without its closing brace."""
    return msgspec.json.encode(members)[:-1]
