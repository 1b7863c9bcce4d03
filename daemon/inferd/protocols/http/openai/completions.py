"""`/v1/chat/completions` and `/v1/completions`."""

import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

import msgspec

from inferd.errors import BadRequestError
from inferd.modelfiles.task_specs import Sampling
from inferd.protocols.http.openai.errors import error_body
from inferd.protocols.http.openai.exchange import Exchange
from inferd.protocols.http.openai.parameters import ChatRequest, CompletionRequest, GenerationRequest, Message
from inferd.protocols.http.openai.vectors import prompts_in
from inferd.protocols.http.response import Response, StreamedResponse, json_response
from inferd.server.failures import reported, status_of
from inferd.tasks.orders import ChatMessage, Generate, Prompt, Summary, Text

_EVENT_STREAM = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}

_Json = dict[str, object]


class Completion:
    """Makes the reply for one answer, as a whole or in chunks."""

    def __init__(self, model: str, is_chat: bool) -> None:
        self._is_chat = is_chat
        self._has_begun = False
        prefix = "chatcmpl" if is_chat else "cmpl"
        self._head = {"id": f"{prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    def whole(self, text: str, summary: Summary) -> _Json:
        content: _Json = {"message": {"role": "assistant", "content": text}} if self._is_chat else {"text": text}
        reply = self._with([_choice(content, summary.finish_reason)], "chat.completion")
        return reply | {"usage": _usage(summary)}

    def chunk(self, text: str, finish_reason: str | None = None) -> _Json:
        delta = {"content": text} if self._has_begun else {"role": "assistant", "content": text}
        self._has_begun = True
        content: _Json = {"delta": delta} if self._is_chat else {"text": text}
        return self._with([_choice(content, finish_reason)], "chat.completion.chunk")

    def usage_chunk(self, summary: Summary) -> _Json:
        return self._with([], "chat.completion.chunk") | {"usage": _usage(summary)}

    def _with(self, choices: list[_Json], kind_of_chat: str) -> _Json:
        return {**self._head, "object": kind_of_chat if self._is_chat else "text_completion", "choices": choices}


async def chat(exchange: Exchange) -> Response:
    request = await exchange.read_json(ChatRequest)
    request.max_tokens = request.max_completion_tokens or request.max_tokens
    return await _answer(exchange, request, [*map(_message, request.messages)], "")


async def completions(exchange: Exchange) -> Response:
    request = await exchange.read_json(CompletionRequest)
    prompt, *others = prompts_in(request.prompt, "prompt")
    if others:
        raise BadRequestError("the parameter 'prompt' is not implemented for more than one prompt")
    return await _answer(exchange, request, [], prompt)


def _message(message: Message) -> ChatMessage:
    if message.tool_calls or message.function_call:
        raise BadRequestError(f"'{'tool_calls' if message.tool_calls else 'function_call'}' is not implemented")
    if message.content is None and message.role != "assistant":
        raise BadRequestError(f"a message of the role '{message.role}' needs 'content'")
    content = message.content or ""
    text = content if isinstance(content, str) else "\n".join(part.text for part in content)
    return ChatMessage("system" if message.role == "developer" else message.role, text)


async def _answer(
    exchange: Exchange, request: GenerationRequest, messages: list[ChatMessage], prompt: Prompt
) -> Response:
    sampling = Sampling(**{name: getattr(request, name) for name in Sampling.__struct_fields__})
    stop = (request.stop,) if isinstance(request.stop, str) else tuple(request.stop)
    order = Generate(messages, prompt, request.max_tokens, stop, sampling, request.stream)
    completion = Completion(request.model, is_chat=bool(messages))
    if request.stream:
        return await StreamedResponse.begin(_chunks(exchange, request, order, completion), _EVENT_STREAM)
    async with aclosing(exchange.events(request.model, order)) as events:
        text = "".join([event.text async for event in events if isinstance(event, Text)])
    return json_response(completion.whole(text, exchange.summary))


async def _chunks(
    exchange: Exchange, request: GenerationRequest, order: Generate, completion: Completion
) -> AsyncGenerator[bytes, None]:
    """An error before the first chunk is raised, and gets its status. A later one ends the stream as an event."""
    has_begun = False
    try:
        async with aclosing(exchange.events(request.model, order)) as events:
            async for event in events:
                assert isinstance(event, Text)
                has_begun = True
                yield _event(completion.chunk(event.text))
    except Exception as error:
        if not has_begun:
            raise
        yield _event(error_body(status_of(error), reported(error, "a completion")))
        return
    last = [completion.chunk("", exchange.summary.finish_reason)]
    if request.stream_options and request.stream_options.include_usage:
        last.append(completion.usage_chunk(exchange.summary))
    yield b"".join(map(_event, last)) + b"data: [DONE]\n\n"


def _event(value: _Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(value)


def _choice(content: _Json, finish_reason: str | None) -> _Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}


def _usage(summary: Summary) -> _Json:
    return {
        "prompt_tokens": summary.prompt_tokens,
        "completion_tokens": summary.generated_tokens,
        "total_tokens": summary.prompt_tokens + summary.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": summary.cached_tokens},
    }
