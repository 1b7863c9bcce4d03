"""Long JSON arrays, which are decoded in slices, must give what short ones give."""

import asyncio
import json
import math
from codecs import BOM_UTF8
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inferd.config.schema import Server
from inferd.errors import BadRequestError
from inferd.graph import ElementType
from inferd.graph.model import Port, Signature
from inferd.ipc.shared_memory import TensorBuffer
from inferd.modelfiles.interface import Interface
from inferd.modelfiles.triton_config import TritonConfig
from inferd.protocols.http import envelope, json_tensors
from inferd.protocols.http.envelope import parse_envelope
from inferd.protocols.http.inference import decode_tensors
from inferd.protocols.http.regions import Regions
from inferd.protocols.http.replies import encode_reply

TYPES = {"FP32": "float32", "FP16": "float16", "BF16": "bfloat16", "INT8": "int8", "UINT64": "uint64", "BOOL": "bool"}


def request(data, shape, datatype="FP32", rest=""):
    return f'{{"inputs":[{{"data" : {data},"name":"x","datatype":"{datatype}","shape":{list(shape)}}}]{rest}}}'.encode()


def interface(shape, datatype="FP32"):
    port = Port("x", ElementType(TYPES[datatype]), (None,) * len(shape))
    return Interface.of(Signature((port,), (port,)), TritonConfig())


async def decode(text, ports):
    room = mock.Mock(make_room=mock.AsyncMock())
    return await decode_tensors(await parse_envelope([text], None, room), ports, Regions(Server()), room)


def decoded(data, shape, datatype="FP32", rest=""):
    return asyncio.run(decode(request(data, shape, datatype, rest), interface(shape, datatype))).inputs[0].joined()


def outcome(*arguments, is_sliced):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(envelope, "_MAX_PARSED_WHOLE", 2 if is_sliced else math.inf)
        patch.setattr(json_tensors, "_SLICE_BYTES", 48)
        try:
            return decoded(*arguments).tobytes()
        except BadRequestError:
            return "refused"


@settings(max_examples=600)
@given(st.sampled_from(list(TYPES)), st.lists(st.integers(0, 4), min_size=1, max_size=3), st.booleans(), st.data())
def test_slices_take_and_refuse_what_a_whole_parse_does(datatype, shape, is_nested, data):
    values = np.arange(math.prod(shape)) % 3 * (0.3 if "F" in datatype else 50)
    values = values.astype(bool) if datatype == "BOOL" else values
    text = json.dumps(
        (values.reshape(shape) if is_nested else values).tolist(), indent=data.draw(st.sampled_from([None, 1]))
    )
    for _ in range(data.draw(st.integers(0, 2))):
        at = data.draw(st.integers(1, len(text) - 1))
        extra = data.draw(
            st.sampled_from(["", ",", "[", "]", "7", "-", "e9", "e99", ".5", "NaN", "null", "true", '"a"', "{}"])
        )
        text = text[:at] + extra + text[at + data.draw(st.integers(0, 1)) :]
        if len(text) < 2:
            return
    assert outcome(text, shape, datatype, is_sliced=True) == outcome(text, shape, datatype, is_sliced=False)


@pytest.mark.parametrize(
    ("datatype", "wrong", "message"),
    [
        ("FP32", "1e39", r"1e\+39 does not fit FP32"),
        ("FP16", "65520", "does not fit FP16"),
        ("BF16", "1e39", "does not fit BF16"),
        ("FP32", "true", "expected FP32 values, got true"),
        ("INT8", "128", "128 does not fit INT8"),
        ("INT8", "1.0", "expected INT8 values, got 1.0"),
        ("UINT64", "-1", "-1 does not fit UINT64"),
        ("UINT64", str(2**64), "does not fit UINT64"),
    ],
)
def test_one_wrong_value_among_many_is_named(datatype, wrong, message):
    with pytest.raises(BadRequestError, match=message):
        decoded(f"[{'1,' * 50_000}{wrong},1]", [50_002], datatype)


