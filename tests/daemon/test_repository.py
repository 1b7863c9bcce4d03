"""The model directory: its layouts, and changes to it while the daemon runs."""

import os
import shutil

import pytest

from inferd.repository.source.layout import scan_directory
from support.daemon import eventually, put, request_of, serving
from support.models import adder, model_file


def test_what_a_scan_finds_skips_and_ignores(models):
    names = """
        a.onnx a.labels.txt .hidden.onnx b/any.TFLITE b/notes.txt c/1/model.pte c/10/model.pte c/10/old.pte
        c/01/model.pte c/.2/model.pte d.onnx d.tflite e.onnx e/model.onnx
        f/x.onnx f/y.onnx g/1/deep/model.onnx stats.pte
    """
    for name in names.split():
        put(models / name)
    put(models / os.fsdecode(b"\xff.onnx"))
    scan = scan_directory(models, lambda name: None)
    found = {
        (name, version): each.conflict or str(each.path.relative_to(models))
        for name, versions in scan.models.items()
        for version, each in versions.items()
    }
    assert found == {
        ("a", 1): "a.onnx",
        ("b", 1): "b/any.TFLITE",
        ("c", 1): "c/1/model.pte",
        ("c", 10): "c/10/model.pte",
        ("d", 1): "d.onnx and d.tflite claim to be the same version: keep one",
        ("e", 1): "e.onnx and e/model.onnx claim to be the same version: keep one",
        ("f", 1): "f/x.onnx and f/y.onnx claim to be the same version: keep one",
    }
    assert sorted(text for texts in scan.skipped.values() for text in texts) == [
        "?.onnx is skipped: its name is not UTF-8",
        "c/01/model.pte is skipped: its folder's name is not a version number, such as 1",
        "c/10/old.pte is skipped: model.pte is served instead",
        "g/1/deep/model.onnx is skipped: it lies too deep",
        "stats.pte is skipped: a model cannot be called 'stats'",
    ]


@pytest.fixture
def live(models, tmp_path):
    """With no periodic rescan, so that it is inotify that is tested."""
    with serving(models, tmp_path, "repository.rescan_interval=9999", "repository.removal_delay=0") as daemon:
        yield daemon


@pytest.mark.parametrize("place", ["m.onnx", "m/model.onnx", "m/3/model.onnx"])
def test_a_model_is_added_replaced_and_removed(live, place):
    put(live.models / place, adder(1))
    eventually(lambda: live.amount("m") == 1)
    put(live.models / place, adder(2))
    eventually(lambda: live.amount("m") == 2)
    put(live.models / ".new", adder(3))
    (live.models / ".new").rename(live.models / place)
    eventually(lambda: live.amount("m") == 3)
    (live.models / place).unlink()
    eventually(lambda: live.index() == [])
    assert live.get("/v2/models/m").status == 404
    eventually(lambda: b'model="m"' not in live.get("/metrics").body)


def test_the_highest_version_that_loads_is_served(live):
    put(live.models / "m/2/model.onnx", adder(2))
    eventually(lambda: live.amount("m") == 2)
    put(live.models / "m/10/model.onnx", adder(10))
    eventually(lambda: live.amount("m") == 10)
    put(live.models / "m/11/model.onnx")
    live.entry("m", "UNAVAILABLE")
    assert [(entry["version"], entry["state"], entry.get("reason")) for entry in live.index()] == [
        ("11", "UNAVAILABLE", "model.onnx is empty"),
        ("10", "READY", None),
        ("2", "UNAVAILABLE", "superseded by version 10"),
    ]
    assert [live.get(f"/v2/models/m/versions/{version}").status for version in (11, 10, 2)] == [503, 200, 404]
    shutil.rmtree(live.models / "m/10")
    eventually(lambda: live.amount("m") == 2)
    assert live.log.count("version 11 is refused") == 1


