"""Turns a conversation into a prompt's tokens, with the template of the model's folder."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import CompiledTokenizer

from inferd.errors import BadRequestError, SetupError
from inferd.tasks.orders import ChatMessage

#: Templates mark the assistant's words with these for training. They print nothing.
_TRAINING_TAGS = re.compile(r"({%[-+]?\s*(?:end)?)generation(\s*[-+]?%})")
#: Unicode keeps this character for a program's own use. While a template runs, it brackets the number of a literal.
_MARK = "\ufdd0"
_MARKED = re.compile(f"{_MARK}([0-9]+){_MARK}")
_MAX_REPEATS = 1000


class _RefusalError(Exception):
    """The template itself has refused the conversation."""


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, which also refuses the arithmetic that could fill the memory in one call."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if any(isinstance(operand, int) and abs(operand) > _MAX_REPEATS for operand in (left, right)):
            raise SecurityError(f"an operand of {operator} is over {_MAX_REPEATS}")
        return super().call_binop(context, operator, left, right)


class ChatTemplate:
    """It is rendered as transformers renders it. Making one raises `SetupError` if it does not parse."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], tokenizer: CompiledTokenizer) -> None:
        sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        sandbox.filters["tojson"] = _to_json
        sandbox.globals.update(special_tokens, raise_exception=_refuse, strftime_now=time.strftime)
        try:
            self._template = sandbox.from_string(_TRAINING_TAGS.sub(r"\1with\2", source))
        except (jinja2.TemplateSyntaxError, RecursionError) as error:
            raise SetupError(f"the model's chat template does not parse: {error}") from None
        self._tokenizer = tokenizer
        special = (token.content for token in tokenizer.added_tokens.values() if token.special)
        self._literals = re.compile("|".join(map(re.escape, sorted([_MARK, *special], key=len, reverse=True))))

    def tokens(self, messages: Sequence[ChatMessage], max_characters: int) -> list[int] | None:
        """Gives None for a longer prompt.

        Only the template writes special tokens. One that a message spells out stays text, and so cannot end its turn.
        """
        literals: list[str] = []

        def marked(match: re.Match[str]) -> str:
            literals.append(match[0])
            return f"{_MARK}{len(literals) - 1}{_MARK}"

        turns = [{"role": each.role, "content": self._literals.sub(marked, each.content)} for each in messages]
        if (prompt := self._render(turns, max_characters)) is None:
            return None
        ids: list[int] = []
        for position, part in enumerate(_MARKED.split(prompt) if literals else [prompt]):
            is_literal = position % 2 == 1
            text = literals[int(part)] if is_literal else part
            ids += self._tokenizer.encode(text, add_special_tokens=False, encode_special_tokens=is_literal).ids
        return ids

    def _render(self, messages: list[dict[str, str]], max_characters: int) -> str | None:
        parts = []
        length = 0
        try:
            for part in self._template.generate(messages=messages, add_generation_prompt=True, tools=None):
                parts.append(part)
                length += len(part)
                if length > max_characters:
                    return None
        except _RefusalError as error:
            raise BadRequestError(f"the model's chat template refuses the messages: {error!s:.200}") from None
        except MemoryError:
            raise
        except Exception as error:  # Its text could quote a message.
            raise SetupError(f"the model's chat template has failed with {type(error).__name__}") from None
        return "".join(parts)


def _refuse(reason: str) -> NoReturn:
    raise _RefusalError(reason)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which no model has been trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
