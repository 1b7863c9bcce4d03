"""An update that has come only in part is held back, and a whole one takes over by itself."""

import itertools
import os
import shutil
import subprocess
from pathlib import Path

import onnx
import pytest

from inferd.extents import last_byte_on_disk
from support.daemon import eventually, put, serving
from support.versions import checksums, one_file, two_files

needs_rsync = pytest.mark.skipif(not shutil.which("rsync"), reason="rsync is not installed")
_numbers = itertools.count()


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("partial")
    (scratch / "models").mkdir()
    with serving(scratch / "models", scratch, "repository.removal_delay=0") as running:
        yield running


class Served:
    """A model of its own for one test."""

    def __init__(self, daemon, files, name=None):
        self.daemon, self.name = daemon, name or f"m{next(_numbers)}"
        self.folder = daemon.models / self.name
        self.path = self.folder / "model.onnx"
        if files:
            self.put(files)
            daemon.entry(self.name, "READY")

    def put(self, files, *names):
        for name in names or files:
            put(self.folder / name, files[name])

    def overwrite(self, content, name="model.onnx"):
        """As `scp` does, with no truncation."""
        with (self.folder / name).open("r+b") as file:
            file.write(content)

    @property
    def reason(self):
        return self.daemon.entry(self.name, "READY").get("reason", "")

    def is_held(self, why, amount):
        eventually(lambda: why in self.reason)
        assert self.daemon.amount(self.name) == amount

    def comes_to(self, amount):
        eventually(lambda: self.daemon.amount(self.name) == amount and not self.reason)

    def is_looked_at(self):
        """Returns once the daemon has dealt with all that has happened to the files. Models load in their order."""
        Served(self.daemon, {"model.onnx": one_file(1, 1)}, f"z{next(_numbers)}")


def run(*command):
    subprocess.run(command, check=True)


