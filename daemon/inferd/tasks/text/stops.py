"""Ends a text at the first of some stop sequences, while it is still being written."""

from collections.abc import Sequence


class StopSequences:
    """Holds back the end of the text for as long as that could be the start of a stop sequence."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self.held = ""
        self.is_reached = False

    def add(self, piece: str) -> str:
        """Gives the text that is now certain to be part of the answer."""
        text = self.held + piece
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.is_reached = True
            self.held = ""
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        certain = next(starts, len(text))
        self.held = text[certain:]
        return text[:certain]
