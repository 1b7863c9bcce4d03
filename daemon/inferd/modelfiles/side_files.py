"""The content of a version's side files, which take over together with its model."""

import msgspec

from inferd.labels import Labels
from inferd.modelfiles.triton_config import TritonConfig


class SideFiles(msgspec.Struct, frozen=True):
    """A version's labels and `config.pbtxt`, as they were read at one time."""

    #: The labels of each output, by its name. Those under None are for any output.
    labels: dict[str | None, Labels] = {}
    triton: TritonConfig = TritonConfig()
