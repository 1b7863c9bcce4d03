"""One model in a real daemon on loopback, called through tritonclient."""

import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import tritonclient.http as triton
from tritonclient.utils import triton_to_np_dtype

from peers import Arrays

_MODEL = "model"


class Daemon:
    def __init__(self, address: str) -> None:
        self._address = address
        self._client = triton.InferenceServerClient(address)
        self._metadata = self._client.get_model_metadata(_MODEL)

    def invented_inputs(self) -> Arrays:
        """Noise, with 1 for each free dimension."""
        random, inputs = np.random.default_rng(0), []
        for port in self._metadata["inputs"]:
            dtype, shape = np.dtype(triton_to_np_dtype(port["datatype"])), np.abs(port["shape"])
            values = random.normal(size=shape) if dtype.kind == "f" else random.integers(100, size=shape)
            inputs.append(values.astype(dtype))
        return inputs

    def run(self, inputs: Arrays) -> Arrays:
        tensors = [
            triton.InferInput(port["name"], list(value.shape), port["datatype"]).set_data_from_numpy(value)
            for port, value in zip(self._metadata["inputs"], inputs, strict=True)
        ]
        result = self._client.infer(_MODEL, tensors)
        return [result.as_numpy(port["name"]) for port in self._metadata["outputs"]]

    def compute_seconds(self) -> float:
        """So far, in all drivers."""
        with urlopen(f"http://{self._address}/metrics") as reply:
            return sum(map(float, re.findall(rb"(?m)^inferd_compute_duration_seconds_sum\S+ (\S+)$", reply.read())))


@contextmanager
def serving(model: Path, threads: int) -> Iterator[Daemon]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, _MODEL + model.suffix).symlink_to(model.absolute())
        command = [
            sys.executable,
            "-m",
            "inferd",
            "serve",
            folder,
            f"--listen={address}",
            f"--cache-dir={folder}/.cache",
        ]
        with subprocess.Popen(
            [*command, f"--set=drivers.xnnpack.threads={threads}", "--set=log.level=warning"]
        ) as process:
            try:
                while process.poll() is None and not _is_ready(address):
                    time.sleep(0.1)
                yield Daemon(address)
            finally:
                process.terminate()


def _is_ready(address: str) -> bool:
    with suppress(OSError), urlopen(f"http://{address}/v2/health/ready"):
        return True
    return False
