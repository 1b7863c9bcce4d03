import pytest

from inferd.errors import SetupError
from inferd.labels import Labels


def fitted(text, classes=3, **options):
    return Labels.parse("labels.txt", text if isinstance(text, bytes) else text.encode()).fitted(classes, **options)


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


def test_a_label_may_be_or_begin_with_a_number():
    assert fitted("0\n1\n2") == ("0", "1", "2")
    assert fitted("30 km/h\n50 km/h\nstop") == ("30 km/h", "50 km/h", "stop")


def test_a_background_is_dropped_only_where_the_count_asks_for_it():
    assert fitted("???\ncat\ndog", 2, may_have_background=True) == ("cat", "dog")
    assert fitted("???\ncat\ndog", 3, may_have_background=True) == ("???", "cat", "dog")


@pytest.mark.parametrize(
    ("text", "classes", "message"),
    [
        ("cat\ndog", 3, "has 2 labels, and the model has 3 classes"),
        ("1 cat\n2 dog\n3 eel", 3, "the number 3, and the model's 3 classes count from 0"),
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
