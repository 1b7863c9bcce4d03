"""What exporters call the graphs of a folder: a part, such as `encoder_model`, and then a variant, such as `_int8`."""

import re
from pathlib import PurePath
from typing import NamedTuple

MODEL = "model"
ENCODER = "encoder_model"
#: It has both of the next two in one graph, as the branches of an `If`.
MERGED_DECODER = "decoder_model_merged"
FIRST_DECODER = "decoder_model"
LATER_DECODER = "decoder_with_past_model"

#: A version is known by the first of these parts that it has.
MAIN_PARTS = (MODEL, ENCODER)

_NAME = re.compile(f"({MODEL}|{ENCODER}|{MERGED_DECODER}|{FIRST_DECODER}|{LATER_DECODER})(?:[_.-](.+))?", re.IGNORECASE)


class GraphName(NamedTuple):
    part: str
    #: This is empty for the plain graph.
    variant: str

    @classmethod
    def of(cls, path: PurePath) -> "GraphName | None":
        match = _NAME.fullmatch(path.stem)
        return cls(match[1].lower(), match[2] or "") if match else None


def file_of_part(part: str, encoder: PurePath) -> str:
    """Gives the name of the file that has another part, in the same variant as this encoder."""
    return part + encoder.name[len(ENCODER) :]
