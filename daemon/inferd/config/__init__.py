"""The config file: its schema, and how it is read and checked."""

from inferd.config.loading import load_config
from inferd.config.schema import Address, Config, ModelSettings

__all__ = ["Address", "Config", "ModelSettings", "load_config"]
