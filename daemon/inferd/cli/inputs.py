"""The inputs that a command is given as files, or else invents."""

import asyncio
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from inferd.config.schema import Server
from inferd.errors import ConfigError
from inferd.graph import Array
from inferd.graph.model import Signature
from inferd.ipc.chunked_tensor import ChunkedTensor
from inferd.modelfiles.interface import Interface
from inferd.modelfiles.triton_config import TritonConfig
from inferd.protocols.http.envelope import parse_envelope
from inferd.protocols.http.inference import InferRequest, Output, decode_tensors
from inferd.protocols.http.regions import Regions
from inferd.runtime.executor import Executor
from inferd.server.validation import inputs_for_model


class _AnyRoom:
    """A command keeps no account of its memory."""

    async def make_room(self, size: int) -> None:
        pass

    def shrink(self, size: int) -> None:
        pass


def read_request(interface: Interface, arguments: Sequence[str]) -> InferRequest:
    """No output is binary, whatever a file asks for."""
    try:
        if len(arguments) == 1 and arguments[0].lower().endswith(".json"):
            envelope = asyncio.run(parse_envelope([Path(arguments[0]).read_bytes()], None, _AnyRoom()))
            request = asyncio.run(decode_tensors(envelope, interface, Regions(Server()), _AnyRoom()))
            return replace(request, outputs=[replace(each, is_binary=False) for each in request.outputs])
        everything = [Output(position) for position in interface.default_outputs]
        inputs = dict(enumerate(map(ChunkedTensor.of, _read_arrays(interface.signature, arguments))))
        return InferRequest(None, inputs_for_model(inputs, interface), everything)
    except OSError as error:
        raise ConfigError(f"{error.filename}: {error.strerror}") from None


def given_or_invented(executor: Executor, method: str, arguments: Sequence[str]) -> list[Array]:
    if arguments:
        interface = Interface.of(executor.description.methods[method], TritonConfig())
        return [tensor.joined() for tensor in read_request(interface, arguments).inputs]
    if (inputs := executor.accepted_random_inputs(method)) is None:
        raise ConfigError("the model rejects invented input, or needs too much memory for it, so give it some in files")
    return inputs


def _read_arrays(signature: Signature, arguments: Sequence[str]) -> list[Array]:
    names = [port.name for port in signature.inputs]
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
    for port in signature.inputs:
        port.check(named[port.name])
    return [named[name] for name in names]


def _load(path: Path) -> Array | Mapping[str, Array]:
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise ConfigError(f"{path} is not a .npy or .npz file of numbers") from None
