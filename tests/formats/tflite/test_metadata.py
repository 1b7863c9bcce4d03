"""Labels, normalisation and score calibration that a file carries."""

import io
import zipfile

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

from formats.tflite.cases import real
from formats.tflite.comparing import executor_of
from formats.tflite.network import Net, Spec
from inferd.cli.commands import commands
from inferd.errors import SetupError
from support.flat import flatbuffer
from support.vision import predicted, saved


def metadata(kind=2):
    normalization = {0: np.uint8(1), 1: {0: np.float32([127.5]), 1: np.float32([1, 2, 4])}}
    files = [{0: "about.txt", 2: np.int8(1)}, *({0: name, 2: np.int8(kind)} for name in ("labels.txt", "fr.txt"))]
    return flatbuffer({3: [{2: [{4: [normalization]}], 3: [{6: files}]}]}, b"M001")


def described_model(description, labels="\ufeffcat\r\n\nbéret\n"):
    net = Net()
    net.returns(net.add("NEG", real(1, 3))).metadata["TFLITE_METADATA"] = description
    file = io.BytesIO(net.content())
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("fr.txt", "chat")
        archive.writestr("labels.txt", labels)
    return file.getvalue()


def ports(content, folder):
    signature = executor_of(content, folder, drivers=("reference",)).description.methods["forward"]
    return *signature.inputs, *signature.outputs


@pytest.mark.parametrize(("kind", "name_values"), [(2, False), (3, True)])
def test_ports_are_described(tmp_path, kind, name_values):
    image, scores = ports(described_model(metadata(kind)), tmp_path)
    assert (image.mean, image.std, image.labels) == ((127.5,), (1, 2, 4), ())
    assert (scores.labels, scores.labels_name_values, scores.mean) == (("cat", "", "béret"), name_values, ())


def test_explain_shows_them(tmp_path):
    (tmp_path / "pets.tflite").write_bytes(described_model(metadata()))
    output = CliRunner().invoke(commands, ["explain", str(tmp_path / "pets.tflite")]).output
    assert "normalised by mean 127.5 and std 1 2 4" in output
    assert "3 labels from 'cat' to 'béret'" in output


def test_labels_that_expand_past_the_limit_are_dropped(tmp_path):
    assert ports(described_model(metadata(), "\n" * 2**23), tmp_path)[1].labels == ()


def test_damage_costs_only_the_description(tmp_path):
    whole, content = metadata(), described_model(metadata())
    start, random, labelled = content.index(whole), np.random.default_rng(0), set()
    places = [*range(start, start + len(whole)), *range(content.index(b"PK\3\4"), len(content))]
    for place in random.choice(places, 120, replace=False):
        damaged = bytearray(content)
        damaged[place] ^= int(random.integers(1, 256))
        labelled.add(bool(ports(damaged, tmp_path)[1].labels))
    assert labelled == {False, True}
    assert ports(content[:-30], tmp_path)[0].mean == (127.5,)


#: The models below give the scores 0.8, 0.6 and 0.2 for it.
PLAIN = saved(Image.new("RGB", (8, 8), (204, 153, 51)))
SIGMOIDS = "0.9,2,-1\n\n1,1,0.5,0.3"


def scores_of(transformation=None, threshold=None):
    """The metadata of an output."""
    units = []
    if transformation is not None:
        units.append({0: np.uint8(2), 1: {0: np.int8(transformation), 1: np.float32(0.125)}})
    if threshold is not None:
        units.append({0: np.uint8(3), 1: {0: np.float32(threshold)}})
    return {4: units, 6: [{0: "labels.txt", 2: np.int8(2)}, {0: "calibration.csv", 2: np.int8(4)}]}


def written(folder, net, outputs, sigmoids=SIGMOIDS, labels="cat\ndog\nfox"):
    image = {4: [{0: np.uint8(1), 1: {0: np.float32([0]), 1: np.float32([255])}}]}
    net.metadata["TFLITE_METADATA"] = flatbuffer({3: [{2: [image], 3: outputs}]}, b"M001")
    (file := folder / "m.tflite").write_bytes(net.content())
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", labels)
        archive.writestr("calibration.csv", sigmoids)
    return file


def classifier():
    """Its scores are the means of its input's channels."""
    net = Net()
    return net.returns(net.add("MEAN", Spec(shape=(1, 8, 8, 3)), [1, 2]))


def found(file, **options):
    return {each.label: each.confidence for each in predicted(file, PLAIN, **options)}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@pytest.mark.parametrize(("transformation", "transformed"), [(0, 0.8), (1, np.log(0.8)), (2, np.log(0.8 / 0.2))])
@pytest.mark.parametrize("sigmoids", [SIGMOIDS, SIGMOIDS.replace("\n", "\r\n") + "\r\n"], ids=["plain", "windows"])
def test_scores_are_calibrated(tmp_path, transformation, transformed, sigmoids):
    want = {"cat": 0.9 * sigmoid(2 * transformed - 1), "dog": 0.125, "fox": 0.125}
    assert found(written(tmp_path, classifier(), [scores_of(transformation)], sigmoids)) == pytest.approx(want, 1e-5)


@pytest.mark.parametrize("sigmoids", ["", "1,1,0", "1,1\n\n", "1,1,x\n\n", "-1,1,0\n\n", SIGMOIDS + "\n1,1,0"])
def test_raw_scores_never_pass_for_calibrated_ones(tmp_path, sigmoids):
    with pytest.raises(SetupError, match="score calibration of model 'm' is damaged"):
        found(written(tmp_path, classifier(), [scores_of(0)], sigmoids))


def test_the_file_s_threshold_holds_unless_another_is_given(tmp_path):
    file = written(tmp_path, classifier(), [scores_of(threshold=0.7)])
    assert list(found(file)) == ["cat"]
    assert list(found(file, min_confidence=0.5)) == ["cat", "dog"]


def test_the_file_s_own_labels_are_counted_too(tmp_path):
    with pytest.raises(SetupError, match="the metadata of model 'm' has 2 labels, and the model has 3 classes"):
        found(written(tmp_path, classifier(), [scores_of()], labels="cat\ndog"))


def test_a_detector_s_scores_are_calibrated_by_class_before_the_threshold(tmp_path):
    net = Net()
    scores = net.add("RESHAPE", net.add("MEAN", Spec(shape=(1, 8, 8, 3)), [1, 2]), [1, 1, 3])
    options = {"max_detections": 3, "max_classes_per_detection": 1, "num_classes": 3, "use_regular_nms": True}
    options |= {"nms_score_threshold": 0.1, "nms_iou_threshold": 0.5, **{f"{each}_scale": 1.0 for each in "yxhw"}}
    operands = np.zeros((1, 1, 4), np.float32), scores, np.float32([[0.5, 0.5, 0.5, 0.5]])
    net.returns(*net.add("TFLite_Detection_PostProcess", *operands, out=[Spec() for _ in range(4)], custom=options))
    outputs = [{}, {6: [{0: "labels.txt", 2: np.int8(3)}]}, scores_of(0, threshold=0.55), {}]
    file = written(tmp_path, net, outputs, "1,1,-0.7\n\n1,1,1")
    assert found(file) == pytest.approx({"fox": sigmoid(0.2 + 1)}, 1e-5)
