"""The config file: its schema, and how it is read and checked."""

from inferd.config.address import Address
from inferd.config.loading import load_config
from inferd.config.schema import Config, ModelSettings, StateOutput, StateTable

__all__ = ["Address", "Config", "ModelSettings", "StateOutput", "StateTable", "load_config"]
