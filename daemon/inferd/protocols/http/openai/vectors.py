"""`/v1/embeddings` and `/v1/rerank`."""

import base64
from collections.abc import Iterable, Iterator, Sequence
from contextlib import aclosing
from typing import Any, cast

import msgspec
import numpy as np

from inferd.errors import BadRequestError
from inferd.graph import Array
from inferd.pacing import Bytes, Pace
from inferd.protocols.http.openai.exchange import Exchange
from inferd.protocols.http.openai.parameters import MAX_TEXTS, EmbeddingsRequest, RerankRequest
from inferd.protocols.http.response import Response, json_response
from inferd.tasks.orders import Embed, Event, Prompt, Rerank, Summary, Vectors

_MAX_TOKEN_ID = 2**31 - 1


async def embeddings(exchange: Exchange) -> Response:
    request = await exchange.read_json(EmbeddingsRequest)
    order = Embed(prompts_in(request.input, "input"), request.truncate, request.dimensions)
    items = [b""] * len(order.texts)
    size = 0
    pace = Pace()
    async with aclosing(exchange.events(request.model, order)) as events:
        async for event in events:
            for position, vector in rows_of([event]):
                items[position] = embedding_item(position, vector, request.encoding_format == "base64")
                size += len(items[position])
            exchange.reservation.reserve_reply(size)
            await pace.keep()
    return Response(embeddings_reply(request.model, items, exchange.summary))


async def rerank(exchange: Exchange) -> Response:
    request = await exchange.read_json(RerankRequest)
    documents = [each if isinstance(each, str) else each.text for each in request.documents]
    async with aclosing(exchange.events(request.model, Rerank(request.query, documents, request.truncate))) as events:
        results = ranking([event async for event in events])[: request.top_n]
    if request.return_documents:
        for result in results:
            result["document"] = {"text": documents[result["index"]]}
    return json_response(rerank_reply(request.model, results, exchange.summary))


def prompts_in(given: str | list[str | int | list[int]], name: str) -> list[Prompt]:
    """A list of numbers is the token ids of one text."""
    items = [given] if isinstance(given, str) or all(isinstance(each, int) for each in given) else given
    if any(isinstance(each, int) for each in items):
        raise BadRequestError(f"{name}: expected texts, or token ids, and not both")
    prompts = cast(list[Prompt], items)
    if len(prompts) > MAX_TEXTS:
        raise BadRequestError(f"{name} has {len(prompts)} texts, over the limit of {MAX_TEXTS}")
    for ids in (each for each in prompts if isinstance(each, list)):
        if not ids:
            raise BadRequestError(f"{name} has an empty list")
        if min(ids) < 0 or max(ids) > _MAX_TOKEN_ID:
            raise BadRequestError(f"{name} has a token id that is not in the model's vocabulary")
    return prompts


def rows_of(events: Iterable[Event]) -> Iterator[tuple[int, Array]]:
    for event in events:
        if isinstance(event, Vectors):
            rows = np.frombuffer(event.rows, np.float32).reshape(len(event.positions), -1)
            yield from zip(event.positions, rows, strict=True)


def embedding_item(position: int, vector: Array, is_base64: bool = False) -> bytes:
    embedding = base64.b64encode(vector.tobytes()).decode() if is_base64 else vector.tolist()
    return msgspec.json.encode({"object": "embedding", "index": position, "embedding": embedding})


def embeddings_reply(model: str, items: Sequence[bytes], summary: Summary) -> list[Bytes]:
    rest = msgspec.json.encode({"model": model, "usage": _usage(summary)})
    separated = [part for item in items for part in (b",", item)][1:]
    return [b'{"object":"list","data":[', *separated, b"]," + rest[1:]]


def ranking(events: Iterable[Event]) -> list[dict[str, Any]]:
    """Gives the best document first. Of equal ones, the earlier comes first."""
    ranked = sorted((-float(row[0]), position) for position, row in rows_of(events))
    return [{"index": position, "relevance_score": -score} for score, position in ranked]


def rerank_reply(model: str, results: Sequence[object], summary: Summary) -> dict[str, object]:
    return {"model": model, "results": results, "usage": _usage(summary)}


def _usage(summary: Summary) -> dict[str, int]:
    return {"prompt_tokens": summary.prompt_tokens, "total_tokens": summary.prompt_tokens}
