"""Keeps a new graph from running on its old weights, and the reverse, while both are on their way. Pure logic."""

from inferd.files import Sources

_SECONDS_FOR_THE_REST = 5
_SECONDS_TO_COMPLETE = 600


class Mixtures:
    def __init__(self) -> None:
        #: By model name: when a version was last loaded with only some of its files new, and which were not.
        self._left_over: dict[str, tuple[float, set[str]]] = {}

    def seconds_to_wait(self, name: str, old: Sources, new: Sources, age: float, now: float) -> float:
        """Not above 0 if the new files can be loaded. `age` is the time since the last of them changed.

        Files that came too late for the last load do not wait, since what is serving is the mixture.
        """
        kept = {file for file, digest in new.items() if digest and old.get(file) == digest}
        replaced = {file for file, digest in new.items() if digest} - kept
        loaded_at, left_over = self._left_over.pop(name, (now, set()))
        if not (kept and replaced) or (replaced <= left_over and now - loaded_at < _SECONDS_TO_COMPLETE):
            return 0
        if (wait := _SECONDS_FOR_THE_REST - age) <= 0:
            self._left_over[name] = now, kept
        return wait
