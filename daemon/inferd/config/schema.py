"""Every config key, with its type and its default. `config/inferd.toml` explains each."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field

from inferd.config.address import Address, Endpoint, Network, TcpAddress
from inferd.driver import OptionsMap
from inferd.graph.enums import LogLevel, OptimizationLevel
from inferd.graph.model import BoxUnits, DecoderName, Resize

DEFAULT_DRIVERS = ("opencl", "xnnpack", "reference")
#: 1 is the highest. Those above this one are urgent, and those below it are the first to be shed.
NORMAL_PRIORITY = 5

Count = Annotated[int, Meta(ge=1, le=10**9)]
Seconds = Annotated[float, Meta(gt=0, le=10**9)]
Share = Annotated[float, Meta(ge=0, le=1)]
Side = Annotated[int, Meta(ge=1, le=2**13)]
SecondsOrZero = Annotated[float, Meta(ge=0, le=10**9)]


class ByteSize(int):
    """A number of bytes, or text such as "64 MiB" or "1.5GB"."""

    @classmethod
    def parse(cls, value: object) -> "ByteSize":
        if match := re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", str(value).strip().lower()):
            number, prefix, is_binary = match.groups("")
            size = float(number) * (1024 if is_binary else 1000) ** ("", "k", "m", "g", "t").index(prefix)
            if 1 <= size < 2**62:
                return cls(size)
        raise ValueError('Expected a size such as 4096, "64 MiB" or "2 GB"')


DEFAULT_HELD_SIZE = ByteSize(256 * 2**20)


class MemoryLimit(ByteSize):
    """A size of which the daemon itself does not take all."""

    @classmethod
    def parse(cls, value: object) -> ByteSize:
        if (size := super().parse(value)) < 128 * 2**20:
            raise ValueError('Expected a size of "128 MiB" or more')
        return size


def expand_home(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises for a user with no home)


def _default_cache_dir() -> Path:
    if managed := os.environ.get("CACHE_DIRECTORY"):  # set by systemd
        return Path(managed.split(":")[0])
    return expand_home(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "inferd"


class Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One table of the config file. It never changes: a reload makes a new one."""


class Server(Section, frozen=True):
    listen: Address = field(default_factory=lambda: Address("127.0.0.1", 8000))
    token_file: Path | None = None
    allow_anonymous: bool = False
    allowed_hosts: tuple[str, ...] = ()
    tls_certificate: Path | None = None
    tls_key: Path | None = None
    shared_memory: bool = False
    max_image_pixels: Count = 50_000_000
    max_request_size: ByteSize = ByteSize(64 * 2**20)
    #: `MemoryLimits` fits the defaults of these two to the machine.
    max_held_size: ByteSize = DEFAULT_HELD_SIZE
    memory_limit: MemoryLimit | None = None
    max_connections: Count = 512
    client_timeout: Seconds = 30
    drain_delay: SecondsOrZero = 0
    drain_timeout: SecondsOrZero = 30


class Repository(Section, frozen=True):
    path: Path | None = None
    rescan_interval: Seconds = 60
    compile_timeout: Seconds = 600
    removal_delay: SecondsOrZero = 3
    #: `MemoryLimits` has the defaults of these two.
    compile_memory: ByteSize | None = None
    memory_budget: ByteSize | None = None


class Scheduler(Section, frozen=True):
    workers: Literal["auto"] | Annotated[int, Meta(ge=1, le=1024)] = "auto"
    worker_idle_timeout: Seconds = 30
    max_temperature: Annotated[float, Meta(gt=0, le=200)] | None = None
    sysfs: Path = Path("/sys")

    @property
    def worker_count(self) -> int | None:
        return None if self.workers == "auto" else self.workers


class Cache(Section, frozen=True):
    dir: Path = field(default_factory=_default_cache_dir)
    max_size: ByteSize = ByteSize(2 * 2**30)


class Log(Section, frozen=True):
    level: LogLevel = LogLevel.INFO


