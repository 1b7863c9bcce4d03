"""Plans through the cache."""

import os
import shutil

import pytest

from inferd.config import ModelSettings
from inferd.files import ModelFiles
from inferd.graph.enums import OptimizationLevel
from inferd.planning.cache import PlanCache
from inferd.planning.plan_file import map_plan_file
from inferd.runtime.compiler import Compiler
from inferd.runtime.executor import Executor
from support.models import FIXTURES, RUNNABLE, assert_close, model_file, recorded_cases


def through(folder, path, max_size=2**30, **settings):
    """The mapped model, and whether it had to be compiled."""
    file, _, is_new = Compiler(ModelFiles(path), ModelSettings(**settings)).plan_file(PlanCache(folder, max_size))
    with file:
        return map_plan_file(file.fileno()), is_new


def check(model, name):
    executor, state, (tolerance, cases) = Executor(model, ModelSettings()), {}, recorded_cases(name)
    for method, inputs, outputs in cases:
        assert_close(executor.run(method, inputs, state), outputs, tolerance)


@pytest.mark.parametrize("name", RUNNABLE)
def test_a_cached_plan_gives_the_same_answers(tmp_path, name):
    assert through(tmp_path, model_file(name))[1]
    model, is_new = through(tmp_path, model_file(name))
    assert not is_new
    check(model, name)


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


def test_other_weights_beside_the_same_program_make_another_plan(tmp_path):
    folder = shutil.copytree(FIXTURES / "pte_external_weights", tmp_path / "model")
    through(tmp_path, folder / "model.pte")
    (folder / "model.ptd").write_bytes((folder / "model.ptd").read_bytes()[:-4] + b"\1\1\1\1")
    assert through(tmp_path, folder / "model.pte")[1]
    assert through(tmp_path, model_file("pte_external_weights"))[1]
    assert not through(tmp_path, folder / "model.pte")[1]


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-99] + b"\x7f" + data[-98:]]
)
def test_a_damaged_entry_is_rebuilt(tmp_path, damage):
    through(tmp_path, model_file("pte_conv"))
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    model, is_new = through(tmp_path, model_file("pte_conv"))
    assert is_new
    check(model, "pte_conv")


def test_without_a_usable_cache_the_plan_stays_in_memory(tmp_path, caplog):
    (tmp_path / "file").touch()
    check(through(tmp_path / "file" / "cache", model_file("pte_conv"))[0], "pte_conv")
    assert "stays in memory" in caplog.text


def test_the_least_recently_used_entry_goes_and_its_mapping_stays_valid(tmp_path):
    (tmp_path / "notes.plan").write_text("not ours")
    oldest, _ = through(tmp_path, model_file("pte_conv"))
    (entry,) = set(tmp_path.iterdir()) - {tmp_path / "notes.plan"}
    os.utime(entry, (0, 0))
    through(tmp_path, model_file("pte_methods"), max_size=entry.stat().st_size)
    assert not entry.exists()
    assert len(list(tmp_path.iterdir())) == 2
    check(oldest, "pte_conv")
