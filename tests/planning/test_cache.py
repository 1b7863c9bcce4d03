"""Plans through the cache."""

import os
import shutil

import pytest

from inferd.compiler.compiler import Compiler
from inferd.config import ModelSettings
from inferd.files import ModelFiles
from inferd.graph.enums import OptimizationLevel
from inferd.packed_weights import StoredWeights
from inferd.planning.cache import PlanCache
from inferd.planning.plan_file import MappedPlan
from inferd.runtime.executor import Executor
from inferd_xnnpack import XnnpackDriver
from support.models import FIXTURES, RUNNABLE, assert_close, model_file, recorded_cases


def through(folder, path, max_size=2**30, **settings):
    """The mapped model, and whether it had to be compiled."""
    file, _, is_new = Compiler(ModelFiles(path), ModelSettings(**settings)).plan_file(PlanCache(folder, max_size))
    with file:
        return MappedPlan(file.fileno()).model, is_new


def check(model, name):
    executor, state, (tolerance, cases) = Executor(model, ModelSettings()), {}, recorded_cases(name)
    for method, inputs, outputs in cases:
        assert_close(executor.run(method, inputs, state), outputs, tolerance)


@pytest.mark.parametrize("name", RUNNABLE)
def test_a_cached_plan_gives_the_same_answers_and_brings_all_its_packed_weights(tmp_path, monkeypatch, name):
    assert through(tmp_path, model_file(name))[1]
    model, is_new = through(tmp_path, model_file(name))
    assert not is_new
    packed_again = []
    monkeypatch.setattr(StoredWeights, "offer", lambda self, key, array: packed_again.append(key))
    check(model, name)
    assert not packed_again


@pytest.mark.parametrize(
    "settings",
    [
        {"drivers": ("reference", "xnnpack")},
        {"optimization": OptimizationLevel.NONE},
        {"placement": "ordered"},
        {"options": {"xnnpack": {"feature_level": 1}}},
    ],
)
def test_other_settings_make_another_plan(tmp_path, settings):
    through(tmp_path, model_file("pte_conv"))
    assert through(tmp_path, model_file("pte_conv"), **settings)[1]


def test_another_processor_or_build_of_a_driver_makes_another_plan(tmp_path, monkeypatch):
    through(tmp_path, model_file("pte_conv"))
    monkeypatch.setattr("inferd.planning.cache.processor_identity", lambda: ["aarch64", "CPU part: 0xd0b"])
    assert through(tmp_path, model_file("pte_conv"))[1]
    monkeypatch.setattr(XnnpackDriver, "build", "another")
    assert through(tmp_path, model_file("pte_conv"))[1]


def test_entries_go_by_the_content_of_every_file_and_not_by_its_place(tmp_path):
    folder = shutil.copytree(FIXTURES / "pte_external_weights", tmp_path / "model")
    through(tmp_path, folder / "model.pte")
    (folder / "model.ptd").write_bytes((folder / "model.ptd").read_bytes()[:-4] + b"\1\1\1\1")
    assert through(tmp_path, folder / "model.pte")[1]
    assert not through(tmp_path, model_file("pte_external_weights"))[1]
    assert not through(tmp_path, folder / "model.pte")[1]


def flipped(position):
    return lambda data: data[:position] + bytes([data[position] ^ 0x40]) + data[position + 1 :]


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: bytes(len(data)), *map(flipped, (47, 60, -99))]
)
def test_a_damaged_entry_is_rebuilt(tmp_path, damage):
    through(tmp_path, model_file("pte_conv"))
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    model, is_new = through(tmp_path, model_file("pte_conv"))
    assert is_new
    check(model, "pte_conv")


def test_an_entry_under_the_name_of_another_is_not_taken_for_it(tmp_path):
    through(tmp_path / "a", model_file("pte_conv"))
    through(tmp_path / "b", model_file("pte_conv"), drivers=("reference",))
    next((tmp_path / "b").iterdir()).replace(next((tmp_path / "a").iterdir()))
    assert through(tmp_path / "a", model_file("pte_conv"))[0].drivers == {"xnnpack"}


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_something_else_under_the_name_of_an_entry(tmp_path, make):
    through(tmp_path, model_file("pte_conv"))
    (entry,) = tmp_path.iterdir()
    entry.unlink()
    make(entry)
    check(through(tmp_path, model_file("pte_conv"))[0], "pte_conv")


def test_without_a_usable_cache_the_plan_stays_in_memory(tmp_path, caplog):
    (tmp_path / "file").touch()
    check(through(tmp_path / "file" / "cache", model_file("pte_conv"))[0], "pte_conv")
    assert "stays in memory" in caplog.text


def store(folder, letter, max_size=25):
    return PlanCache(folder, max_size).store((letter * 32, "0" * 32), 10, lambda file: file.write(bytes(10)))


def letters(folder):
    return "".join(sorted(path.name[0] for path in folder.iterdir()))


def test_the_entry_that_was_used_longest_ago_goes_but_none_that_is_in_use_or_not_ours(tmp_path, caplog):
    (tmp_path / "notes.plan").write_text("not ours")
    for letter in "ab":
        store(tmp_path, letter).close()
    os.utime(next(tmp_path.glob("b*")), (0, 0))
    with store(tmp_path, "c"):
        assert letters(tmp_path) == "acn"
        os.utime(next(tmp_path.glob("c*")), (0, 0))
        with store(tmp_path, "d"), store(tmp_path, "e") as in_memory:
            assert letters(tmp_path) == "cdn"
            assert os.pread(in_memory.fileno(), 99, 0) == bytes(10)
    assert "the plans in use fill cache.max_size" in caplog.text


def test_an_entry_is_synced_before_it_has_its_name_and_the_folder_after(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append((os.fstat(fd).st_size, len(list(tmp_path.glob("*.plan")))))
    )
    store(tmp_path, "a").close()
    assert synced == [(10, 0), (tmp_path.stat().st_size, 1)]


def test_what_a_killed_writer_left_is_removed(tmp_path):
    (tmp_path / "x.inferd-part").write_bytes(bytes(99))
    store(tmp_path, "a").close()
    assert letters(tmp_path) == "a"
