import struct

import pytest

from inferd.formats.pte.xnn_header import CorruptHeaderError, Header, ShortHeaderError, parse_header


def payload(magic=b"XH00", length=30, graph=(32, 16), constants=(48, 16), size=64, padding=bytes(4)):
    return (padding + magic + struct.pack("<HIIIQ", length, *graph, *constants)).ljust(size, b"\0")[:size]


def test_a_header_gives_both_regions():
    assert parse_header(payload()) == Header(slice(32, 48), slice(48, 64))


def test_a_longer_header_is_accepted():
    assert parse_header(payload(length=44, graph=(48, 8), constants=(64, 0))) == Header(slice(48, 56), slice(64, 64))


def test_padding_and_length_are_not_read():
    assert parse_header(payload(padding=b"junk", length=0)) == parse_header(payload())


@pytest.mark.parametrize("magic", [b"XN00", b"XN01", b"XH01"])
def test_another_magic_means_that_there_is_no_header(magic):
    assert parse_header(payload(magic)) is None


@pytest.mark.parametrize("magic", [b"XH00", b"XN00"])
@pytest.mark.parametrize("size", [0, 8, 29])
def test_under_30_bytes_is_short_whatever_the_magic(magic, size):
    with pytest.raises(ShortHeaderError, match=f"{size} bytes"):
        parse_header(payload(magic, size=size))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"graph": (32, 7)}, "a graph of 7 bytes"),
        ({"graph": (32, 33)}, "the graph would end at 65 of 64"),
        ({"graph": (2**32 - 1, 16)}, "the graph would end"),
        ({"constants": (48, 17)}, "the constants would end at 65 of 64"),
        ({"constants": (48, 2**64 - 1)}, "the constants would end"),
        ({"constants": (47, 1)}, "start before the graph ends"),
        ({"constants": (0, 0)}, "start before the graph ends"),
    ],
)
def test_regions_that_do_not_fit_are_corrupt(fields, cause):
    with pytest.raises(CorruptHeaderError, match=cause):
        parse_header(payload(**fields))
