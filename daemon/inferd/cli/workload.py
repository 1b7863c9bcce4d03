"""The runs that `inferd bench` times: one input again and again, or each of many shapes once."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from inferd.cli.inputs import given_or_invented
from inferd.cli.sizes import SizedInputs, SizeFlags
from inferd.errors import ConfigError
from inferd.graph import Array, OperandError
from inferd.graph.shapes import format_shape
from inferd.machine.memory import available_memory, format_size
from inferd.runtime.executor import Executor
from inferd.runtime.trials import Shapes, TrialBudget

#: Random input is drawn in 64 bits, and then converted.
_BYTES_OF_AN_INVENTED_ELEMENT = 16


@dataclass(frozen=True)
class Workload:
    """The inputs on which one method is timed."""

    method: str
    #: The drivers are tuned and warmed up on this.
    first: Sequence[Array]
    #: The source of further inputs, if flags gave the sizes.
    sized: SizedInputs | None = None

    @property
    def shapes(self) -> Shapes:
        return [value.shape for value in self.first]

    @property
    def view(self) -> dict[str, Shapes]:
        smallest, largest = self._extremes
        extremes = {} if smallest == largest else {"smallest_shapes": smallest, "largest_shapes": largest}
        return {"shapes": self.shapes, **extremes}

    def __str__(self) -> str:
        smallest, largest = self._extremes
        if smallest == largest:
            return _listed(smallest)
        shapes = (
            ", ".join(str(low) if low == high else f"{low}..{high}" for low, high in zip(*pair, strict=True))
            for pair in zip(smallest, largest, strict=True)
        )
        return f"[{'], ['.join(shapes)}], with no shape repeated"

    def timed(self) -> Iterator[Sequence[Array]]:
        """Yields the inputs of each timed run. It ends only if the shapes vary, once all of them have been used."""
        if self.sized and self.sized.smallest != self.sized.largest:
            return map(self.sized.inputs, self.sized.others())
        return itertools.repeat(self.first)

    def run(self, executor: Executor, inputs: Sequence[Array], budget: TrialBudget | None = None) -> None:
        if self.sized is None:
            executor.run(self.method, inputs)
            return
        try:
            executor.trial_run(self.method, inputs, budget=budget)
        except OperandError as error:
            reason = executor.why_rejected(self.method, inputs) or error
            raise OperandError(f"the model rejects {_listed([x.shape for x in inputs])}: {reason}") from None

    @property
    def _extremes(self) -> tuple[Shapes, Shapes]:
        if self.sized is None:
            return self.shapes, self.shapes
        return self.sized.shapes(self.sized.smallest), self.sized.shapes(self.sized.largest)


def workload_for(executor: Executor, method: str, arguments: Sequence[str], flags: SizeFlags) -> Workload:
    """Makes the workload and tries it on the executor, so that bad inputs are not taken for a driver's failure."""
    if not any(flags):
        workload = Workload(method, given_or_invented(executor, method, arguments))
        workload.run(executor, workload.first)
        return workload
    if arguments:
        raise ConfigError("give the inputs in files, or by --size, --shape and --value, and not both")
    sized = SizedInputs(executor.description.methods[method].inputs, flags)
    room = available_memory()
    largest = sized.shapes(sized.largest)
    try:
        if sum(map(math.prod, largest)) * _BYTES_OF_AN_INVENTED_ELEMENT > room:
            raise MemoryError
        workload = Workload(method, sized.inputs(sized.middle), sized)
        for choice in (sized.smallest, sized.largest):
            workload.run(executor, sized.inputs(choice), TrialBudget(room))
    except MemoryError:
        raise ConfigError(
            f"a run on {_listed(largest)} needs more than the {format_size(room)} that are free"
        ) from None
    return workload


def _listed(shapes: Shapes) -> str:
    return ", ".join(map(format_shape, shapes))
