"""The config file: its schema, and how it is read and checked."""

from inferd.config.address import Address
from inferd.config.loading import load_config
from inferd.config.schema import Config, ModelSettings

__all__ = ["Address", "Config", "ModelSettings", "load_config"]
