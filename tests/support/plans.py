"""Plans and versions for tests that run no model. A plan's file is real, and has nothing in it."""

import os
from pathlib import Path

from inferd.config import ModelSettings
from inferd.graph import ElementType
from inferd.graph.model import Port, Signature
from inferd.modelfiles.side_files import SideFiles
from inferd.planning.plan import Batching, CpuLimits, Description, Footprint
from inferd.planning.verdict import Cause, Verdict
from inferd.repository.plan import ServedPlan
from inferd.repository.version import Metadata, Version

FASTER = Verdict(("opencl",), Cause.FASTER, "it is faster")
ORDERED = Verdict(("opencl",), Cause.ORDERED, "the driver list says so")


def description_of(methods=("forward",), state=(), max_rows=1, activations=0, needs_device=False, threads=1):
    """Each method takes one vector of any length, and gives another."""
    x, y = (Port(name, ElementType.FLOAT32, (None,)) for name in "xy")
    return Description(
        platform="onnx",
        methods=dict.fromkeys(methods, Signature((x,), (y,), state)),
        passed_over={},
        footprint=Footprint(activations=activations),
        needs_device=needs_device,
        cpu_limits=CpuLimits(threads),
        batching=dict.fromkeys(methods, Batching(max_rows)),
    )


def plan_of(size=100, is_on_disk=False, **traits):
    """Its weights count as `size` bytes. The caller sees to it that it is closed."""
    descriptor = os.memfd_create("test-plan")
    os.ftruncate(descriptor, size)
    plan = ServedPlan(description_of(**traits), {}, descriptor)
    plan.is_on_disk = is_on_disk
    return plan


def damage(plan):
    os.ftruncate(plan.descriptor, os.fstat(plan.descriptor).st_size + 1)


def is_open(plan):
    return plan.descriptor != -1


def open_plan_files():
    """Counts what the kernel says, and not what the plans say of themselves."""
    return sum("memfd:test-plan" in str(link.resolve()) for link in Path("/proc/self/fd").iterdir())


def version_of(plan, listener, key=("m", 1), path=Path("m/1/model.onnx"), settings=None):
    metadata = Metadata.of(plan.description, SideFiles())
    return Version(key, path, plan, settings or ModelSettings(), metadata, listener)
