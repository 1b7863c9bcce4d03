"""Embeddings and rankings as JSON."""

import base64
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from inferd.graph import Array
from inferd.pacing import Bytes
from inferd.tasks.orders import Event, Summary, Vectors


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
