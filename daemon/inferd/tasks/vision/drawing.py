"""Shows predictions on their picture."""

from collections.abc import Sequence

from PIL import Image, ImageColor, ImageDraw, ImageFont

from inferd.tasks.vision.predictions import Prediction

#: Neighbouring classes get hues that lie far apart.
_GOLDEN_ANGLE = 137


def draw(picture: Image.Image, predictions: Sequence[Prediction]) -> None:
    """Draws the boxes and their labels. Labels that have no box are listed in the corner."""
    line = max(2, round(max(picture.size) / 300))
    pen = ImageDraw.Draw(picture)
    font = ImageFont.load_default(6 * line)
    for rank, each in reversed(list(enumerate(predictions))):
        colour = ImageColor.getrgb(f"hsl({each.index * _GOLDEN_ANGLE % 360}, 90%, 65%)")
        left = 0
        top = rank * 8 * line
        if each.x_min is not None and each.y_min is not None and each.x_max and each.y_max:
            left = each.x_min
            top = each.y_min
            pen.rectangle((left, top, each.x_max, each.y_max), outline=colour, width=line)
        text = f"{each.label or each.index} {each.confidence:.2f}"
        pen.rectangle((left, top, left + pen.textlength(text, font) + 2 * line, top + 8 * line), colour)
        pen.text((left + line, top), text, "black", font)
