"""The `wyoming` package's own client, driven as Home Assistant drives it."""

import asyncio
import re
from contextlib import contextmanager, suppress

import numpy as np
from wyoming.asr import Transcribe, Transcript
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.client import AsyncTcpClient
from wyoming.error import Error
from wyoming.info import Describe, Info
from wyoming.tts import Synthesize, SynthesizeVoice

ON_A_FREE_PORT = "wyoming.listen=127.0.0.1:0"


def port_of(daemon):
    return int(re.search(r" serves .* and [\d.]+:(\d+)", daemon.log)[1])


def recording(content, rate=16000, width=2, channels=1, chunk=2048):
    """Gives the events from `audio-start` to `audio-stop`."""
    chunks = [AudioChunk(rate, width, channels, content[at : at + chunk]) for at in range(0, len(content), chunk)]
    return [AudioStart(rate, width, channels), *chunks, AudioStop()]


class Client:
    def __init__(self, runner, client):
        self._run = runner.run
        self._client = client

    def send(self, *messages):
        for message in messages:
            self._run(self._client.write_event(message.event()))

    def read(self):
        async def in_time():
            async with asyncio.timeout(60):
                return await self._client.read_event()

        return self._run(in_time())

    def expect(self, kind):
        event = self.read()
        assert event
        assert kind.is_type(event.type), event
        return kind.from_event(event)

    def describe(self):
        self.send(Describe())
        return self.expect(Info)

    def transcribe(self, events, **wanted):
        self.send(Transcribe(**wanted), *events)
        return self.expect(Transcript)

    def synthesize(self, text, **voice):
        self.send(Synthesize(text, SynthesizeVoice(**voice) if voice else None))
        return self.sound()

    def sound(self):
        """Reads from `audio-start` to `audio-stop`, and gives the samples and their rate."""
        start = self.expect(AudioStart)
        content = bytearray()
        while not AudioStop.is_type((event := self.read()).type):
            chunk = AudioChunk.from_event(event)
            assert (chunk.rate, chunk.width, chunk.channels) == (start.rate, start.width, start.channels)
            content += chunk.audio
        assert (start.width, start.channels) == (2, 1)
        return np.frombuffer(content, "<i2"), start.rate

    def refusal(self, *messages):
        """The connection must end behind it, or Home Assistant would wait on."""
        self.send(*messages)
        error = self.expect(Error)
        assert self.read() is None
        return int(error.code), error.text


@contextmanager
def connected(port):
    with asyncio.Runner() as runner:
        client = AsyncTcpClient("127.0.0.1", port)
        runner.run(client.connect())
        try:
            yield Client(runner, client)
        finally:
            with suppress(ConnectionError):
                runner.run(client.disconnect())
