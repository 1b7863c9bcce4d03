"""The picture task: from a picture's file to labels or boxes. In the daemon, only workers run it."""

from collections.abc import Sequence

import msgspec
import numpy as np

from inferd.config.schema import ImageSettings
from inferd.errors import BadRequestError
from inferd.graph import Array
from inferd.graph.model import Signature
from inferd.labels import Labels
from inferd.tasks.vision.boxes import Framing
from inferd.tasks.vision.pipeline import VisionPipeline, make_pipeline
from inferd.tasks.vision.predictions import Prediction, PredictionOptions, predictions


class PictureSetup(msgspec.Struct, frozen=True):
    """All that decides how a method takes pictures, beside its signature."""

    #: Errors name the model's config keys.
    model: str
    settings: ImageSettings
    labels: dict[str | None, Labels]
    max_pixels: int

    def pipeline(self, signature: Signature) -> VisionPipeline:
        """Raises `SetupError`, which names the key that is missing."""
        return make_pipeline(self.model, signature, self.settings, self.labels)


class PictureResult(msgspec.Struct, frozen=True):
    """What was found in one picture, most confident first."""

    predictions: list[Prediction]
    framing: Framing


class PictureTask:
    """The steps before and after a method's run. Several pictures make one batch."""

    def __init__(self, setup: PictureSetup, signature: Signature) -> None:
        self._pipeline = setup.pipeline(signature)
        self._max_pixels = setup.max_pixels

    def decode(self, files: Sequence[bytes]) -> tuple[Array, list[Framing]]:
        """Gives the method's input, with a row for each picture. Raises `BadRequestError` or `TooLargeError`."""
        # Pillow costs memory, and many daemons never get a picture.
        from inferd.tasks.vision.pictures import to_input

        decoded = [to_input(file, self._pipeline.preprocessing, self._max_pixels) for file in files]
        tensors, framings = zip(*decoded, strict=True)
        return tensors[0] if len(files) == 1 else np.concatenate(tensors), list(framings)

    def interpret(
        self, outputs: Sequence[Array], framings: Sequence[Framing], wanted: Sequence[PredictionOptions]
    ) -> list[PictureResult]:
        """Raises `SetupError` if the outputs are not of the decoder's kind."""
        count = len(framings)
        if count > 1 and any(output.shape[:1] != (count,) for output in outputs):
            raise BadRequestError("the outputs do not have the batch's rows")
        results = []
        for row, framing in enumerate(framings):
            own = outputs if count == 1 else [output[row : row + 1] for output in outputs]
            results.append(PictureResult(predictions(self._pipeline, own, framing, wanted[row]), framing))
        return results
