"""Clients that send binary tensors: some that wait for each answer, and a flood that does not."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from threading import Event

import aiohttp
import numpy as np
import uvloop

from soak.models import Floats

_LENGTH = "Inference-Header-Content-Length"


@dataclass(frozen=True)
class Answer:
    #: 0 if the connection failed.
    status: int
    started: float
    seconds: float
    version: int = 0
    output: Floats | None = None


def _encode(x: Floats) -> tuple[bytes, dict[str, str]]:
    tensor = {"name": "x0", "datatype": "FP32", "shape": x.shape, "parameters": {"binary_data_size": x.nbytes}}
    head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    return head + x.tobytes(), {_LENGTH: str(len(head))}


def ask(connection: HTTPConnection, model: str, x: Floats) -> Answer:
    request = _encode(x)
    started = time.monotonic()
    try:
        connection.request("POST", f"/v2/models/{model}/infer", *request)
        body = (reply := connection.getresponse()).read()
    except (OSError, HTTPException):
        connection.close()
        return Answer(0, started, 0)
    seconds = time.monotonic() - started
    if reply.status != 200:
        return Answer(reply.status, started, seconds)
    head = json.loads(body[: (split := int(reply.headers[_LENGTH]))])
    return Answer(200, started, seconds, int(head["model_version"]), np.frombuffer(body[split:], np.float32))


@contextmanager
def connected(port: int) -> Iterator[HTTPConnection]:
    with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        yield connection


@contextmanager
def asking(
    port: int, model: str, inputs: list[Floats], note: Callable[[int, Answer], None], pause: float = 0
) -> Iterator[None]:
    """Meanwhile, one client for each input sends it again and again. `note` gets its number and each answer."""
    done = Event()

    def client(number: int) -> None:
        with connected(port) as connection:
            while not done.wait(pause):
                note(number, ask(connection, model, inputs[number]))

    with ThreadPoolExecutor(len(inputs)) as pool:
        clients = [pool.submit(client, number) for number in range(len(inputs))]
        try:
            yield
        finally:
            done.set()
            for each in clients:
                each.result()


def flood(port: int, model: str, x: Floats, rate: float, seconds: float) -> Counter[int]:
    """Sends at this rate whatever comes back, and counts the statuses. It is for a process of its own."""
    body, headers = _encode(x)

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
