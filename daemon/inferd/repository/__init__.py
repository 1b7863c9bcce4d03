"""The model directory: what is in it, which versions to serve, and following its changes."""

from inferd.repository.catalog import Catalog, IndexEntry
from inferd.repository.lifecycle import ModelRepository
from inferd.repository.triton_config import TritonConfig

__all__ = ["Catalog", "IndexEntry", "ModelRepository", "TritonConfig"]
