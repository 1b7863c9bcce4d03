"""A picture as the whole body, or in a form; and the numbers that come with it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from aiohttp import hdrs, web

from inferd.errors import BadRequestError
from inferd.pacing import Bytes
from inferd.protocols.http.intake import read_body
from inferd.scheduling.memory.held import MemoryReservation


@dataclass
class Upload:
    """What a client has sent to a picture route. It belongs to that request."""

    #: It is empty if there is no picture.
    picture: list[Bytes]
    fields: dict[str, bytes] = field(default_factory=dict)


async def read_upload(request: web.BaseRequest, reservation: MemoryReservation, limit: int) -> Upload:
    """In a form, the picture is the field `image`, or else the first file."""
    chunks = await read_body(request, reservation, limit)
    if not request.headers.get(hdrs.CONTENT_TYPE, "").lower().startswith("multipart/form-data"):
        return Upload([chunk for chunk in chunks if chunk])
    from inferd.protocols.http.forms import read_form  # Many daemons never get a form.

    size = sum(map(len, chunks))
    await reservation.make_room(size)  # The parts are copies.
    parts = await read_form(request.headers, chunks)
    reservation.shrink(size)
    named = {part.name: part.content for part in parts}
    first_file = next((part.content for part in parts if part.is_file), [])
    picture = named.pop("image", first_file)
    return Upload(picture, {name: b"".join(content) for name, content in named.items() if content is not picture})


def number_in(values: Mapping[str, str | bytes], name: str, low: float, high: float) -> float | None:
    """Returns None if it is missing or empty."""
    if not (text := values.get(name, "").strip()):
        return None
    try:
        if low <= (number := float(text)) <= high:
            return number
    except ValueError:
        pass
    shown = text.decode(errors="replace") if isinstance(text, bytes) else text
    raise BadRequestError(f"{name}: expected a number from {low:g} to {high:g}, got {shown!r:.40}")