class DeepStack(Section, frozen=True):
    model: str | None = None
    face_model: str | None = None
    labels: tuple[str, ...] = ()
    min_confidence: Share = 0.4
    max_predictions: Count = 20


class Frigate(Section, frozen=True):
    listen: Endpoint | None = None
    allowed_peers: tuple[Network, ...] = ()


class Wyoming(Section, frozen=True):
    listen: TcpAddress | None = None
    allowed_peers: tuple[Network, ...] = ()


Pooling = Literal["mean", "cls", "last", "max"]


class TextSettings(Section, frozen=True):
    """How a model takes text. None leaves a key to its folder."""

    pooling: Pooling | None = None
    normalize: bool | None = None
    max_tokens: Count | None = None
    truncate: bool = False


class SpeechSettings(Section, frozen=True):
    """How a model hears or speaks. None leaves a key to its folder."""

    language: Annotated[str, Meta(pattern=r"^[A-Za-z]{2,3}([-_][A-Za-z0-9]+)*\Z")] | None = None


CropTable = dict[str, str]
_AnchorSizes = Annotated[tuple[Annotated[float, Meta(gt=0, le=10**9)], ...], Meta(min_length=6, max_length=6)]


class ImageSettings(Section, frozen=True):
    """How a model takes pictures, and what its outputs mean. None leaves a key to its file, or to its decoder."""

    #: These are the width and the height.
    size: tuple[Side, Side] | None = None
    layout: Literal["nchw", "nhwc"] | None = None
    channel_order: Literal["rgb", "bgr"] | None = None
    resize: Resize | None = None
    mean: float | tuple[float, ...] | None = None
    std: float | tuple[float, ...] | None = None
    decoder: DecoderName | None = None
    output: str | tuple[str, ...] | None = None
    box_units: BoxUnits | None = None
    #: These are the keypoints of each box, and the values of each keypoint.
    keypoints: tuple[Count, Count] | None = None
    #: For each raw head, finest first, these are the widths and heights of its three anchors in turn.
    anchors: tuple[_AnchorSizes, _AnchorSizes, _AnchorSizes] | None = None
    first_class: Literal[0, 1] | None = None
    softmax: bool | None = None
    top: Count | None = None
    min_confidence: Share | None = None
    max_overlap: Share | None = None
    #: For each label, this names the model that gets the crops of its boxes.
    crops: CropTable = {}


class StateOutput(Section, frozen=True):
    """The output that an input is fed from in the next request of a sequence."""

    output: str
    #: This is the input's shape when a sequence starts. -1 leaves an axis to the model's file.
    shape: tuple[Annotated[int, Meta(ge=-1, le=10**9)], ...] | None = None
    #: If this is true, clients still get the output.
    publish: bool = False

    @classmethod
    def of(cls, value: "str | StateOutput") -> "StateOutput":
        return cls(output=value) if isinstance(value, str) else value


#: It is keyed by input. Each `*` in an input's name stands for any text, and for the same in the output's name.
StateTable = dict[str, str | StateOutput]


class Latest(Section, frozen=True):
    """The policy that serves this many of the highest versions."""

    latest: Count


#: It serves the highest version that loads, every one, the highest few, or those listed.
VersionPolicy = (
    Literal["latest", "all"] | Latest | Annotated[tuple[Annotated[int, Meta(ge=1)], ...], Meta(min_length=1)]
)


#: For each version's number, this has its share of the requests that name no version.
TrafficSplit = dict[Annotated[str, Meta(pattern=r"^[1-9][0-9]{0,17}\Z")], Annotated[float, Meta(ge=0, le=10**9)]]


