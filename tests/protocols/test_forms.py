"""Multipart forms, as clients write them."""

import asyncio

import numpy as np
import pytest

from inferd.errors import BadRequestError
from inferd.protocols.http.forms import read_form

HEADERS = {"Content-Type": "multipart/form-data; boundary=edge"}
END = b"--edge--\r\n"


def part(parameters, content=b"x"):
    return b"--edge\r\nContent-Disposition: form-data; " + parameters + b"\r\n\r\n" + content + b"\r\n"


def parts_of(body, step=2**18, headers=HEADERS):
    chunks = [body[start : start + step] for start in range(0, len(body), step)]
    return [(each.name, each.is_file, b"".join(each.content)) for each in asyncio.run(read_form(headers, chunks))]


@pytest.mark.parametrize("step", [7, 1000, 2**18])
def test_content_is_kept_byte_for_byte_wherever_the_body_is_cut(step):
    content = np.random.default_rng(0).bytes(step * 5) + b"\r\n--edg\r\n"
    body = part(b'name="top"', b"") + part(b'name="image"; filename="a.jpg"', content) + END
    assert parts_of(body, step) == [("top", False, b""), ("image", True, content)]


@pytest.mark.parametrize(
    "parameters",
    [
        b'name="image"; filename="a;b;c.jpg"',
        b'name="image"; filename="C:\\photos\\a.jpg"',
        b'name="image"; filename="say "hi".jpg"',
        b"name=image; filename=my photo.jpg",
        b'name="image"; filename=""',
        'name="image"; filename="Côte.jpg"'.encode(),
        'name="image"; filename="Côte.jpg"'.encode("latin-1"),
        b"name=image; filename=a.jpg; filename*=utf-8''a.jpg",
    ],
)
def test_any_name_of_a_file_will_do(parameters):
    assert parts_of(part(parameters) + END) == [("image", True, b"x")]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (part(b"name=a") * 33 + END, "more than 32 parts"),
        (b"\r\n" * 10**6 + part(b"name=a") + END, "over 512 lines"),
        (part(b"name=a"), "its last boundary is missing"),
        (b"", "the boundary that Content-Type names"),
        (b"sesame" * 10**6, "the boundary that Content-Type names"),
        (b"--edge\r\nsesame\r\n\r\nx\r\n" + END, "valid headers"),
        (part(b"name=a\r\nContent-Type: multipart/mixed; boundary=b") + END, "itself multipart"),
    ],
    ids=range(7),
)
def test_a_form_that_cannot_be_read_is_refused_and_not_quoted(body, message):
    with pytest.raises(BadRequestError, match=message) as refusal:
        parts_of(body)
    assert "sesame" not in str(refusal.value)


@pytest.mark.parametrize("boundary", [b"edge", b"----WebKitFormBoundary0123456789abcdef"])
def test_a_browser_may_name_its_charset_first(boundary):
    body = (part(b'name="_charset_"', b"UTF-8") + part(b'name="image"; filename="a"') + END).replace(b"edge", boundary)
    headers = {"Content-Type": f"multipart/form-data; boundary={boundary.decode()}"}
    assert parts_of(body, headers=headers)[-1] == ("image", True, b"x")
