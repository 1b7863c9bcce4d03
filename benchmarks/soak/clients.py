"""Clients that send binary tensors: some that wait for each answer, and a flood that does not."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection, HTTPException
from threading import Event
from typing import Any, NamedTuple

import aiohttp
import numpy as np
import uvloop
from numpy.typing import NDArray

from soak.models import Floats

_LENGTH = "Inference-Header-Content-Length"
_TYPES = {"float32": "FP32", "int64": "INT64"}


@dataclass(frozen=True)
class Answer:
    #: 0 if the connection failed.
    status: int
    started: float
    seconds: float
    version: int = 0
    #: These are the bytes of the binary outputs, taken as floats.
    output: Floats | None = None
    #: This is the reply's JSON.
    head: Any = None


class Request(NamedTuple):
    body: bytes
    headers: dict[str, str]


def encode(inputs: Mapping[str, NDArray[Any]], outputs: Sequence[object] = (), **parameters: object) -> Request:
    """The reply is binary, unless the parameters say otherwise."""
    tensors = [
        {"name": name, "datatype": _TYPES[x.dtype.name], "shape": x.shape, "parameters": {"binary_data_size": x.nbytes}}
        for name, x in inputs.items()
    ]
    request = {"inputs": tensors, "outputs": outputs, "parameters": {"binary_data_output": True, **parameters}}
    head = json.dumps(request).encode()
    return Request(b"".join([head, *(x.tobytes() for x in inputs.values())]), {_LENGTH: str(len(head))})


def ask(connection: HTTPConnection, model: str, x: Floats | Request) -> Answer:
    """An array is the input of one of `soak.models`."""
    return post(connection, f"/v2/models/{model}/infer", x if isinstance(x, Request) else encode({"x0": x}))


def post(connection: HTTPConnection, path: str, request: Request) -> Answer:
    started = time.monotonic()
    try:
        connection.request("POST", path, *request)
        body = (reply := connection.getresponse()).read()
    except (OSError, HTTPException):
        connection.close()
        return Answer(0, started, 0)
    seconds = time.monotonic() - started
    head = json.loads(body[: (split := int(reply.headers.get(_LENGTH, len(body))))])
    if reply.status != 200:
        return Answer(reply.status, started, seconds, head=head)
    return Answer(200, started, seconds, int(head["model_version"]), np.frombuffer(body[split:], np.float32), head)


@contextmanager
def connected(port: int) -> Iterator[HTTPConnection]:
    with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        yield connection


@contextmanager
def asking(
    port: int, model: str, inputs: Sequence[Floats | Request], note: Callable[[int, Answer], None], pause: float = 0
) -> Iterator[None]:
    """Meanwhile, one client for each input sends it again and again. `note` gets its number and each answer."""

    def client(number: int, done: Event) -> None:
        with connected(port) as connection:
            while not done.wait(pause):
                note(number, ask(connection, model, inputs[number]))

    with meanwhile([partial(client, number) for number in range(len(inputs))]):
        yield


@contextmanager
def meanwhile(loops: Sequence[Callable[[Event], None]]) -> Iterator[None]:
    """Runs each in a thread. It is to return once its event is set."""
    done = Event()
    with ThreadPoolExecutor(len(loops)) as pool:
        clients = [pool.submit(loop, done) for loop in loops]
        try:
            yield
        finally:
            done.set()
            for each in clients:
                each.result()


def flood(port: int, model: str, x: Floats, rate: float, seconds: float) -> Counter[int]:
    """Sends at this rate whatever comes back, and counts the statuses. It is for a process of its own."""
    body, headers = encode({"x0": x})

    async def send(session: aiohttp.ClientSession) -> int:
        try:
            async with session.post(f"/v2/models/{model}/infer", data=body, headers=headers) as reply:
                await reply.read()
                return reply.status
        except aiohttp.ClientError:
            return 0

    async def send_all() -> Counter[int]:
        connector = aiohttp.TCPConnector(limit=0)
        sent = []
        start = time.monotonic()
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", connector=connector) as session:
            for number in range(int(rate * seconds)):
                await asyncio.sleep(start + number / rate - time.monotonic())
                sent.append(asyncio.create_task(send(session)))
            return Counter(await asyncio.gather(*sent))

    return uvloop.run(send_all())
