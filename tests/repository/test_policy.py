"""Which versions serve."""

import os
from pathlib import Path

import pytest

from inferd.config.schema import Latest
from inferd.files import real_path
from inferd.repository.policy import CandidateStatus, surplus, to_restore, wanted

UNTRIED, ARRIVING, LOADED, REFUSED = CandidateStatus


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


def test_a_link_that_vanishes_while_it_is_followed(tmp_path, monkeypatch):
    (link := tmp_path / "link").symlink_to("target")
    monkeypatch.setattr(os, "readlink", lambda path, read=os.readlink: Path(path).unlink() or read(path))
    assert real_path(link) == link
