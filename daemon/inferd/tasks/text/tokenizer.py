"""A plan's tokenizer, which never pads or cuts by itself, whatever its file says."""

from collections.abc import Sequence

import tokenizers

from inferd.allowance import reserve_memory
from inferd.errors import BadRequestError, SetupError
from inferd.modelfiles.task_specs import TOKENIZER
from inferd.planning.plan import CompiledModel

#: The library allocates by itself, so these two are estimates: for each byte of its file, and for each character.
_BYTES_TO_LOAD = 16
_BYTES_TO_ENCODE = 64
#: Real text has about four characters for each token. What lies past this many for each is never read.
MAX_CHARACTERS_PER_TOKEN = 64


def load_tokenizer(model: CompiledModel) -> tokenizers.CompiledTokenizer:
    content = model.assets[TOKENIZER]
    reserve_memory(content.nbytes * _BYTES_TO_LOAD)
    tokenizers.set_max_threads(1)  # The scheduler has counted the cores.
    try:
        tokenizer = tokenizers.Tokenizer.from_str(content.tobytes().decode())
        tokenizer.padding = None
        tokenizer.truncation = None
        return tokenizer.compile()
    except ValueError as error:
        raise SetupError(f"the model's tokenizer.json cannot be used: {error}") from None


def reserve_to_encode(characters: int) -> None:
    reserve_memory(characters * _BYTES_TO_ENCODE)


def check_ids(tokenizer: tokenizers.CompiledTokenizer, ids: Sequence[int], what: str) -> None:
    """Checks the tokens that a client has made itself."""
    if any(tokenizer.id_to_token(each) is None for each in set(ids)):
        raise BadRequestError(f"{what} has a token id that is not in the model's vocabulary")
