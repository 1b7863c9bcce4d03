"""The model directory: what is in it, which versions to serve, and following its changes."""

from inferd.repository.catalog import Catalog, IndexEntry
from inferd.repository.lifecycle import ModelRepository

__all__ = ["Catalog", "IndexEntry", "ModelRepository"]
