"""One model in a real daemon on loopback, called through tritonclient."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tritonclient.http as triton
from tritonclient.utils import triton_to_np_dtype

from peers import Arrays
from running import Running, running

_MODEL = "model"


class Daemon:
    def __init__(self, daemon: Running) -> None:
        self._daemon = daemon
        self._client = triton.InferenceServerClient(f"127.0.0.1:{daemon.port}")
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
        return self._daemon.metric("compute_duration_seconds_sum")


@contextmanager
def serving(model: Path, threads: int) -> Iterator[Daemon]:
    def link(folder: Path) -> None:
        (folder / f"{_MODEL}{model.suffix}").symlink_to(model.absolute())

    with running(link, f"drivers.xnnpack.threads={threads}") as daemon:
        yield Daemon(daemon)