@pytest.mark.parametrize(
    ("policy", "before", "after"),
    [("all", {1, 2, 4}, {1, 2, 4, 5}), ("{latest = 2}", {2, 4}, {4, 5}), ("[1, 3, 5]", {1}, {1, 5})],
)
def test_version_policies(models, tmp_path, policy, before, after):
    def check(wanted):
        eventually(lambda: {version for version, state in daemon.states("m").items() if state == "READY"} == wanted)
        assert daemon.get("/v2/models/m").json["versions"] == [*map(str, sorted(wanted))]
        for address, version in [("m", max(wanted)), *((f"m/versions/{version}", version) for version in wanted)]:
            reply = daemon.infer(address, request_of(0))
            assert (reply.data, reply.json["model_version"]) == ([version], str(version))
        for version in {1, 2, 4} - wanted:
            assert daemon.infer(f"m/versions/{version}", request_of(0)).status == 404

    for version in (1, 2, 3, 4):
        put(models / f"m/{version}/model.onnx", b"broken" if version == 3 else adder(version))
    with serving(models, tmp_path, f"models.m.versions={policy}") as daemon:
        check(before)
        put(models / "m/5/model.onnx", adder(5))
        check(after)


def test_the_rescan_finds_what_inotify_cannot_see(models, tmp_path):
    put(tmp_path / "elsewhere/file", adder(1))
    (models / "m.onnx").hardlink_to(tmp_path / "elsewhere/file")
    with serving(models, tmp_path, "repository.rescan_interval=0.2") as daemon:
        put(tmp_path / "elsewhere/file", adder(2))
        eventually(lambda: daemon.amount("m") == 2)


def test_bad_models_are_unavailable_with_a_reason_and_the_others_serve(models, tmp_path):
    program = model_file("pte_conv").read_bytes()
    bad = {
        "cut.pte": (program[:-50], "truncated or corrupt file"),
        "empty.tflite": (b"", "is empty"),
        "text.pte": (b"this is not a model", "not an ExecuTorch program"),
        "other.pte": (program.replace(b"XnnpackBackend", b"CoreMLBackend2"), "unsupported delegate CoreMLBackend2"),
        "twice.pte": (program, "twice.onnx and twice.pte claim to be the same version"),
        "odd/v1/model.pte": (program, "not a version number"),
    }
    for name, (content, _) in {**bad, "twice.onnx": (b"", ""), "good.onnx": (adder(1), "")}.items():
        put(models / name, content)
    with serving(models, tmp_path, "models.god.max_queue=1") as daemon:
        assert daemon.log.count("[models.god] is in the config, but there is no such model") == 1
        for name, (_, reason) in bad.items():
            assert reason in daemon.entry(name.replace("/", ".").partition(".")[0], "UNAVAILABLE")["reason"]
            assert daemon.log.count(reason) == 1
        assert daemon.amount("good") == 1


def test_links_are_followed_when_they_or_their_targets_change(tmp_path):
    for name, amount in (("target.onnx", 1), ("second/m.onnx", 3)):
        put(tmp_path / "store" / name, adder(amount))
    (tmp_path / "store/first").mkdir()
    (tmp_path / "store/first/m.onnx").symlink_to(tmp_path / "store/target.onnx")
    (tmp_path / "current").symlink_to(tmp_path / "store/first")
    with serving(tmp_path / "current", tmp_path, "repository.rescan_interval=9999") as daemon:
        put(tmp_path / "store/target.onnx", adder(2))
        eventually(lambda: daemon.amount("m") == 2)
        (tmp_path / "next").symlink_to(tmp_path / "store/second")
        (tmp_path / "next").rename(tmp_path / "current")
        eventually(lambda: daemon.amount("m") == 3)


def test_an_unreadable_file_is_tried_again_when_its_permissions_change(models, tmp_path):
    put(models / "m.onnx", adder(1))
    (models / "m.onnx").chmod(0)
    with serving(models, tmp_path, "repository.rescan_interval=9999", unprivileged=True) as daemon:
        assert daemon.entry("m", "UNAVAILABLE")["reason"] == "cannot read m.onnx: Permission denied"
        (models / "m.onnx").chmod(0o644)
        eventually(lambda: daemon.amount("m") == 1)


def test_the_index_is_complete_from_the_first_answer_and_a_restart_compiles_nothing(models, tmp_path):
    for name in "abc":
        put(models / f"{name}.onnx", adder(ord(name)))
    for how in ("compiled", "from the cache"):
        with serving(models, tmp_path, wait=False) as daemon:
            assert [(entry["name"], entry["state"] in ("LOADING", "READY")) for entry in daemon.index()] == [
                (n, True) for n in "abc"
            ]
            eventually(lambda: daemon.amount("c") == ord("c"))
            eventually(lambda how=how: daemon.log.count(how) == 3)
