"""The model directory: what is in it, which versions to serve, and following its changes."""

from inferd.repository.lifecycle import IndexEntry, ModelRepository

__all__ = ["IndexEntry", "ModelRepository"]