def cut_off(content):
    return content[: len(content) * 3 // 4]


MIXED, CUT = "only some of its files have been replaced", "still ends with its old weights"


@pytest.mark.parametrize("order", [("model.onnx", "weights"), ("weights", "model.onnx")], ids=lambda order: order[0])
def test_a_graph_and_its_weights_wait_for_each_other(daemon, order):
    model, new = Served(daemon, two_files(1, 10)), two_files(2, 20)
    with daemon.traffic(model.name) as seen:
        model.put(new, order[0])
        model.is_held(f"{order[1]} did not come with {order[0]}", 11)
        model.put(new, order[1])
        eventually(lambda: 22 in seen)
    assert seen == {11, 22}
    assert daemon.metric("model_loads_total", model=model.name, outcome="refused") == 0


def test_neither_chmod_nor_the_same_part_again_nor_its_own_checksum_confirms_a_mixture(daemon):
    model, new = Served(daemon, two_files(1, 10)), two_files(2, 20)
    model.put(new, "model.onnx")
    model.is_held(MIXED, 11)
    model.put(new, "model.onnx")
    put(model.folder / "model.onnx.sha256", checksums({"model.onnx": new["model.onnx"]}))
    run("chmod", "-R", "g+w", model.folder)
    model.is_looked_at()
    model.is_held(MIXED, 11)


def test_an_update_that_was_undone_is_no_part_of_the_next(daemon):
    model, new = Served(daemon, old := two_files(1, 10)), two_files(2, 20)
    model.put(new, "model.onnx")
    model.is_held(MIXED, 11)
    model.put(old, "model.onnx")
    model.is_looked_at()
    model.comes_to(11)
    model.put(new, "weights")
    model.is_held(MIXED, 11)


def test_weights_that_outlive_their_graph_are_not_the_next_one_s(daemon):
    model = Served(daemon, two_files(1, 10))
    model.path.unlink()
    eventually(lambda: not daemon.states(model.name))
    model.put(two_files(2, 20), "model.onnx")
    assert MIXED in daemon.entry(model.name, "UNAVAILABLE")["reason"]


def test_a_graph_that_training_left_as_it_was_may_come_well_before_its_weights(daemon):
    both = ("first", "last")
    model, new = Served(daemon, old := two_files(1, 10, both)), two_files(2, 20, both)
    assert new["model.onnx"] == old["model.onnx"]
    model.put(new, "model.onnx")
    model.is_looked_at()
    model.put(new, "weights")
    model.comes_to(22)


def test_frozen_weights_that_are_copied_with_their_time_have_come_too(daemon, tmp_path):
    model = Served(daemon, {})
    for first in (1, 2):
        for name, content in two_files(first, 10).items():
            put(tmp_path / model.name / name, content)
        os.utime(tmp_path / model.name / "weights", (9, 9))
        run("cp", "-a", tmp_path / model.name, daemon.models)
        model.comes_to(first + 10)


CONFIRMATIONS = {
    "touch": lambda model: run("touch", model.path),
    "utime": lambda model: model.path.touch(),
    "touch all": lambda model: run("touch", *model.folder.iterdir()),
    "checksums": lambda model: put(
        model.folder / "model.sha256", checksums({path.name: path.read_bytes() for path in model.folder.iterdir()})
    ),
    "load": lambda model: model.daemon.request("POST", f"/v2/repository/models/{model.name}/load"),
}


@pytest.mark.parametrize("confirm", CONFIRMATIONS.values(), ids=CONFIRMATIONS)
def test_a_change_that_was_meant_is_confirmed_and_the_next_is_not(daemon, confirm):
    mixed, cut = Served(daemon, two_files(1, 10)), Served(daemon, {"model.onnx": one_file(1, 10)})
    mixed.put(two_files(2, 10), "model.onnx")
    cut.overwrite(one_file(2, 10))
    for model, why in ((mixed, MIXED), (cut, CUT)):
        model.is_held(why, 11)
        confirm(model)
        model.comes_to(12)
        (model.folder / "model.sha256").unlink(missing_ok=True)
    mixed.put(two_files(3, 10), "model.onnx")
    cut.overwrite(cut_off(one_file(3, 30)))
    mixed.is_held(MIXED, 12)
    cut.is_held(CUT, 12)


def test_a_touch_right_after_the_copy_confirms_it(daemon):
    model = Served(daemon, two_files(1, 10))
    model.put(two_files(2, 10), "model.onnx")
    run("touch", model.path)
    model.comes_to(12)


def test_an_overwrite_that_was_cut_off_waits_for_a_whole_one(daemon):
    model, new = Served(daemon, {"model.onnx": one_file(1, 10)}), one_file(2, 20)
    with daemon.traffic(model.name) as seen:
        model.overwrite(new[: len(new) // 4])
        model.is_held(CUT, 11)
        model.overwrite(cut_off(new))
        model.path.chmod(0o664)
        model.is_looked_at()
        model.is_held(CUT, 11)
        model.overwrite(new)
        eventually(lambda: 22 in seen)
    assert seen == {11, 22}


def test_weights_whose_copy_broke_off_in_their_frozen_part_have_not_come(daemon):
    both = ("first", "last")
    model, new = Served(daemon, two_files(1, 10, both)), two_files(1, 20, both)
    model.overwrite(new["weights"][:1000], "weights")
    put(model.path, new["model.onnx"] + onnx.ModelProto(doc_string="retrained").SerializeToString())
    model.is_held(MIXED, 11)


def test_a_copy_that_is_cut_off_over_files_that_were_held_back(daemon):
    model, newest = Served(daemon, two_files(1, 10)), two_files(3, 30)
    model.put(two_files(2, 20), "weights")
    model.is_held(MIXED, 11)
    model.overwrite(cut_off(newest["weights"]), "weights")
    model.put(newest, "model.onnx")
    model.is_held(CUT, 11)


def test_moving_a_file_that_was_cut_off_does_not_make_it_whole(daemon):
    model = Served(daemon, {"model.onnx": one_file(1, 10)})
    model.overwrite(cut_off(one_file(2, 20)))
    model.is_held(CUT, 11)
    model.path.rename(model.folder / "aside").rename(model.path)
    model.is_looked_at()
    model.is_held(CUT, 11)


def test_links_are_switched_together_and_a_load_confirms_only_one_switch(daemon):
    def switch(name, number):
        run("ln", "-sfn", daemon.models.parent / f"blobs/{number}.{name}", model.folder / name)

    for number in (1, 2, 3):
        for name, content in two_files(number, 10 * number).items():
            put(daemon.models.parent / f"blobs/{number}.{name}", content)
    model = Served(daemon, {})
    model.folder.mkdir()
    model.is_looked_at()
    for name in ("weights", "model.onnx"):
        switch(name, 1)
    model.comes_to(11)
    switch("weights", 2)
    model.is_held(MIXED, 11)
    CONFIRMATIONS["load"](model)
    switch("model.onnx", 3)
    model.is_held(MIXED, 21)


def test_a_graph_under_a_new_name_waits_for_its_weights_too(daemon):
    model = Served(daemon, two_files(1, 10))
    put(model.folder / "v2.onnx", two_files(2, 20)["model.onnx"])
    model.path.unlink()
    model.is_held(MIXED, 11)


def test_weights_that_an_earlier_model_left_behind_have_not_come(daemon):
    model = Served(daemon, two_files(1, 10))
    put(model.path, one_file(2, 20))
    model.comes_to(22)
    model.put(two_files(3, 30), "model.onnx")
    model.is_held(MIXED, 22)


def test_only_the_files_of_a_version_that_serves_are_in_use_and_they_take_no_descriptor(daemon):
    model = Served(daemon, {"1/model.onnx": one_file(1, 10)})
    model.put({"2/model.onnx": one_file(2, 20)})
    model.comes_to(22)
    maps = Path(f"/proc/{daemon.process.pid}/maps")
    eventually(lambda: f"{model.folder}/1/" not in maps.read_text())
    assert not [target for target in daemon.kernel_view.descriptors() if str(model.folder) in target]


def test_a_file_of_weights_that_was_cut_off_is_held_back_too(daemon):
    model, new = Served(daemon, two_files(1, 10)), two_files(2, 20)
    model.overwrite(new["model.onnx"])
    model.overwrite(cut_off(new["weights"]), "weights")
    model.is_held("weights was overwritten in place", 11)


@pytest.mark.parametrize(
    "command",
    [
        "cp",
        "mv",
        "install",
        "cp --remove-destination",
        pytest.param("rsync --ignore-times", marks=needs_rsync),
        pytest.param("rsync --ignore-times --archive --inplace", marks=needs_rsync),
    ],
)
def test_a_retrained_model_that_keeps_its_last_weights_takes_over_after_a_whole_copy(daemon, tmp_path, command):
    model = Served(daemon, {"model.onnx": one_file(1, 10)})
    for first in (2, 3):
        put(source := tmp_path / "model.onnx", one_file(first, 10))
        os.utime(source, (first, first))
        run(*command.split(), source, model.path)
        model.comes_to(first + 10)


def test_a_whole_copy_while_the_daemon_was_stopped_is_known_by_its_place_on_the_disk(models, tmp_path):
    with serving(models, tmp_path) as daemon:
        path = Served(daemon, {"model.onnx": one_file(1, 10)}, "m").path
    before = last_byte_on_disk(path)
    put(path, one_file(2, 10))
    if last_byte_on_disk(path) == before:
        pytest.skip("the file system has used the same blocks again, or does not tell")
    with serving(models, tmp_path) as daemon:
        assert daemon.amount("m") == 12


def test_files_that_were_made_anew_while_the_daemon_was_stopped_are_whole(models, tmp_path):
    for first in (1, 2):
        for name, content in two_files(first, 10).items():
            put(tmp_path / "m" / name, content)
        os.utime(tmp_path / "m/weights", (9, 9))
        shutil.rmtree(models / "m", ignore_errors=True)
        run("cp", "-a", tmp_path / "m", models)
        with serving(models, tmp_path) as daemon:
            assert daemon.amount("m") == first + 10


def test_what_is_held_back_stays_so_through_a_restart(models, tmp_path):
    with serving(models, tmp_path) as daemon:
        mixed, cut = Served(daemon, two_files(1, 10), "mixed"), Served(daemon, {"model.onnx": one_file(1, 10)}, "cut")
        mixed.put(two_files(2, 20), "model.onnx")
        mixed.is_held(MIXED, 11)
    cut.overwrite(cut_off(one_file(2, 20)))
    with serving(models, tmp_path) as mixed.daemon:
        cut.daemon = mixed.daemon
        mixed.is_held(MIXED, 11)
        cut.is_held(CUT, 11)
        cut.put({"model.onnx": one_file(2, 10)})
        cut.comes_to(12)
    for plan in (tmp_path / "cache").glob("*.plan"):
        plan.unlink()
    with serving(models, tmp_path) as daemon:
        assert MIXED in daemon.entry("mixed", "UNAVAILABLE")["reason"]