class Defaults(Section, frozen=True):
    """The keys that apply to each model whose own table does not set them."""

    drivers: Annotated[tuple[str, ...], Meta(min_length=1)] = DEFAULT_DRIVERS
    placement: Literal["auto", "ordered"] = "auto"
    optimization: OptimizationLevel = OptimizationLevel.ALL
    strict_slices: bool = False
    max_shapes: Count = 16
    versions: VersionPolicy = "latest"
    unload_first: bool = False
    load: Literal["always", "on_demand"] = "always"
    idle_unload: SecondsOrZero = 600
    priority: Count = NORMAL_PRIORITY
    timeout: SecondsOrZero = 0
    queue: Literal["fifo", "newest"] = "fifo"
    max_queue: Count = 128
    max_batch: Count = 1
    batch_delay: SecondsOrZero = 0
    hang_timeout: Seconds = 60
    max_crashes: Count = 5
    max_sequences: Count = 256
    sequence_timeout: Seconds = 600
    max_tasks: Count = 4


class ModelSettings(Defaults, frozen=True):
    """All that applies to one model."""

    #: These are the names of its classes, or else this is a file of them.
    labels: str | tuple[str, ...] | None = None
    #: Of several graphs such as `model.onnx` and `model_int8.onnx`, this chooses the one with that suffix.
    variant: str | None = None
    image: ImageSettings = ImageSettings()
    text: TextSettings = TextSettings()
    speech: SpeechSettings = SpeechSettings()
    #: These are keyed by the driver's id.
    options: dict[str, dict[str, Any]] = {}
    #: None leaves it to `config.pbtxt`.
    state: StateTable | None = None
    traffic: TrafficSplit | None = None

    def __post_init__(self) -> None:
        for name, value in (self.state or {}).items():
            if name.count("*") != (output := StateOutput.of(value).output).count("*"):
                raise ValueError(f"{name!r} and {output!r} must have the same number of *")

    @property
    def traffic_weights(self) -> dict[int, float]:
        return {int(number): weight for number, weight in (self.traffic or {}).items()}

    @property
    def version_policy(self) -> VersionPolicy:
        """The versions that `traffic` names are served in the place of the latest, and beside those that are listed."""
        if not self.traffic or self.versions == "all":
            return self.versions
        listed = self.versions if isinstance(self.versions, tuple) else ()
        return tuple(sorted({*listed, *self.traffic_weights}))

    @property
    def options_map(self) -> OptionsMap:
        return OptionsMap(self.options)

    def loaded_as(self, old: "ModelSettings") -> "ModelSettings":
        """Gives these settings to a model that is loaded already, which keeps those that only a load can change."""
        of_plan = ("drivers", "placement", "optimization", "strict_slices", "options", "state")
        keys = (*of_plan, "load", "max_shapes", "max_batch")
        return msgspec.structs.replace(self, **{key: getattr(old, key) for key in keys})


class Config(Section, frozen=True):
    """The whole config. A running daemon reads it through `LiveConfig`."""

    server: Server = field(default_factory=Server)
    repository: Repository = field(default_factory=Repository)
    scheduler: Scheduler = field(default_factory=Scheduler)
    cache: Cache = field(default_factory=Cache)
    log: Log = field(default_factory=Log)
    deepstack: DeepStack = field(default_factory=DeepStack)
    frigate: Frigate = field(default_factory=Frigate)
    wyoming: Wyoming = field(default_factory=Wyoming)
    drivers: dict[str, dict[str, Any]] = {}
    defaults: Defaults = field(default_factory=Defaults)
    #: Each table has only the keys that it sets.
    models: dict[str, dict[str, Any]] = {}

    def with_tables(self, tables: Mapping[str, Mapping[str, Any]]) -> "Config":
        """Adds further keys for models, which rank below those of their own tables."""
        names = tables.keys() | self.models.keys()
        return msgspec.structs.replace(
            self, models={name: {**tables.get(name, {}), **self.models.get(name, {})} for name in names}
        )

    def settings_for(self, model: str) -> ModelSettings:
        """Key by key, the model's table overrides `[defaults]`, and its options override `[drivers]`."""
        table = self.models.get(model, {})
        own = table.get("options", {})
        options = {driver: self.drivers.get(driver, {}) | own.get(driver, {}) for driver in self.drivers | own}
        return msgspec.convert(msgspec.to_builtins(self.defaults) | table | {"options": options}, ModelSettings)
