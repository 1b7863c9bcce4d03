"""Public models of many families, through the daemon, against their makers' runtimes. `make test-models` runs these."""

import shutil

import numpy as np
import pytest
from tritonclient import http as triton
from tritonclient.utils import np_to_triton_dtype

from support.daemon import serving
from support.models import assert_close
from support.public_models import MODELS, makers_runtime

pytestmark = [pytest.mark.on_demand, pytest.mark.timeout(900)]


def infer(client, inputs):
    metadata = client.get_model_metadata("model")
    tensors = [
        triton.InferInput(port["name"], list(value.shape), np_to_triton_dtype(value.dtype)).set_data_from_numpy(value)
        for port, value in zip(metadata["inputs"], inputs, strict=True)
    ]
    reply = client.infer("model", tensors)
    return [reply.as_numpy(port["name"]) for port in metadata["outputs"]]


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_the_answers_are_the_makers_and_the_work_is_on_xnnpack(model, tmp_path):
    source = model.fetch()
    (tmp_path / "models").mkdir()
    path = shutil.copy(source, tmp_path / "models" / f"model{source.suffix}")
    maker = makers_runtime(path)
    with serving(path.parent, tmp_path, wait=False) as daemon:
        daemon.entry("model", "READY")
        with triton.InferenceServerClient(f"127.0.0.1:{daemon.port}") as client:
            for inputs in model.requests(np.random.default_rng(0)):
                assert_close(infer(client, inputs), maker(inputs), model.tolerance)
        steps = daemon.get("/v2/models/model/plan").json["steps"]
    assert sum(step["macs"] for step in steps if step["driver"] == "xnnpack") > 0.95 * sum(
        step["macs"] for step in steps
    )
