"""The OpenCL driver's side of the driver contract.

The front imports this file to check the config, so all else is imported only once a device is wanted.
"""

from collections.abc import Iterable, Sequence

from inferd.driver import Driver, Executable, Finding, Host
from inferd.graph import Graph
from inferd_opencl.options import OpenclOptions

_HALF_TOLERANCE = 0.03


class OpenclDriver(Driver[OpenclOptions]):
    """Runs one model's graphs on an OpenCL device. Its `Session` does the work."""

    feature_level = 5
    options_type = OpenclOptions
    uses_device = True

    def __init__(self, options: OpenclOptions, host: Host) -> None:
        from inferd_opencl.session import Session

        super().__init__(options, host)
        self._session = Session(options, host)

    @classmethod
    def diagnose(cls, options: OpenclOptions) -> Iterable[Finding]:
        from inferd_opencl.diagnosis import diagnose

        return diagnose(options)

    @property
    def build(self) -> str:
        return self._session.build

    @property
    def device_name(self) -> str:
        return self._session.device.name

    @property
    def device_bytes(self) -> int:
        return self._session.held_bytes

    @property
    def tolerance(self) -> float:
        return _HALF_TOLERANCE if self.options.precision == "float16" else super().tolerance

    def refusals(self, graph: Graph) -> Sequence[str | None]:
        return self._session.refusals(graph)

    def prepare(self, graph: Graph) -> Executable:
        return self._session.prepare(graph)
