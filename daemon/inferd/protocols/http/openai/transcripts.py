"""A transcript as JSON, as text or as subtitles."""

import html
from collections.abc import Sequence

import msgspec

from inferd.tasks.orders import Segment, Summary, transcript_of

CONTENT_TYPES = {
    "json": "application/json",
    "verbose_json": "application/json",
    "text": "text/plain; charset=utf-8",
    "srt": "text/plain; charset=utf-8",
    "vtt": "text/vtt; charset=utf-8",
}
#: These formats have the time of each segment.
TIMED_FORMATS = ("verbose_json", "srt", "vtt")

#: Whisper's `seek` counts the frames of its spectrogram.
_FRAMES_PER_SECOND = 100


def encode_transcript(kind: str, segments: Sequence[Segment], summary: Summary, translates: bool = False) -> bytes:
    text = transcript_of(segments)
    if kind == "text":
        return f"{text}\n".encode()
    if kind == "srt":
        return "".join(f"{number}\n{_cue(each, kind)}" for number, each in enumerate(segments, 1)).encode()
    if kind == "vtt":
        return "".join(["WEBVTT\n\n", *(_cue(each, kind) for each in segments)]).encode()
    reply: dict[str, object] = {"text": text, "usage": {"type": "duration", "seconds": summary.audio_seconds}}
    if kind == "verbose_json":
        reply |= {
            "task": "translate" if translates else "transcribe",
            "language": summary.language or "",
            "duration": summary.audio_seconds,
            "segments": [
                {"id": number, "seek": round(each.start * _FRAMES_PER_SECOND), **msgspec.structs.asdict(each)}
                for number, each in enumerate(segments)
            ],
        }
    return msgspec.json.encode(reply)


def _cue(segment: Segment, kind: str) -> str:
    """Its text is one line, in which nothing reads as times or, in WebVTT, as markup."""
    text = " ".join(segment.text.split())
    text = html.escape(text, quote=False) if kind == "vtt" else text.replace("-->", "- ->")
    mark = "." if kind == "vtt" else ","
    return f"{_time(segment.start, mark)} --> {_time(segment.end, mark)}\n{text}\n\n"


def _time(seconds: float, mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{milliseconds:03}"
