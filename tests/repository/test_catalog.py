"""What scans of a real directory make of candidates, and what the index then says."""

import shutil
import time
from unittest import mock

import pytest

from inferd.repository.index import why_not_loaded
from support.daemon import put
from support.repository import Repository
from support.simulation import advance, simulated

SERVED = ("READY", None)
TO_LOAD = ("LOADING", None)


def due(repository):
    """Gives the numbers of the versions that could be loaded now."""
    return [candidate.key[1] for candidate in repository.catalog.untried("m") if not candidate.delay]


async def scan_after(repository, seconds):
    await advance(seconds)
    has_lost_files = await repository.scan()
    repository.deployer.retire_surplus("m")
    return has_lost_files


@pytest.mark.parametrize("does_fail", [False, True])
@simulated
async def test_models_are_listed_from_the_start_and_loaded_after_a_scan_even_one_that_fails(tmp_path, does_fail):
    put(tmp_path / "m/1/model.onnx", b"a model")
    repository = Repository(tmp_path)
    assert (repository.index(), due(repository)) == ({"1": TO_LOAD}, [])
    if does_fail:
        repository.catalog.observe_nothing()
    else:
        await repository.scan()
    assert due(repository) == [1]


@simulated
async def test_files_are_loaded_again_only_when_they_or_their_side_files_change(tmp_path):
    repository = Repository(tmp_path)
    await repository.serve(1)
    for changed in ("model.onnx", "labels.txt"):
        await repository.scan()
        assert due(repository) == []
        put(tmp_path / "m/1" / changed, b"something else")
        await repository.scan()
        assert (due(repository), repository.index()) == ([1], {"1": SERVED})
        await repository.record(repository.catalog.candidates["m", 1])


@simulated
async def test_a_file_that_has_only_just_changed_waits_and_says_when_to_look_again(tmp_path):
    repository = Repository(tmp_path)
    with mock.patch("inferd.repository.source.file_snapshot.SETTLE_SECONDS", 3600):
        await repository.add(1)
    assert (due(repository), repository.index()) == ([], {"1": TO_LOAD})
    assert 0 < repository.catalog.seconds_until_due(time.monotonic()) <= 3600


@pytest.mark.parametrize(
    ("number", "entry"),
    [
        (1, ("READY", "still serving the files as they were; the new ones: model.onnx is still open for writing")),
        (2, ("LOADING", "model.onnx is still open for writing")),
    ],
)
@simulated
async def test_a_stalled_copy_is_named_and_holds_up_no_other_load(tmp_path, number, entry):
    repository = Repository(tmp_path)
    await repository.serve(1)
    repository.path(number).parent.mkdir(exist_ok=True)
    with repository.path(number).open("wb"):
        await scan_after(repository, 0)
        assert repository.index() == {"1": SERVED, str(number): entry}
        assert (due(repository), repository.catalog.is_loading("m")) == ([], True)
    await repository.scan()
    assert due(repository) == [number]


@simulated
async def test_a_scan_that_began_before_a_load_ended_does_not_undo_it(tmp_path):
    repository = Repository(tmp_path)
    candidate = await repository.add(1)
    stale = await repository.survey()
    put(repository.path(1), b"a longer model")
    await repository.record(candidate, refusal="it is broken")
    repository.catalog.observe(*stale, time.monotonic())
    assert (due(repository), repository.index()) == ([], {"1": ("UNAVAILABLE", "it is broken")})


@simulated
async def test_a_retry_waits_for_a_scan_that_began_after_it(tmp_path):
    repository = Repository(tmp_path)
    await repository.serve(1)
    stale = await repository.survey()
    repository.catalog.candidates["m", 1].retry()
    repository.catalog.observe(*stale, time.monotonic())
    assert due(repository) == []
    await repository.scan()
    assert due(repository) == [1]


@simulated
async def test_a_refused_version_gives_way_to_the_one_below_until_its_files_change(tmp_path):
    repository = Repository(tmp_path)
    await repository.add(1)
    second = await repository.add(2)
    assert repository.index() == {"2": TO_LOAD, "1": ("UNAVAILABLE", "superseded by version 2")}
    await repository.record(second, refusal="it is broken")
    await scan_after(repository, 10**5)
    assert (due(repository), repository.index()) == ([1], {"2": ("UNAVAILABLE", "it is broken"), "1": TO_LOAD})
    await repository.add(2, content=b"a mended model")
    assert due(repository) == [2]


@simulated
async def test_a_version_serves_on_when_its_new_files_are_refused(tmp_path):
    repository = Repository(tmp_path)
    await repository.serve(1)
    assert why_not_loaded(repository.catalog, "m") is None
    await repository.record(await repository.add(1, content=b"broken"), refusal="it is broken")
    await scan_after(repository, 0)
    reason = "still serving the files as they were; the new ones: it is broken"
    assert (repository.index(), why_not_loaded(repository.catalog, "m")) == ({"1": ("READY", reason)}, reason)


@simulated
async def test_only_refused_files_are_tried_again_after_a_reload(tmp_path):
    repository = Repository(tmp_path, "defaults.versions=all")
    await repository.serve(1)
    await repository.record(await repository.add(2), refusal="it is broken")
    for candidate in repository.catalog.candidates.values():
        candidate.retry_if_refused()
    await repository.scan()
    assert due(repository) == [2]


@simulated
async def test_files_that_were_set_aside_are_tried_again_after_a_pause(tmp_path):
    repository = Repository(tmp_path)
    (await repository.serve(1)).retire()
    repository.catalog.candidates["m", 1].set_aside("it keeps crashing", time.monotonic())
    await scan_after(repository, 599)
    assert repository.index() == {"1": ("UNAVAILABLE", "it keeps crashing")}
    assert repository.catalog.seconds_until_due(time.monotonic()) == 1
    await scan_after(repository, 1)
    assert due(repository) == [1]


