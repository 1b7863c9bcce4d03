"""The keys of `[drivers.opencl]`."""

from typing import Literal

from inferd.driver import DriverOptions


class OpenclOptions(DriverOptions, frozen=True):
    """The driver's settings, which `docs/gpu.md` describes."""

    #: This is a part of a device's or its platform's name, in any case. Among those that match, a GPU comes first.
    device: str = ""
    allow_cpu_device: bool = False
    precision: Literal["float32", "float16"] = "float32"
    tuning: bool = False
    #: The programs in this folder take the place of the package's.
    kernel_path: str = ""

    def __post_init__(self) -> None:
        if self.kernel_path and not self.kernel_path.startswith("/"):
            raise ValueError(f"kernel_path must be an absolute path, and is '{self.kernel_path}'")
