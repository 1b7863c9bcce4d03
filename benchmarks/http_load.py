"""A request that a benchmark sends, once or as a load. The load comes from `wrk`."""

import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self
from urllib.request import Request, urlopen

import numpy as np
import onnx
from numpy.typing import NDArray

_JSON_LENGTH = "Inference-Header-Content-Length"
_SCRIPT = """
wrk.method, wrk.body = "POST", io.open("%s", "rb"):read("*a")
function done(summary, latency)
    local errors = summary.errors
    local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
    print(latency:percentile(50) / 1e3, summary.requests / summary.duration * 1e6, failed)
end
"""


class Speed(NamedTuple):
    """What a server achieved under a load."""

    median_ms: float
    requests_per_second: float


@dataclass(frozen=True)
class Question:
    """A POST request, which can be put to any server on loopback."""

    path: str
    body: bytes
    headers: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of_tensor(cls, model: str, file: Path, x: NDArray[Any], *, is_binary: bool) -> Self:
        """Asks for an inference on `x`, which is the only input of the ONNX model in `file`."""
        path = f"/v2/models/{model}/infer"
        tensor: dict[str, object] = {"name": onnx.load(file).graph.input[0].name, "datatype": "FP32", "shape": x.shape}
        if not is_binary:
            body = {"inputs": [tensor | {"data": x.ravel().tolist()}]}
            return cls(path, json.dumps(body).encode(), {"Content-Type": "application/json"})
        tensor["parameters"] = {"binary_data_size": x.nbytes}
        head = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
        return cls(path, head + x.tobytes(), {_JSON_LENGTH: str(len(head))})

    def first_reply(self, port: int) -> tuple[Any, bytes]:
        """Asks until the server answers, and gives the reply's JSON and the binary data after it."""
        request = Request(self._url(port), self.body, dict(self.headers))
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            with suppress(OSError), urlopen(request) as reply:
                body = reply.read()
                length = int(reply.headers[_JSON_LENGTH] or len(body))
                return json.loads(body[:length]), body[length:]
            time.sleep(0.01)
        raise TimeoutError("the server never answered")

    def first_answer(self, port: int) -> NDArray[Any]:
        """Gives the only output in the first reply to an inference request."""
        head, data = self.first_reply(port)
        return np.frombuffer(data, np.float32) if data else np.array(head["outputs"][0]["data"], np.float32)

    def under_load(self, port: int, *, connections: int, seconds: int) -> Speed:
        """Raises if any request fails."""
        with tempfile.TemporaryDirectory() as folder:
            (body := Path(folder, "body")).write_bytes(self.body)
            (script := Path(folder, "load.lua")).write_text(_SCRIPT % body)
            command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}", f"-s{script}", self._url(port)]
            command += [f"-H{name}: {value}" for name, value in self.headers.items()]
            median, rate, failed = map(float, subprocess.check_output(command, text=True).splitlines()[-1].split())
        if failed:
            raise RuntimeError(f"{failed:g} requests failed")
        return Speed(median, rate)

    def _url(self, port: int) -> str:
        return f"http://127.0.0.1:{port}{self.path}"


def require_wrk() -> None:
    if not shutil.which("wrk"):
        raise SystemExit("this benchmark needs `wrk`: apt install wrk")