@simulated
async def test_setting_a_version_aside_does_not_hide_why_its_newer_files_were_refused(tmp_path):
    repository = Repository(tmp_path)
    await repository.record(candidate := await repository.add(1), refusal="it is broken")
    candidate.set_aside("it keeps crashing", time.monotonic())
    assert candidate.refusal == "it is broken"


@pytest.mark.parametrize("end", ["time", "client"])
@simulated
async def test_a_model_waits_for_its_other_files_until_the_time_is_up_or_a_client_asks(tmp_path, end):
    repository = Repository(tmp_path)
    await repository.record(candidate := await repository.add(1), not_before=time.monotonic() + 3)
    candidate.retry()
    await scan_after(repository, 2)
    assert (due(repository), repository.catalog.seconds_until_due(time.monotonic())) == ([], 1)
    if end == "client":
        candidate.stop_waiting()
    await scan_after(repository, 1 if end == "time" else 0)
    assert due(repository) == [1]


@simulated
async def test_a_version_whose_files_have_gone_lingers_for_the_removal_delay(tmp_path):
    repository = Repository(tmp_path, "repository.removal_delay=10")
    await repository.serve(1)
    shutil.rmtree(tmp_path / "m")
    assert [await scan_after(repository, seconds) for seconds in (0, 9)] == [False, False]
    assert (repository.index(), repository.catalog.seconds_until_due(time.monotonic())) == ({"1": SERVED}, 1)
    assert await scan_after(repository, 1)
    assert repository.catalog.names() == []


@simulated
async def test_files_that_come_back_begin_the_removal_delay_anew(tmp_path):
    repository = Repository(tmp_path, "repository.removal_delay=10")
    await repository.serve(1)
    for _ in range(2):
        repository.path(1).unlink()
        await scan_after(repository, 0)
        await scan_after(repository, 9)
        assert repository.index() == {"1": SERVED}
        await repository.add(1)


@simulated
async def test_a_spare_file_is_loaded_only_after_the_removal_delay(tmp_path):
    repository = Repository(tmp_path, "repository.removal_delay=10")
    await repository.serve(1)
    repository.path(1).rename(tmp_path / "m/1/spare.onnx")
    await scan_after(repository, 0)
    assert due(repository) == []
    await scan_after(repository, 10)
    assert (due(repository), repository.index()) == ([1], {"1": SERVED})


@simulated
async def test_a_removed_version_stands_in_for_a_refused_one_and_is_reported_lost_once(tmp_path):
    repository = Repository(tmp_path, "repository.removal_delay=0")
    await repository.serve(1)
    await repository.record(await repository.add(2), refusal="it is broken")
    shutil.rmtree(tmp_path / "m/1")
    assert [await scan_after(repository, 1) for _ in range(2)] == [True, False]
    assert repository.index() == {"2": ("UNAVAILABLE", "it is broken"), "1": SERVED}


@simulated
async def test_a_model_stays_unloaded_until_it_leaves_the_directory(tmp_path):
    repository = Repository(tmp_path)
    await repository.serve(1)
    repository.catalog.set_unloaded("m", True)
    await scan_after(repository, 0)
    await repository.add(2)
    assert repository.index() == dict.fromkeys("21", ("UNAVAILABLE", "unloaded"))
    shutil.rmtree(tmp_path / "m")
    await repository.scan()
    await repository.add(1)
    assert due(repository) == [1]


@pytest.mark.parametrize(
    ("path", "version", "reason"),
    [
        ("m/1/model.tflite", "1", "m/1/model.onnx and m/1/model.tflite claim to be the same version: keep one"),
        ("m/config.pbtxt", "1", "m/config.pbtxt: "),
    ],
)
@simulated
async def test_what_a_scan_finds_wrong_is_refused_without_a_load(tmp_path, path, version, reason):
    repository = Repository(tmp_path)
    put(tmp_path / path, b"{{")
    await repository.add(1)
    state, given = repository.index()[version]
    assert (due(repository), state, given[: len(reason)]) == ([], "UNAVAILABLE", reason)


@simulated
async def test_the_index_says_why_a_file_is_skipped_or_a_version_is_not_wanted(tmp_path):
    repository = Repository(tmp_path, "models.m.versions=[1]")
    put(tmp_path / "other/v1/model.onnx")
    await repository.add(2)
    assert repository.index() == {"2": ("UNAVAILABLE", "it is not among the configured versions, [1]")}
    skipped = "other/v1/model.onnx is skipped: its folder's name is not a version number, such as 1"
    assert repository.index("other") == {None: ("UNAVAILABLE", skipped)}


@pytest.mark.parametrize(("policy", "is_pending"), [("latest", True), ("[1]", False)])
@simulated
async def test_a_folder_that_has_no_model_yet_is_a_newer_version_if_the_policy_would_serve_it(
    tmp_path, policy, is_pending
):
    repository = Repository(tmp_path, f"defaults.versions={policy}")
    await repository.serve(1)
    assert not repository.catalog.has_newer_pending("m", 1)
    put(tmp_path / "m/2/labels.txt")
    await repository.scan()
    assert repository.catalog.has_newer_pending("m", 1) == is_pending


@simulated
async def test_the_version_with_most_of_the_traffic_is_loaded_first(tmp_path):
    repository = Repository(tmp_path, "models.m.traffic={1 = 90, 2 = 10, 3 = 0}")
    for number in (1, 2, 3):
        await repository.add(number)
    assert [candidate.key[1] for candidate in repository.catalog.untried("m")] == [1, 2, 3]
