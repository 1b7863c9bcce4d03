"""The unmodified tritonclient against the daemon."""

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from support.models import RUNNABLE, assert_close, recorded_cases


@pytest.fixture
def client(daemon):
    with triton.InferenceServerClient(f"127.0.0.1:{daemon.port}") as connected:
        yield connected


def infer(client, model, arrays, binary=True, **options):
    metadata = client.get_model_metadata(model)
    inputs = [
        triton.InferInput(port["name"], list(x.shape), np_to_triton_dtype(x.dtype)).set_data_from_numpy(x, binary)
        for port, x in zip(metadata["inputs"], arrays, strict=True)
    ]
    outputs = [triton.InferRequestedOutput(port["name"], binary) for port in metadata["outputs"]]
    result = client.infer(model, inputs, outputs=outputs, **options)
    return [result.as_numpy(port["name"]) for port in metadata["outputs"]]


@pytest.mark.parametrize("binary", [True, False], ids=["binary", "json"])
@pytest.mark.parametrize("name", RUNNABLE)
def test_answers(client, name, binary):
    tolerance, cases = recorded_cases(name)
    for position, (method, inputs, outputs) in enumerate(cases):
        sequence = {"sequence_id": 7, "sequence_start": position == 0, "sequence_end": position == len(cases) - 1}
        assert_close(infer(client, f"{name}:{method}", inputs, binary, **sequence), outputs, tolerance)


def test_health_metadata_and_index(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert [client.is_model_ready(*model) for model in (["digits", "1"], ["digits", "2"], ["pte_refused"])] == [
        True,
        False,
        False,
    ]
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert {"name": "digits", "version": "1", "state": "READY"} in client.get_model_repository_index()


def test_a_compressed_request_and_a_name_that_needs_escaping(client):
    x = np.float32([1, 2])
    assert_close(infer(client, "add one é", [x], request_compression_algorithm="gzip"), [x + 1], 0)


def test_sequences_keep_their_own_state_and_other_requests_have_none(client):
    tolerance, cases = recorded_cases("pte_state")
    for position, (_, inputs, outputs) in enumerate(cases):
        for sequence in (2**64 - 1, "camera"):
            got = infer(client, "pte_state", inputs, sequence_id=sequence, sequence_start=position == 0)
            assert_close(got, outputs, tolerance)
        assert_close(infer(client, "pte_state", cases[0][1]), cases[0][2], tolerance)


def test_errors_reach_the_caller(client):
    with pytest.raises(
        InferenceServerException, match=r"\[400\] input 'image': expected shape \[-1, 8, 8\], got \[8, 8\]"
    ):
        infer(client, "digits", [np.zeros((8, 8), np.float32)])