def test_only_tensors_may_be_long():
    assert decoded("[1]", [1], rest=f',"id":{json.dumps(json.dumps({"data": [2] * 999}))}').tolist() == [1]
    with pytest.raises(BadRequestError, match="apart from the numbers of its tensors"):
        decoded("[1]", [1], rest=f',"other":{[2] * 99_999}')


def test_a_large_tensor_is_decoded_copied_and_encoded_between_other_work():
    values = np.random.default_rng(0).normal(size=(500, 1000)).astype(np.float32)
    values[7, 7], values[400, 9], ports = np.nan, -np.inf, interface(values.shape)

    async def turns_during(work):
        task, turns = asyncio.create_task(work), 0
        while not task.done():
            turns += 1
            await asyncio.sleep(0)
        assert turns > 3
        return task.result()

    async def through():
        asked = await turns_during(decode(request(json.dumps(values.tolist()), values.shape), ports))
        slots = await turns_during((buffer := TensorBuffer()).gather(asked.inputs * 30))
        parts, _ = await turns_during(
            encode_reply(asked, "m", 1, ports.signature.outputs, buffer.read(slots)[-1:], None)
        )
        buffer.close()
        return json.loads(b"".join(parts))["outputs"][0]["data"]

    np.testing.assert_array_equal(np.float32(asyncio.run(through())), values.ravel())


LONG = f"[{'1,' * 200_000}2]"


@pytest.mark.parametrize("data", ["[1,2]", LONG], ids=["short", "long"])
@pytest.mark.parametrize("mark", [b"", BOM_UTF8])
def test_constants_are_numbers_in_data_and_text_in_strings(data, mark):
    data = data.replace("1,", "NaN,-Infinity,Infinity,")
    values = json.loads(data)
    text = mark + request(data, [len(values)], rest=',"id":"NaN Infinity é","other":NaN')
    asked = asyncio.run(decode(text, interface([0])))
    assert asked.id == "NaN Infinity é"
    np.testing.assert_array_equal(asked.inputs[0].joined(), values)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'{"inputs":[' + b"{}," * 10**6 + b"{}]}", "apart from the numbers of its tensors"),
        (request(LONG, [200_001], rest=f',"id":"{"a" * 300_000}"'), "apart from the numbers of its tensors"),
        (request("[" * 10**6, [1]), "nested more than 64 deep"),
        (request("[1]", [1], rest=',"other":' + "[" * 9000), "nested more than 64 deep"),
        (request(LONG, [200_001])[:-9], "not valid JSON"),
        (request(LONG.replace("2", "1NaN"), [200_001]), "not valid JSON"),
        (request(LONG.replace("2", '"2"'), [200_001]), 'expected FP32 values, got "2"'),
        (request(LONG, [200_001]).replace(b'"shape"', b'"form"'), "invalid input 'x': .* field `shape`"),
        (LONG.encode(), "Expected `object`, got `array`"),
    ],
    ids=range(9),
)
def test_a_long_request_that_is_wrong_says_why(text, message):
    with pytest.raises(BadRequestError, match=message):
        asyncio.run(decode(text, interface([0])))


def test_each_input_of_a_long_request_gets_its_own_data():
    ports = tuple(Port(name, ElementType.INT64, (None,)) for name in "abc")
    values = {"c": [2**63 - 1] * 9000, "a": [7], "b": [*range(50_000)]}
    inputs = [{"name": name, "datatype": "INT64", "shape": [len(data)], "data": data} for name, data in values.items()]
    text = json.dumps({"data": [1], "inputs": inputs}, indent=1).encode()
    asked = asyncio.run(decode(text, Interface.of(Signature(ports, ports), TritonConfig())))
    assert [tensor.joined().tolist() for tensor in asked.inputs] == [values[name] for name in "abc"]
