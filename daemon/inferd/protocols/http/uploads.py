"""A picture as the whole body, or in a form; and the numbers that come with it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from inferd.errors import BadRequestError
from inferd.pacing import Bytes

_MAX_PARTS = 32

logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # or a client could fill the log


@dataclass
class Upload:
    picture: bytes | None
    fields: dict[str, bytes] = field(default_factory=dict)


def is_form(content_type: str) -> bool:
    return content_type.lower().startswith("multipart/form-data")


def read_upload(content_type: str, chunks: Sequence[Bytes]) -> Upload:
    """It may take long. In a form the picture is the field `image`, or else the first file."""
    if not is_form(content_type):
        return Upload(b"".join(chunks))
    from python_multipart import MultipartParser  # it costs memory, and many daemons never get a form
    from python_multipart.multipart import parse_options_header

    parts: list[tuple[bytearray, list[bytes]]] = []  # the text of its headers, and its content
    ends = []

    def on_part_begin() -> None:
        if len(parts) == _MAX_PARTS:
            raise ValueError(f"it has more than {_MAX_PARTS} parts")
        parts.append((bytearray(), []))

    try:
        parser = MultipartParser(
            parse_options_header(content_type)[1].get(b"boundary") or b"?",
            {
                "on_part_begin": on_part_begin,
                "on_header_value": lambda data, start, end: parts[-1][0].extend(data[start:end]),
                "on_header_end": lambda: parts[-1][0].extend(b";"),
                "on_part_data": lambda data, start, end: parts[-1][1].append(data[start:end]),
                "on_end": lambda: ends.append(True),
            },
        )
        parser.write(b"".join(chunks))
        if not ends:
            raise ValueError("its last boundary is missing")
        named = [(parse_options_header(bytes(headers))[1], b"".join(content)) for headers, content in parts]
    except ValueError as error:
        raise BadRequestError(f"cannot read the form: {error}") from None
    fields = {options.get(b"name", b"").decode(errors="replace"): content for options, content in named}
    first_file = next((content for options, content in named if b"filename" in options), None)
    return Upload(fields.pop("image", first_file), fields)


def number_in(values: Mapping[str, str | bytes], name: str, low: float, high: float) -> float | None:
    """None if it is missing or empty."""
    if not (text := values.get(name, "").strip()):
        return None
    try:
        if low <= (number := float(text)) <= high:
            return number
    except ValueError:
        pass
    shown = text.decode(errors="replace") if isinstance(text, bytes) else text
    raise BadRequestError(f"{name}: expected a number from {low:g} to {high:g}, got {shown!r:.40}")
