"""Labels and normalisation that a file carries."""

import io
import zipfile

import numpy as np
import pytest
from click.testing import CliRunner

from formats.tflite.cases import real
from formats.tflite.comparing import executor_of
from formats.tflite.network import Net
from inferd.cli.commands import commands
from support.flat import flatbuffer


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
