"""`/v1/audio/transcriptions`, `/v1/audio/translations` and `/v1/audio/speech`."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from inferd.protocols.http.openai.exchange import Exchange
from inferd.protocols.http.openai.parameters import NamedVoice, SpeechRequest, TranscriptionRequest
from inferd.protocols.http.openai.transcripts import CONTENT_TYPES, TIMED_FORMATS, encode_transcript
from inferd.protocols.http.response import Response, StreamedResponse
from inferd.tasks.orders import Segment, Sound, Speak, Transcribe

SOUND_TYPES = {"mp3": "audio/mpeg", "opus": "audio/ogg", "flac": "audio/flac", "wav": "audio/wav", "pcm": "audio/pcm"}

#: Bare samples cannot state their rate, and OpenAI's clients assume this one.
_PCM_RATE = 24_000
#: A segment takes about this much in the front, with its part of the reply.
_SEGMENT_BYTES = 2**11


async def transcriptions(exchange: Exchange, translates: bool = False) -> Response:
    request, file = await exchange.read_form(TranscriptionRequest)
    kind = request.response_format
    order = Transcribe(None, request.language, request.prompt, request.temperature, kind in TIMED_FORMATS, translates)
    segments = list[Segment]()
    async with aclosing(exchange.events(request.model, order, file)) as events:
        async for event in events:
            assert isinstance(event, Segment)
            segments.append(event)
            exchange.reservation.reserve_reply(len(segments) * _SEGMENT_BYTES)
    content = encode_transcript(kind, segments, exchange.summary, translates)
    return Response([content], {"Content-Type": CONTENT_TYPES[kind]})


async def translations(exchange: Exchange) -> Response:
    return await transcriptions(exchange, translates=True)


async def speech(exchange: Exchange) -> Response:
    request = await exchange.read_json(SpeechRequest)
    kind = request.response_format
    speaker = request.voice.id if isinstance(request.voice, NamedVoice) else request.voice
    order = Speak(request.input, kind, _PCM_RATE if kind == "pcm" else None, speaker, request.speed)
    return await StreamedResponse.begin(_sound(exchange, request.model, order), {"Content-Type": SOUND_TYPES[kind]})


async def _sound(exchange: Exchange, model: str, order: Speak) -> AsyncGenerator[bytes, None]:
    async with aclosing(exchange.events(model, order)) as events:
        async for event in events:
            assert isinstance(event, Sound)
            yield event.content
