import tracemalloc
from contextlib import suppress
from unittest import mock

import msgspec
import pytest

from inferd import labels as labels_module
from inferd.errors import SetupError
from inferd.labels import Labels


def fitted(text, classes=3):
    return Labels.parse("labels.txt", text if isinstance(text, bytes) else text.encode()).fitted(classes)


@pytest.mark.parametrize(
    "text",
    [
        "cat\nhot dog\nbéret",
        "\ufeffcat\r\nhot dog\r\nbéret\r\n",
        "cat\rhot dog\rbéret\r",
        "\n\ncat \n\n\thot dog\n\nbéret\n\n",
        "0 cat\n1 hot dog\n2 béret\n",
        "0\tcat\n1\thot dog\n2\tbéret\n",
        "2: béret\n0: cat\n\n1: hot dog\n",
        "0,cat\n1,hot dog\n2,béret\n",
    ],
)
def test_files_as_people_save_them(text):
    assert fitted(text) == ("cat", "hot dog", "béret")


def test_gaps_keep_the_others_in_their_places():
    assert fitted("0 cat\n2 dog") == fitted("cat\n\ndog") == fitted("0 cat\n2 dog", None) == ("cat", "", "dog")


@pytest.mark.parametrize(
    "names",
    [
        ("0", "1", "2"),
        ("30 km/h", "50 km/h", "stop"),
        ("30 km/h", "50 km/h", "70 km/h"),
        ("0 mm", "1 mm", "2 mm"),
        ("1 star", "2 stars", "3 stars"),
        ("1 cent", "1 euro", "2 euro"),
        ("4:3", "16:9", "1:1"),
        ("0,5 l", "1,0 l", "1,5 l"),
        ("0,5 l", "1,0 l", "2,5 l"),
        ("0,5 l", "1 l", "2 kg"),
        ("0:30", "1:00", "2:15"),
        ("0 stars", "1 star", "2 stars"),
    ],
)
def test_a_number_that_cannot_be_an_index_is_part_of_the_name(names):
    assert fitted("\n".join(names)) == names


def test_a_name_after_an_index_may_begin_with_a_digit():
    assert fitted("0,cola\n1,7up\n2,water") == ("cola", "7up", "water")
    assert fitted("0: 5\n1: 10\n2: 20") == fitted("0\t5\n1\t10\n2\t20") == ("5", "10", "20")


def test_quantities_are_names_also_where_the_classes_are_not_known():
    assert fitted("30 km/h\n50 km/h", None) == ("30 km/h", "50 km/h")
    assert fitted("2: car\n3: bus", None) == ("", "", "car", "bus")


def test_a_list_from_the_config_is_never_numbered():
    assert Labels("config", ("1 cat", "0 dog"), may_be_numbered=False).fitted(2) == ("1 cat", "0 dog")


@pytest.mark.parametrize(
    ("content", "want"),
    [
        (b"1 cat\r\n0 dog\r\n2 eel\r\n", ("1 cat", "0 dog", "2 eel")),
        (b"\ncat\n", ("", "cat", "")),
        (b"cat\n\ndog\n\n", ("cat", "", "dog")),
        (b"", ("", "", "")),
    ],
)
def test_each_line_of_triton_s_file_names_its_class(content, want):
    assert Labels.parse_triton("labels.txt", content).fitted(3) == want


def test_triton_s_file_may_not_be_longer_than_the_classes():
    with pytest.raises(SetupError, match="has 3 lines, and the model has 2 classes"):
        Labels.parse_triton("labels.txt", b"background\ncat\ndog").fitted(2)


def test_labels_are_a_value_that_can_be_stored():
    labels = Labels.parse_triton("labels.txt", b"cat\n\ndog")
    assert {msgspec.json.decode(msgspec.json.encode(labels), type=Labels)} == {labels}


@pytest.mark.parametrize(
    ("text", "classes", "message"),
    [
        ("cat\ndog", 3, "has 2 labels, and the model has 3 classes"),
        ("1: cat\n2: dog\n3: eel", 3, "the number 3, and the model's 3 classes count from 0"),
        ("1 cat\n3 eel", 3, "the number 3, and the model's 3 classes count from 0"),
        ("30 km/h\n50 km/h", 100, "has 2 labels, and the model has 100 classes"),
        ("20 zone\n50 limit", None, "'20 zone' may be a class or a part of its name"),
        ("1 euro\n2 euros", 3, "has 2 labels, and the model has 3 classes"),
        ("1 cent\n2 euros", 3, "'1 cent' may be a class or a part of its name"),
        ("0: cat\n1: dog", 3, "has 2 labels, and the model has 3 classes"),
        ("0 cat\n0 dog", 3, "one number to two labels"),
        ("cat\n\ndog", None, "blank lines among its labels"),
        ("cat\nbéret".encode("cp1252"), 2, "save it as UTF-8"),
        ("cat\ndog".encode("utf-16"), 2, "save it as UTF-8"),
        (" \n", 2, "it has no label"),
    ],
)
def test_labels_are_refused_rather_than_shifted(text, classes, message):
    with pytest.raises(SetupError, match=message):
        fitted(text, classes)


@pytest.mark.parametrize(
    ("parse", "content"),
    [
        (Labels.parse, b"cat\ndog\neel\nfox"),
        (Labels.parse, b"cat\n\ndog\n\neel\nfox"),
        (Labels.parse, b"0: cat\n1: dog\n2: eel\n3: fox"),
        (Labels.parse, b"0: cat\n2: eel"),
        (Labels.parse_triton, b"cat\ndog"),
    ],
)
def test_a_repeated_call_builds_nothing(parse, content):
    labels = parse("labels.txt", content)
    assert labels.fitted(4) is labels.fitted(4)


@pytest.mark.parametrize("content", [b"cat\ndog\neel", b"0: cat\n1: dog\n2: eel", b"0: cat\n1: dog\n5: eel"])
def test_each_line_is_parsed_once_whether_the_class_counts_fit_or_not(monkeypatch, content):
    pattern = mock.Mock(wraps=labels_module._NUMBERED_LINE)
    monkeypatch.setattr(labels_module, "_NUMBERED_LINE", pattern)
    labels = Labels.parse("labels.txt", content)
    for classes in (None, *range(10)):
        with suppress(SetupError):
            labels.fitted(classes)
    assert pattern.fullmatch.call_count == 3


def test_the_class_counts_that_were_asked_for_do_not_pile_up():
    labels = Labels.parse_triton("labels.txt", b"cat\ndog")
    tracemalloc.start()
    try:
        for classes in (*range(10_000, 10_100), 2**21):
            assert len(labels.fitted(classes)) == classes
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 2 * 10_100 * 8


@pytest.mark.parametrize("codec", [msgspec.json, msgspec.msgpack])
def test_use_does_not_change_how_labels_compare_or_encode(codec):
    used = Labels.parse("labels.txt", b"0: cat\n2: eel")
    fresh = Labels.parse("labels.txt", b"0: cat\n2: eel")
    names = used.fitted(4)
    assert {used} == {fresh}
    assert codec.encode(used) == codec.encode(fresh)
    assert codec.decode(codec.encode(used), type=Labels).fitted(4) == names
