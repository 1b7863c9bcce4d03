"""Whether a model runs on a device, or in half precision, and why."""

import enum

import msgspec

from inferd.driver import DriverCache

#: These name two of the plans that a placement benchmark times. The third is named after the device's driver.
CPU = "cpu"
MIXED = "mixed"

#: A device or half precision must take less than this share of the usual time, or it is not worth its memory.
MAX_TIME_RATIO = 0.9
CHECKS_BEFORE_USE = 3
#: Checks go on for as long as it serves. Each costs a further run.
SECONDS_BETWEEN_CHECKS = 600

#: A method, and the shapes of its inputs.
RequestKind = tuple[str, tuple[tuple[int, ...], ...]]


class Cause(enum.StrEnum):
    """Why a model is on a device, or why it is not."""

    #: The device has not been tried yet.
    PENDING = "pending"
    #: The device was right and faster on invented input, and copies of real requests are being compared.
    CHECKING = "checking"
    FASTER = "faster"
    #: The driver list puts the model on the device.
    ORDERED = "ordered"
    UNAVAILABLE = "unavailable"
    UNSUITED = "unsuited"
    SLOWER = "slower"
    WRONG = "wrong"
    #: The device's driver reported an error: a build failure, an overflow, a lack of memory.
    FAILED = "failed"
    HUNG = "hung"
    CRASHED = "crashed"

    @property
    def is_in_favour(self) -> bool:
        return self in (Cause.FASTER, Cause.ORDERED)

    @property
    def is_transient(self) -> bool:
        """Whether the cause may be transient. Such a verdict is not remembered, and the device is tried again later."""
        return self in (Cause.FAILED, Cause.HUNG, Cause.CRASHED)


class Verdict(msgspec.Struct, frozen=True):
    """The decision on whether a model runs on the devices of `drivers`, with the timings behind it."""

    drivers: tuple[str, ...]
    cause: Cause
    reason: str
    #: For each candidate plan, the time of one request with its transfers.
    seconds: dict[str, float] = {}
    #: What the candidates were timed on.
    timed: RequestKind | None = None
    #: The cache remembers the verdict under this key. There is none if the device could not be opened.
    key: str | None = None

    @property
    def driver(self) -> str:
        return "+".join(self.drivers)

    @property
    def view(self) -> dict[str, object]:
        return {
            "driver": self.driver,
            "in_use": self.cause.is_in_favour,
            "cause": self.cause,
            "reason": self.reason,
            "seconds": self.seconds,
        }

    def changed(self, cause: Cause, reason: str) -> "Verdict":
        return msgspec.structs.replace(self, cause=cause, reason=reason)

    def __str__(self) -> str:
        return f"{'on' if self.cause.is_in_favour else 'not on'} {self.driver}: {self.reason}"


class HalfVerdict(msgspec.Struct, frozen=True):
    """The decision on whether a model's steps on the CPU run in half precision."""

    cause: Cause
    reason: str

    @property
    def is_final(self) -> bool:
        """Whether half precision has been dropped."""
        return self.cause not in (Cause.CHECKING, Cause.FASTER)

    @property
    def view(self) -> dict[str, object]:
        return {"in_use": self.cause.is_in_favour, "cause": self.cause, "reason": self.reason}

    def __str__(self) -> str:
        return f"{'in' if self.cause.is_in_favour else 'not in'} half precision: {self.reason}"


def remember(cache: DriverCache, verdict: Verdict) -> None:
    if verdict.key:
        cache.put(verdict.key, msgspec.json.encode(verdict))
