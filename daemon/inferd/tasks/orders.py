"""What a client asks of a model for text or speech, whichever protocol brought it, and what comes back."""

from collections.abc import Iterable
from typing import ClassVar, Literal

import msgspec

from inferd.modelfiles.task_specs import Sampling, TaskKind

#: A text may also come as the ids of its tokens.
Prompt = str | list[int]
AudioFormat = Literal["mp3", "opus", "flac", "wav", "pcm"]


class _Tagged(msgspec.Struct, frozen=True, tag=True):
    """Its class's name is its tag on the way to or from a worker."""


class Embed(_Tagged, frozen=True):
    """Gives `Vectors`."""

    kind: ClassVar[TaskKind] = "embeddings"

    texts: list[Prompt]
    #: None leaves it to the config.
    truncate: bool | None = None
    #: Only so many of each vector's first numbers are wanted.
    dimensions: int | None = None


class Rerank(_Tagged, frozen=True):
    """Gives `Vectors` of one number each, from 0 to 1."""

    kind: ClassVar[TaskKind] = "rerank"

    query: str
    documents: list[str]
    truncate: bool | None = None


class ChatMessage(msgspec.Struct, frozen=True):
    role: str
    content: str


class Generate(_Tagged, frozen=True):
    """Gives `Text`. It has either messages or a prompt."""

    kind: ClassVar[TaskKind] = "generation"

    messages: list[ChatMessage] = []
    prompt: Prompt = ""
    #: None is as many as the model's context has room for.
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    sampling: Sampling = Sampling()
    is_streamed: bool = False


class Pcm(msgspec.Struct, frozen=True):
    """The form of bare samples, which are signed and little-endian. `width` is 1 to 4 bytes."""

    rate: int
    width: int
    channels: int


class Transcribe(_Tagged, frozen=True):
    """Gives a `Segment` for each stretch of speech. The sound itself travels beside the order."""

    kind: ClassVar[TaskKind] = "transcription"

    #: If this is None, the sound is a file.
    pcm: Pcm | None = None
    #: This is a code such as "de" or "en-US". None has the model detect it.
    language: str | None = None
    #: The model takes this for what was said just before, and follows its spelling.
    prompt: str = ""
    temperature: float = 0
    #: If this is true, segments are short enough for subtitles.
    wants_times: bool = False
    translates: bool = False


class Speak(_Tagged, frozen=True):
    """Gives a `Sound` for each sentence. Together they are one file, of one channel."""

    kind: ClassVar[TaskKind] = "speech"

    text: str
    #: "pcm" has bare samples of 16 bits.
    format: AudioFormat
    #: None is the voice's own rate.
    sample_rate: int | None = None
    #: This is a speaker's name or number. A voice with one speaker ignores it.
    speaker: str | None = None
    speed: float = 1
    #: If this is false, the one `Sound` comes at the end, and the file's header states its length.
    is_streamed: bool = True


Order = Embed | Rerank | Generate | Transcribe | Speak


class Vectors(_Tagged, frozen=True):
    """The results for some of an order's texts, which may come in any order."""

    positions: list[int]
    #: There is a row of float32 for each position.
    rows: bytes


class Text(_Tagged, frozen=True):
    text: str


class Segment(_Tagged, frozen=True):
    #: These are in seconds.
    start: float
    end: float
    #: It begins with a space in languages that have those, so the segments are joined with nothing between them.
    text: str
    tokens: list[int]
    #: These describe the whole window that the segment was heard in.
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Sound(_Tagged, frozen=True):
    content: bytes


class Summary(_Tagged, frozen=True):
    """Ends every task that succeeds."""

    prompt_tokens: int = 0
    #: So many of the prompt's tokens were in the cache already.
    cached_tokens: int = 0
    generated_tokens: int = 0
    finish_reason: Literal["stop", "length"] = "stop"
    #: This is the length of the sound that was heard or made.
    audio_seconds: float = 0
    #: This is None if nothing was said, and the order named none.
    language: str | None = None


Event = Vectors | Text | Segment | Sound | Summary


def is_streamed(order: Order) -> bool:
    """Whether its client waits for each event, and not only for the last."""
    return isinstance(order, Generate | Speak) and order.is_streamed


def transcript_of(segments: Iterable[Segment]) -> str:
    return "".join(segment.text for segment in segments).strip()
