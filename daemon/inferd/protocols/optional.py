"""What the protocols that are off by default need before they can start. It imports none of them."""

from importlib.util import find_spec

from inferd.config import Config
from inferd.errors import ConfigError
from inferd.protocols.peers import check_peers


def check_optional_protocols(config: Config) -> None:
    """Raises `ConfigError` for what would stop a daemon, but for an address that is taken."""
    check_peers(config.frigate)
    check_peers(config.wyoming)
    if config.wyoming.listen:
        check_wyoming_installed()


def check_wyoming_installed() -> None:
    if not find_spec("wyoming"):
        raise ConfigError("wyoming.listen needs the package wyoming: install inferd with its extra, inferd[speech]")
