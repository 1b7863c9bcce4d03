"""Which versions serve, and when the files of one are taken to belong together."""

import os
from pathlib import Path

import pytest

from inferd.config.schema import Latest
from inferd.files import real_path
from inferd.repository.mixtures import Mixtures
from inferd.repository.policy import Standing, surplus, to_restore, wanted

UNTRIED, ARRIVING, LOADED, REFUSED = Standing


@pytest.mark.parametrize(
    ("policy", "found", "serving", "goal", "can_go"),
    [
        ("latest", {1: LOADED, 2: UNTRIED}, {1}, {2}, set()),
        ("latest", {1: LOADED, 2: LOADED}, {1, 2}, {2}, {1}),
        ("latest", {1: UNTRIED, 2: ARRIVING, 3: REFUSED}, set(), {1}, set()),
        ("latest", {1: UNTRIED, 2: REFUSED}, {2}, {2}, set()),
        ("latest", {2: REFUSED}, {1}, set(), set()),
        ("latest", {}, {1}, set(), {1}),
        (Latest(latest=2), {1: LOADED, 2: LOADED, 3: LOADED, 4: UNTRIED}, {1, 2, 3}, {3, 4}, {1}),
        ("all", {2: LOADED, 3: REFUSED}, {1, 2}, {2}, {1}),
        ((2,), {1: LOADED, 2: REFUSED}, {1}, set(), set()),
        ((2,), {1: LOADED}, {1}, set(), {1}),
    ],
)
def test_what_is_wanted_and_what_can_go(policy, found, serving, goal, can_go):
    assert (wanted(policy, found, serving), surplus(policy, found, serving)) == (goal, can_go)


@pytest.mark.parametrize(
    ("found", "restored"),
    [
        ({2: UNTRIED}, set()),
        ({1: UNTRIED, 2: REFUSED}, {2}),
        ({2: ARRIVING}, {2}),
        ({3: REFUSED}, {2}),
        ({2: REFUSED, 3: UNTRIED}, set()),
    ],
)
def test_what_is_restored_of_version_2(found, restored):
    assert to_restore("latest", found, set(), {2}) == restored


def test_files_wait_for_the_rest_unless_they_are_the_rest():
    def wait(old, new, age, now):
        sources = ({"graph": digests[0], "weights": digests[1], "missing": None} for digests in (old, new))
        return mixtures.seconds_to_wait("m", *sources, age, now)

    mixtures = Mixtures()
    assert [wait("aa", "aa", 1, 0), wait("aa", "bb", 1, 0), wait("aa", "ba", 1, 0)] == [0, 0, 4]
    assert [wait("aa", "ba", 5, 10), wait("ba", "bb", 1, 20), wait("bb", "cb", 1, 30)] == [0, 0, 4]
    assert [wait("bb", "cb", 5, 40), wait("cb", "cc", 1, 9999)] == [0, 4]


def test_a_link_that_vanishes_while_it_is_followed(tmp_path, monkeypatch):
    (link := tmp_path / "link").symlink_to("target")
    monkeypatch.setattr(os, "readlink", lambda path, read=os.readlink: Path(path).unlink() or read(path))
    assert real_path(link) == link
