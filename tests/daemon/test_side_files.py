"""Labels and `config.pbtxt` take over together with their model."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.daemon import eventually, put, request_of, serving
from support.versions import checksums, ranker

#: Each model goes with its own labels, and then its best class is "right".
OLD = {"model.onnx": ranker(0), "labels.txt": b"right\nb\nnew model with old labels\n"}
NEW = {"model.onnx": ranker(2), "labels.txt": b"old model with new labels\nb\nright\n"}
CLASSIFY = request_of(0) | {"outputs": [{"name": "y", "parameters": {"classification": 1}}]}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("side_files")
    (scratch / "models").mkdir()
    with serving(scratch / "models", scratch) as running:
        yield running


def best(daemon, name):
    """The index and the label."""
    return daemon.infer(name, CLASSIFY).data[0].partition(":")[2]


def serve(daemon, name, model="model.onnx"):
    put(daemon.models / name / "labels.txt", OLD["labels.txt"])
    put(daemon.models / name / model, OLD["model.onnx"])
    daemon.entry(name, "READY")
    return daemon.models / name


def reasons(daemon, name):
    return " ".join(entry.get("reason", "") for entry in daemon.index() if entry["name"] == name)


def load(daemon, name):
    return daemon.request("POST", f"/v2/repository/models/{name}/load")


def test_no_reply_pairs_a_model_with_the_other_one_s_labels(daemon):
    def swap(name, old_place, new_place, order):
        folder, seen = serve(daemon, name, old_place), set()
        for file in order:
            put(folder / (new_place if file == "model.onnx" else file), NEW[file])
            pause_ends = time.monotonic() + 1
            while time.monotonic() < pause_ends:
                seen.add(best(daemon, name))
                time.sleep(0.02)
        eventually(lambda: seen.add(best(daemon, name)) or "2:right" in seen)
        return seen

    places = [("model.onnx", "model.onnx"), ("1/model.onnx", "2/model.onnx")]
    ways = [(*each, order) for each in places for order in (sorted(NEW), sorted(NEW, reverse=True))]
    with ThreadPoolExecutor(len(ways)) as pool:
        swaps = [pool.submit(swap, f"swap{number}", *way) for number, way in enumerate(ways)]
    assert [each.result() for each in swaps] == [{"0:right", "2:right"}] * len(ways)


def test_labels_alone_and_a_model_alone_each_take_effect(daemon):
    put(serve(daemon, "edited") / "labels.txt", b"renamed\nb\nc\n")
    put(serve(daemon, "retrained") / "model.onnx", ranker(1))
    eventually(lambda: (best(daemon, "edited"), best(daemon, "retrained")) == ("0:renamed", "1:b"))
    assert daemon.metric("model_loads_total", model="edited", outcome="ready") == 1


def test_labels_wait_while_a_newer_model_is_refused_also_through_a_restart(models, tmp_path):
    places = {"same": "1/model.onnx", "higher": "2/model.onnx"}
    with serving(models, tmp_path) as daemon:
        for name, place in places.items():
            put(serve(daemon, name, "1/model.onnx") / place, NEW["model.onnx"][:40])
            put(models / name / "labels.txt", NEW["labels.txt"])
            assert load(daemon, name).status == 400
        eventually(lambda: "may belong to a newer version" in reasons(daemon, "higher"))
        assert [best(daemon, name) for name in places] == ["0:right"] * 2
    with serving(models, tmp_path) as daemon:
        assert [best(daemon, name) for name in places] == ["0:right"] * 2
        put(models / "same/1/model.onnx", NEW["model.onnx"])
        shutil.rmtree(models / "higher/2")
        eventually(lambda: [best(daemon, name) for name in places] == ["2:right", "0:old model with new labels"])


@pytest.mark.parametrize("temporary", ["2/.model.onnx.aB3xYz", "1/.weights.aB3xYz", "1/model.onnx.part"])
def test_labels_wait_for_a_model_that_is_being_copied_also_if_that_breaks_off(daemon, temporary):
    folder = serve(daemon, name := f"slow {temporary[2:9]}", "1/model.onnx")
    (folder / "2").mkdir()
    load(daemon, name)
    with (folder / temporary).open("wb", buffering=0) as file:
        file.write(NEW["model.onnx"])
        put(folder / "labels.txt", NEW["labels.txt"])
        eventually(lambda: "may belong to a newer version" in reasons(daemon, name))
        (folder / temporary).unlink()
    eventually(lambda: "whose copy broke off" in reasons(daemon, name))
    assert best(daemon, name) == "0:right"
    put(folder / "2/model.onnx", NEW["model.onnx"])
    eventually(lambda: best(daemon, name) == "2:right")


def test_labels_wait_for_a_version_of_which_only_the_weights_have_come(daemon):
    folder = serve(daemon, "begun", "1/model.onnx")
    put(folder / "2/weights", b"1234")
    put(folder / "labels.txt", NEW["labels.txt"])
    assert "may belong to a newer version" in load(daemon, "begun").error[1]
    assert best(daemon, "begun") == "0:right"


@pytest.mark.parametrize("first", NEW)
def test_checksums_hold_either_back_until_the_other_has_come(daemon, first):
    folder = serve(daemon, name := f"checked {first}")
    put(folder / "model.sha256", checksums(NEW))
    put(folder / first, NEW[first])
    assert "model.sha256 asks for" in load(daemon, name).error[1]
    assert best(daemon, name) == "0:right"
    for file, content in NEW.items():
        put(folder / file, content)
    eventually(lambda: best(daemon, name) == "2:right")


@pytest.mark.parametrize(
    ("file", "content"),
    [("1/model.onnx", ranker(3, classes=4)), ("2/model.onnx", ranker(3, classes=4)), ("labels.txt", b"a\nb\nc\nd\n")],
    ids=["overwritten", "higher", "labels"],
)
def test_a_version_that_does_not_fit_its_labels_replaces_none_that_does(daemon, request, file, content):
    folder = serve(daemon, name := f"misfit {request.node.callspec.id}", "1/model.onnx")
    put(folder / file, content)
    assert "its labels do not fit it" in load(daemon, name).error[1]
    assert best(daemon, name) == "0:right"
    put(folder / "2/model.onnx", ranker(3, classes=4))
    put(folder / "labels.txt", b"a\nb\nc\nd\n")
    eventually(lambda: best(daemon, name) == "3:d")


def test_a_first_version_serves_tensors_whatever_its_labels(daemon):
    put(daemon.models / "first/labels.txt", b"a\nb\n")
    put(daemon.models / "first/model.onnx", ranker(1))
    daemon.entry("first", "READY")
    assert daemon.infer("first", request_of(0)).data == [0, 1, 0]
    assert "has 2 labels, and the model has 3 classes" in daemon.infer("first", CLASSIFY).error[1]


def test_a_new_config_is_not_put_on_the_old_model(daemon):
    folder = serve(daemon, "configured", "1/model.onnx")
    put(folder / "1/model.onnx", b"broken")
    put(folder / "config.pbtxt", b'output { name: "y" dims: [1, 3] reshape { shape: [3] } }')
    assert load(daemon, "configured").status == 400
    assert daemon.infer("configured", request_of(0)).json["outputs"][0]["shape"] == [3]
    put(folder / "1/model.onnx", NEW["model.onnx"])
    assert load(daemon, "configured").status == 200
    assert daemon.infer("configured", request_of(0)).json["outputs"][0]["shape"] == [1, 3]
