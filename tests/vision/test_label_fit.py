"""Whether labels fit a model, told before any request."""

import pytest

from inferd.config.schema import ImageSettings
from inferd.graph import ElementType
from inferd.graph.model import Port, Signature, Vision
from inferd.labels import Labels
from inferd.tasks.vision.label_fit import label_mismatch

PICTURE = Port("x", ElementType.FLOAT32, (None, 3, 64, 64))
FEATURES = Port("x", ElementType.FLOAT32, (None, 4))
PETS = Labels.parse("labels.txt", b"cat\ndog")
THREE_CLASSES = "labels.txt has 2 labels, and the model has 3 classes"


def scores(*shape, name="y"):
    return Port(name, ElementType.FLOAT32, shape)


@pytest.mark.parametrize(
    ("outputs", "want"),
    [
        ([scores(None, 2)], None),
        ([scores(None, 3)], THREE_CLASSES),
        ([scores(1, 3, 1, 1)], THREE_CLASSES),
        ([Port("label", ElementType.INT64, (None,)), scores(None, 3)], THREE_CLASSES),
        ([scores(1, 128, name="embedding"), scores(1, 2)], None),
        ([scores(None, None)], None),
        ([scores(1, 2, 64, 64)], None),
    ],
)
@pytest.mark.parametrize("port", [PICTURE, FEATURES])
def test_a_classifier(port, outputs, want):
    assert label_mismatch(Signature((port,), tuple(outputs)), ImageSettings(), {None: PETS}) == want


def test_labels_of_one_output_must_fit_that_one():
    signature = Signature((FEATURES,), (scores(1, 2, name="a"), scores(1, 3, name="b")))
    assert label_mismatch(signature, ImageSettings(), {"a": PETS}) is None
    assert label_mismatch(signature, ImageSettings(), {"b": PETS}) == THREE_CLASSES


@pytest.mark.parametrize(("classes", "want"), [(2, None), (3, THREE_CLASSES)])
def test_a_detector_even_if_its_normalisation_is_not_known(classes, want):
    head = (scores(1, 4 + classes, 84),)
    by_file = Signature((PICTURE,), head, vision=Vision("yolo-v8", (0,), classes))
    assert label_mismatch(by_file, ImageSettings(), {None: PETS}) == want
    by_config = label_mismatch(Signature((PICTURE,), head), ImageSettings(decoder="yolo-v8"), {None: PETS})
    assert (by_config and by_config.partition(";")[0]) == want


def test_a_list_of_boxes_tells_nothing_of_the_classes():
    signature = Signature((PICTURE,), (scores(None, 7),), vision=Vision(suppresses_boxes=True))
    assert label_mismatch(signature, ImageSettings(), {None: PETS}) is None


def test_an_unreadable_file_fits_nothing_and_no_file_fits_all():
    signature = Signature((FEATURES,), (scores(None, None),))
    assert "UTF-8" in label_mismatch(signature, ImageSettings(), {None: Labels.parse("labels.txt", b"\xff")})
    assert label_mismatch(signature, ImageSettings(), {}) is None
