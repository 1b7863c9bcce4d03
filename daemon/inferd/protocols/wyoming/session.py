"""What one client asks for, a request at a time."""

import sys
from collections.abc import Iterator
from contextlib import aclosing, contextmanager

from msgspec.structs import replace
from wyoming.asr import Transcript
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.ping import Pong
from wyoming.tts import SynthesizeStopped

from inferd.errors import BadRequestError, TooLargeError, UnsupportedRequestError
from inferd.log import ThrottledLog
from inferd.modelfiles.task_specs import VoiceSpec
from inferd.pacing import COPY_BYTES
from inferd.protocols.wyoming import wire
from inferd.protocols.wyoming.connection import Connection
from inferd.protocols.wyoming.models import check_language, choose, describe, log_left_out
from inferd.protocols.wyoming.text_stream import TextStream
from inferd.scheduling.memory.held import MemoryReservation
from inferd.scheduling.requests import RequestOptions
from inferd.server.admission import Call
from inferd.server.service import Service
from inferd.tasks.orders import Pcm, Segment, Sound, Speak, Summary, Transcribe, transcript_of

_CHUNK_BYTES = 2**12
#: A voice gives one channel of samples with so many bytes.
_WIDTH = 2
#: A segment takes about this much in the front, with its part of the reply.
_SEGMENT_BYTES = 2**11
#: Samples of one byte come unsigned, as in a WAV file.
_TO_SIGNED = bytes(value ^ 0x80 for value in range(256))


class Session:
    """Any error that it raises ends the connection."""

    def __init__(self, service: Service, connection: Connection, setup_log: ThrottledLog) -> None:
        self._service = service
        self._connection = connection
        self._setup_log = setup_log

    async def answer(self) -> None:
        """Serves the request that begins with the next event."""
        match message := await self._connection.receive():
            case wire.Transcribe() | wire.Audio():
                await self._transcribe(message)
            case wire.Synthesize(text=text):
                await self._speak(*self._voice(message, text))
            case wire.SynthesizeStart():
                await self._speak_stream(message)
            case _ if not await self._answer_aside(message):
                raise wire.out_of_turn(message, "the start of a request")

    async def _answer_aside(self, message: wire.Message) -> bool:
        """Deals with the events that may come at any time, and tells whether this is one."""
        match message:
            case wire.Describe():
                log_left_out(self._service, self._setup_log)
                await self._connection.send(describe(self._service))
            case wire.Ping(text):
                await self._connection.send(Pong(text))
        return isinstance(message, wire.Describe | wire.Ping | wire.Unknown)

    async def _next(self) -> wire.Message:
        """Gives the next event of the request that is under way."""
        while await self._answer_aside(message := await self._connection.receive()):
            pass
        return message

    @contextmanager
    def _call(self, model: str) -> Iterator[Call]:
        call = Call(self._service, model, None)
        try:
            with call:
                call.check_room()
                yield call
        finally:
            call.reservation.release()

    async def _transcribe(self, first: wire.Transcribe | wire.Audio) -> None:
        """A client may leave out `transcribe`, and `audio-start` too."""
        wanted = first if isinstance(first, wire.Transcribe) else wire.Transcribe()
        language = (wanted.language or "").strip() or None
        model = choose(self._service, "transcription", wanted.name, language)
        with self._call(model.version.name) as call:
            check_language(model, language)
            pcm, sound = await self._record(await self._next() if first is wanted else first, call.reservation)
            segments = list[Segment]()
            with self._connection.working():
                await call.bind(RequestOptions())
                async with aclosing(call.perform(Transcribe(pcm, language), sound)) as events:
                    async for event in events:
                        if isinstance(event, Segment):
                            segments.append(event)
                            call.reservation.reserve_reply(len(segments) * _SEGMENT_BYTES)
            assert isinstance(event, Summary)
            sound.clear()
        await self._connection.send(Transcript(transcript_of(segments), language=event.language))

    async def _record(self, message: wire.Message, reservation: MemoryReservation) -> tuple[Pcm, list[bytearray]]:
        """Reads the sound up to `audio-stop`. It is kept in large blocks, however small its chunks are."""
        if not isinstance(message, wire.Audio):
            raise wire.out_of_turn(message, "audio-start")
        pcm = _format_of(message)
        if isinstance(message, wire.AudioStart):
            message = await self._next()
        blocks = list[bytearray]()
        while isinstance(message, wire.AudioChunk):
            if _format_of(message) != pcm:
                raise BadRequestError("the rate, the width and the channels must stay the same until audio-stop")
            limit = self._service.config.server.max_request_size
            if reservation.size + self._connection.unread > limit:
                raise TooLargeError(f"the sound is over {limit} bytes (server.max_request_size)")
            async for piece in self._connection.payload():
                await reservation.make_room(len(piece))
                if not blocks or len(blocks[-1]) >= COPY_BYTES:
                    blocks.append(bytearray())
                blocks[-1] += piece.translate(_TO_SIGNED) if pcm.width == 1 else piece
            message = await self._next()
        if not isinstance(message, wire.AudioStop):
            raise wire.out_of_turn(message, "audio-chunk or audio-stop")
        return pcm, blocks

    def _voice(self, request: wire.Synthesis, text: str) -> tuple[str, Speak]:
        """Gives the model's name, and an order whose rate holds also if an update replaces the model."""
        if request.text_format not in (None, "text"):
            raise UnsupportedRequestError('text_format: only "text" is implemented')
        voice = request.voice or wire.Voice()
        model = choose(self._service, "speech", voice.name, voice.language)
        assert isinstance(model.spec, VoiceSpec)
        return model.version.name, Speak(text, "pcm", model.spec.sample_rate, voice.speaker)

    async def _speak_stream(self, start: wire.SynthesizeStart) -> None:
        """Each part is a `Call` of its own, so that no version and no worker waits for the client's next words."""
        model, order = self._voice(start, "")
        stream = TextStream()
        has_spoken = False
        while not isinstance(message := await self._next(), wire.SynthesizeStop):
            if isinstance(message, wire.SynthesizeChunk):
                self._connection.renew_patience()  # A language model writes more slowly than a body must come.
                if (text := stream.add(message.text)).strip():
                    await self._speak(model, replace(order, text=text))
                    has_spoken = True
            elif not isinstance(message, wire.Synthesize):  # That repeats the text, for servers that cannot stream.
                raise wire.out_of_turn(message, "synthesize-chunk or synthesize-stop")
        # Home Assistant cannot play a reply that has no sound at all, and an empty text gives a short pause.
        if stream.pending.strip() or not has_spoken:
            await self._speak(model, replace(order, text=stream.pending))
        await self._connection.send(SynthesizeStopped())

    async def _speak(self, model: str, order: Speak) -> None:
        assert order.sample_rate
        form = order.sample_rate, _WIDTH, 1
        send = self._connection.send
        text_bytes = sys.getsizeof(order.text)
        has_started = False
        with self._call(model) as call, self._connection.working():
            await call.reservation.make_room(text_bytes)
            await call.bind(RequestOptions())
            async with aclosing(call.perform(order)) as events:
                async for event in events:
                    if not isinstance(event, Sound):
                        continue
                    call.reservation.hold_reply(text_bytes + len(event.content))
                    if not has_started:
                        await send(AudioStart(*form))
                        has_started = True
                    for at in range(0, len(event.content), _CHUNK_BYTES):
                        await send(AudioChunk(*form, event.content[at : at + _CHUNK_BYTES]))
        await send(AudioStop())


def _format_of(audio: wire.Audio) -> Pcm:
    return Pcm(audio.rate, audio.width, audio.channels)
