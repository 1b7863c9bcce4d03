"""Proves from a graph that requests may be joined along their first axis."""

from inferd.planning.batching.proof import prove_batching

__all__ = ["prove_batching"]
