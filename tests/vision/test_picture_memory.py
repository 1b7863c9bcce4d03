"""What is reserved for a picture, against the peak that the kernel sees."""

import struct
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from support.vision import saved

SIZE = (1600, 1200)
#: The worker's allowance always leaves this much, and a decoder's code comes on top.
SLACK = 2 * 2**20
MEASURE = """
import re, sys
from pathlib import Path
from inferd import allowance
from inferd.graph import ElementType
from inferd.graph.model import Port
from inferd.processes.array_allocator import announce_arrays
from inferd.tasks.vision.pictures import to_input, upright
from inferd.tasks.vision.preprocessing import Preprocessing

def status(field):
    return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

content = sys.stdin.buffer.read()
sizes = []
allowance.listener.set(sizes.append)
announce_arrays()
Path("/proc/self/clear_refs").write_text("5")
before = status("RssAnon")
exec(sys.argv[1])
print(sum(sizes), status("VmHWM") - status("RssFile") - before)
"""
ONE_STRIP = {"strip_size": 2**30}


def measured(content, work="upright(content, 10**8)"):
    command = [sys.executable, "-c", MEASURE, work]
    output = subprocess.run(command, input=content, capture_output=True, check=True).stdout
    return map(int, output.split())


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        ("JPEG", "RGB", {}),
        ("JPEG", "RGB", {"progressive": True, "subsampling": 0}),
        ("JPEG", "CMYK", {"progressive": True}),
        ("PNG", "RGBA", {}),
        ("PNG", "I;16", {}),
        ("WEBP", "RGBA", {"lossless": True, "method": 0, "quality": 0}),
        ("AVIF", "RGBA", {"speed": 10, "subsampling": "4:4:4"}),
        ("TIFF", "RGBA", {"compression": "tiff_lzw", "tiffinfo": {274: 6}, **ONE_STRIP}),
        ("TIFF", "YCbCr", {"compression": "jpeg", **ONE_STRIP}),
        ("TIFF", "RGB", {}),
        ("GIF", "P", {"disposal": 2, "transparency": 1}),
        ("BMP", "RGB", {}),
    ],
)
def test_no_less_is_reserved_than_decoding_takes_and_not_far_more(kind, mode, options):
    blotches = Image.fromarray(np.random.default_rng(0).integers(0, 255, (30, 40, 4), np.uint8)).resize(SIZE)
    through = {"RGBA": "RGBA", "I;16": "L"}.get(mode, "RGB")
    content = saved(blotches.convert(through).convert(mode), kind, **options)
    reserved, peak = measured(content)
    assert peak - SLACK <= reserved <= 3 * peak


@pytest.mark.parametrize(("size", "fit"), [((1200, 1200), "letterbox"), ((390, 1200), "stretch")])
def test_so_it_is_for_a_model_s_input_and_for_a_reduced_copy(size, fit):
    port = "Port('x', ElementType.FLOAT32, ())"
    preprocessing = f"Preprocessing({port}, *{size}, 3, True, False, '{fit}', (1, 1, 1), (0, 0, 0))"
    reserved, peak = measured(saved(Image.new("RGB", SIZE), "PNG"), f"to_input(content, {preprocessing}, 10**8)")
    assert peak - SLACK <= reserved <= 3 * peak


def test_tags_that_all_claim_the_same_bytes_do_not_each_get_a_copy():
    count = 2000
    tags = b"".join(struct.pack("<HHII", 1000 + tag, 7, 60_000, 8) for tag in range(count))
    exif = (b"Exif\0\0II*\0" + struct.pack("<IH", 8, count) + tags).ljust(60_100, b"\0")
    reserved, peak = measured(saved(Image.new("RGB", (8, 8)), "JPEG", exif=exif))
    assert peak - SLACK <= reserved
