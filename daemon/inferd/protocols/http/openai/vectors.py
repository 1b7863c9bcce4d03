"""`/v1/embeddings` and `/v1/rerank`."""

from contextlib import aclosing
from typing import cast

from inferd.errors import BadRequestError
from inferd.pacing import Pace
from inferd.protocols.http.openai.exchange import Exchange
from inferd.protocols.http.openai.parameters import MAX_TEXTS, EmbeddingsRequest, RerankRequest
from inferd.protocols.http.openai.vector_replies import embedding_item, embeddings_reply, ranking, rerank_reply, rows_of
from inferd.protocols.http.response import Response, json_response
from inferd.tasks.orders import Embed, Prompt, Rerank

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
