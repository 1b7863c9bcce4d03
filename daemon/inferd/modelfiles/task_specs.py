"""What a model's folder says about its task with text or speech. It is kept with the plan."""

from typing import Literal

import msgspec

from inferd.config.schema import Pooling

TaskKind = Literal["embeddings", "rerank", "generation", "transcription", "speech"]
#: Each input of a text model has one of these meanings. `start_position` is that of the run's first token alone.
Role = Literal["input_ids", "attention_mask", "token_type_ids", "position_ids", "cache_position", "start_position"]

#: The compiler adds methods for a task, whose names begin with this. Clients neither see nor reach them.
INTERNAL = "#"
#: It takes the tokens that follow those in its cache, which is its state, and gives the last one's logits.
DECODE = f"{INTERNAL}decode"
#: It takes the first tokens and the encoder's output. It gives the last tokens' logits, and all caches.
PREFILL = f"{INTERNAL}prefill"
#: It gives those of so many tokens. Whisper's start token, whose logits tell of silence, may have three behind it.
PREFILL_LOGITS = 4

#: Exporters begin the names of a decoder's caches with these, as inputs and as outputs.
PAST = "past_key_values."
PRESENT = "present."
#: This input of a decoder takes what its encoder has given.
ENCODER_OUTPUT = "encoder_hidden_states"

#: These are the keys of the files that a plan carries along for its task.
TOKENIZER = "tokenizer"
CHAT_TEMPLATE = "chat_template"


class _Spec(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    """Its class's name is its tag in a plan file."""


class Unusable(_Spec, frozen=True):
    """The graph looks like one for text or speech, and its folder lacks something. The tensor routes still work."""

    problem: str


class EncoderSpec(_Spec, frozen=True):
    """A model that reads a whole text in one run."""

    method: str
    roles: tuple[Role, ...]
    #: This is the position of the output that counts.
    output: int
    #: A text may have so many tokens, with the special ones. None means that the folder does not say.
    max_tokens: int | None
    #: The graph itself takes no more, whatever the config says.
    max_positions: int | None
    pad_id: int = 0
    truncates_left: bool = False


class EmbeddingSpec(EncoderSpec, frozen=True):
    #: If this is true, the output has one vector for each text already.
    is_pooled: bool = False
    #: For these two, None means that the folder does not say.
    pooling: Pooling | None = None
    normalize: bool | None = None
    #: This is put in front of every text.
    prompt: str = ""
    lowercase: bool = False


class RerankSpec(EncoderSpec, frozen=True):
    """A cross-encoder, which gives one logit for a query and a document."""


class Sampling(msgspec.Struct, frozen=True, kw_only=True):
    """How the next token is chosen. None leaves a field to the model's folder."""

    #: 0 takes the most likely token.
    temperature: float | None = None
    top_p: float | None = None
    #: 0 sets no limit.
    top_k: int | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float = 0
    presence_penalty: float = 0
    seed: int | None = None


class GenerationSpec(_Spec, frozen=True):
    """A language model with a cache."""

    method: str
    roles: tuple[Role, ...]
    #: The prompt and the answer together may have so many tokens. None means that the folder does not say.
    max_tokens: int | None
    eos_ids: tuple[int, ...]
    sampling: Sampling
    #: Chat templates know these by name, such as `bos_token`.
    special_tokens: dict[str, str]
    has_chat_template: bool
    #: A cache that is a ring has lost its earlier tokens, so it can only go on from its end.
    can_rewind: bool = True


class Seq2SeqSpec(_Spec, frozen=True):
    """A model that hears with the method `forward`, and writes with `PREFILL` and `DECODE`."""

    sample_rate: int
    start_id: int
    eos_id: int
    max_tokens: int


class WhisperSpec(Seq2SeqSpec, frozen=True):
    mel_bins: int
    fft_size: int
    hop: int
    window_samples: int
    #: These are keyed by the language's code. A model for English alone has none.
    language_ids: dict[str, int]
    #: A model that was tuned for one language names it, and then detects none.
    default_language: str | None
    #: These are keyed by "transcribe" and "translate".
    task_ids: dict[str, int]
    no_timestamps_id: int
    previous_id: int | None
    suppressed_ids: tuple[int, ...]
    suppressed_first_ids: tuple[int, ...]
    max_initial_timestamp: int | None


class MoonshineSpec(Seq2SeqSpec, frozen=True):
    """It takes the samples themselves, of any length."""


class VoiceSpec(_Spec, frozen=True):
    """A Piper voice."""

    sample_rate: int
    #: This is a code such as "en_US".
    language: str
    #: If this is None, the characters of the text are the phonemes.
    espeak_voice: str | None
    phoneme_ids: dict[str, list[int]]
    #: These runs of phonemes count as one.
    clusters: tuple[str, ...]
    #: A voice with one speaker has none.
    speakers: dict[str, int]
    default_speaker: int
    noise_scale: float
    length_scale: float
    noise_w: float


TaskSpec = EmbeddingSpec | RerankSpec | GenerationSpec | WhisperSpec | MoonshineSpec | VoiceSpec

_KINDS: dict[type, TaskKind] = {
    EmbeddingSpec: "embeddings",
    RerankSpec: "rerank",
    GenerationSpec: "generation",
    WhisperSpec: "transcription",
    MoonshineSpec: "transcription",
    VoiceSpec: "speech",
}


def kind_of(spec: TaskSpec | Unusable | None) -> TaskKind | None:
    return _KINDS.get(type(spec))
