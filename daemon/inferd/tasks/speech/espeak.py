"""The program espeak-ng, which spells text in the phonetic alphabet. It is under the GPL, and so is not linked in."""

import re
import subprocess
import unicodedata
from contextlib import suppress

from inferd.errors import SetupError
from inferd.tasks.requirements import ESPEAK

#: It reads a line of at most 1,000 bytes, and a character has up to four.
MAX_CHARACTERS = 240
#: It answers a line with any number of lines. So each is followed by these phonemes, which all its voices print alike.
_END = "mnnmnnm"
#: It takes control characters for commands, and two brackets for the start of phonemes.
_NOT_TEXT = re.compile(r"[\x00-\x1f\x7f]|(?<=\[)(?=\[)")
#: It brackets a word that it reads in another language with the names of the two.
_LANGUAGE_SWITCH = re.compile(r"\([^)]*\)")
#: It reads UTF-8, makes no sound, and prints phonemes.
_FLAGS = ("-b", "1", "-q", "--ipa")


class Espeak:
    """One process for one request, so that no request can get another's text."""

    def __init__(self, voice: str) -> None:
        self._voice = voice
        self._process = subprocess.Popen(
            [ESPEAK, *_FLAGS, "-v", voice],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # It may quote the text.
            encoding="utf-8",
            errors="replace",
        )

    def phonemes(self, text: str) -> str:
        """Takes up to `MAX_CHARACTERS`. Punctuation is lost."""
        process = self._process
        assert process.stdin
        assert process.stdout
        # Its rules know an accent only as a part of its letter.
        text = unicodedata.normalize("NFC", text)
        with suppress(BrokenPipeError):
            process.stdin.write(f"{_NOT_TEXT.sub(' ', text)}\n[[{_END}]]\n")
            process.stdin.flush()
        clauses = list[str]()
        for line in process.stdout:
            if line.strip() == _END:
                return " ".join(_LANGUAGE_SWITCH.sub("", " ".join(clauses)).split())
            clauses.append(line)
        raise SetupError(f"{ESPEAK} has ended: it may lack the voice {self._voice!r}, which the model asks for")

    def close(self) -> None:
        self._process.kill()
        with suppress(BrokenPipeError):
            self._process.communicate()
