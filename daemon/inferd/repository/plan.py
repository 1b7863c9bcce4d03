"""A plan as the front holds it."""

import itertools
import os

from inferd.files import Sources
from inferd.planning.plan import Description

_ids = itertools.count(1)


class ServedPlan:
    """An open plan file, and its description. Workers map the file, and the front never reads it.

    It does not change. Whoever has it last closes it: the job that had it compiled, or else the `Deployer`.
    """

    def __init__(self, description: Description, sources: Sources, descriptor: int, was_cached: bool = False) -> None:
        #: Workers know the plan by this number.
        self.id = next(_ids)
        self.description = description
        #: These are the digests of the files that it was made from.
        self.sources = sources
        self.descriptor = descriptor
        self.was_cached = was_cached
        status = os.fstat(descriptor)
        #: A plan that is in no cache takes memory for all of its file, whether a worker has it or not.
        self.is_on_disk = status.st_nlink > 0
        self.weight_bytes = description.footprint.packed_weights if self.is_on_disk else status.st_size
        #: It takes this much once, however many workers have it.
        self.shared_bytes = self.weight_bytes + description.footprint.device
        self._checked = (status.st_size, status.st_mtime_ns)

    @property
    def is_damaged(self) -> bool:
        """Whether something has written to the file since the compiler checked its checksum."""
        try:
            status = os.fstat(self.descriptor)
        except OSError:
            return True
        return (status.st_size, status.st_mtime_ns) != self._checked

    def close(self) -> None:
        os.close(self.descriptor)
        self.descriptor = -1
