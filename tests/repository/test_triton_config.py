"""Triton's model configuration, as text and as JSON."""

import pytest

from inferd.config import Config
from inferd.graph import ElementType
from inferd.graph.model import Port, Signature
from inferd.labels import Labels
from inferd.modelfiles.interface import Interface
from inferd.modelfiles.triton_config import TritonConfig
from inferd.repository.source.side_files import DirectoryReader
from support.daemon import put


def parsed(text):
    return TritonConfig.from_text(text.encode())


def interface(text, x, y):
    ports = [(Port(name, ElementType.FLOAT32, shape),) for name, shape in (("x", x), ("y", y))]
    return Interface.of(Signature(*ports), parsed(text))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_comment_ends_with_its_line(line_end):
    assert parsed(f"\ufeff# A comment.{line_end}max_batch_size: 4{line_end}").max_batch_size == 4


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('ensemble_scheduling { step { model_name: "a" } }', "ensemble_scheduling"),
        ('batch_input { target_name: "n" }', "batch_input"),
        ('batch_output { target_name: "y" }', "batch_output"),
        ('input { name: "x" allow_ragged_batch: true }', "input.allow_ragged_batch"),
        ('output { name: "y" is_shape_tensor: True }', "output.is_shape_tensor"),
        ('input { name: "x" is_non_linear_format_io: 1 }', "input.is_non_linear_format_io"),
        (
            'sequence_batching { state { input_name: "h" output_name: "g" initial_state { data_file: "h.bin" } } }',
            "initial_state.data_file",
        ),
        ('sequence_batching { control_input { name: "START" } }', "sequence_batching.control_input"),
        ("model_transaction_policy { decoupled: true }", "model_transaction_policy.decoupled"),
        ('model_repository_agents { agents { name: "decrypt" } }', "model_repository_agents"),
        ('model_operations { op_library_filename: "a.so" }', "model_operations"),
        ('backend: "dali"', "the backend 'dali'"),
        ('backend: "tensorrtllm"', "the backend 'tensorrtllm'"),
        ('backend: "pytorch" runtime: "model.py"', "the runtime 'model.py'"),
        ('default_model_filename: "../1/model.onnx"', "outside the version's folder"),
        ('input { name: "x" dims: [2, -1] reshape { shape: [-1, 2] } }', "input 'x': dims and reshape"),
        ('input { name: "x" format: NHWC }', "format: expected one of"),
    ],
)
def test_a_refusal_names_its_cause(text, named):
    with pytest.raises(ValueError, match=named):
        parsed(text)


def test_keys_with_their_empty_values_are_neither_refused_nor_logged():
    printed = {
        "platform": "onnxruntime_onnx",
        "runtime": "",
        "batch_input": [],
        "model_transaction_policy": {"decoupled": False},
        "cc_model_filenames": {},
        "input": [{"name": "x", "dims": ["3"], "is_shape_tensor": False, "optional": False}],
        "instance_group": [{"count": 2}],
    }
    config = TritonConfig.from_json(printed)
    assert (config.ignored, config.inputs[0].dims) == (("instance_group",), (3,))


def test_an_empty_reshape_leaves_only_the_batch():
    ports = " ".join(
        f'{role} {{ name: "{name}" dims: 1 reshape {{}} }}' for role, name in (("input", "x"), ("output", "y"))
    )
    seen = interface(f"max_batch_size: 2 {ports}", (None,), (None,))
    assert (seen.input_reshapes[0].apply((5, 1)), seen.output_reshapes[0].apply((5,))) == ((5,), (5, 1))


def test_a_scalar_is_a_tensor_of_one_element():
    seen = interface('input { name: "x" dims: 1 } output { name: "y" dims: [1, 1] }', (), ())
    assert (seen.input_reshapes[0].apply((1,)), seen.output_reshapes[0].apply(())) == ((), (1, 1))


def test_a_configuration_that_has_just_gone_stays_in_force_until_its_model_is_asked_for(tmp_path):
    put(tmp_path / "m/config.pbtxt", b'default_model_filename: "small.onnx" version_policy { all {} }')
    for name in ("model.onnx", "small.onnx"):
        put(tmp_path / "m/1" / name)
    reader = DirectoryReader(tmp_path)
    before = reader.read_first(Config())
    (tmp_path / "m/config.pbtxt").unlink()
    during = reader.read(Config(), (), {})
    assert (during.scan.models, during.triton) == (before.scan.models, before.triton)
    assert reader.read(Config(), (), {}, ["m"]).scan.models["m"][1].path.name == "model.onnx"


def test_a_label_file_is_read_through_a_link_to_the_model_s_folder(tmp_path):
    put(tmp_path / "release/config.pbtxt", b'output { name: "y" label_filename: "names" }')
    put(tmp_path / "release/names", b"a")
    put(tmp_path / "release/1/model.onnx")
    (tmp_path / "models").mkdir()
    (tmp_path / "models/m").symlink_to(tmp_path / "release")
    listing = DirectoryReader(tmp_path / "models").read_first(Config())
    assert listing.side_files["m", 1].content.labels["y"].lines == ("a",)


def test_where_dims_contradict_the_file_it_counts():
    seen = interface('input { name: "x" dims: 4 } output { name: "z" dims: 1 }', (3,), (3,))
    assert (seen.signature.inputs[0].shape, seen.default_outputs, len(seen.contradictions)) == ((3,), (0,), 2)


@pytest.mark.parametrize(
    ("x", "y", "batch"), [((None, 3), (None,), 4), ((None,), (None,), 0), ((None, 3), (2,), 0), ((1, 3), (1, 3), 0)]
)
def test_the_batch_of_a_model_with_no_configuration(x, y, batch):
    assert interface("", x, y).max_batch_size == batch


def test_an_unexpected_error_in_one_model_s_files_hides_no_other(tmp_path, monkeypatch):
    def parse(source, content):
        raise KeyError(source)

    monkeypatch.setattr(Labels, "parse", parse)
    for name in ("a/model.onnx", "a/labels.txt", "b/model.onnx"):
        put(tmp_path / name, b"x")
    listing = DirectoryReader(tmp_path).read_first(Config())
    assert (list(listing.scan.models), listing.problems()) == (["a", "b"], ["a/labels.txt: KeyError('a/labels.txt')"])
