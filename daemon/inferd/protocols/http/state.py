"""What the HTTP routes share, beside the service."""

from dataclasses import dataclass

from inferd.protocols.http.access import Gate
from inferd.protocols.http.regions import Regions


@dataclass
class HttpState:
    """Only `HttpProtocol` replaces its parts, at a reload."""

    gate: Gate
    regions: Regions
