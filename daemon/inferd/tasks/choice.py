"""Which performer a model gets. In the daemon, only workers make one."""

from inferd.modelfiles.task_specs import EncoderSpec, GenerationSpec, MoonshineSpec, VoiceSpec, WhisperSpec
from inferd.planning.plan import CompiledModel
from inferd.tasks.performer import Performer


def performer_for(model: CompiledModel) -> Performer:
    """Imports the task only now, since its libraries are extras and cost memory."""
    match model.description.task:
        case EncoderSpec():
            from inferd.tasks.text.encoding import Encoder

            return Encoder(model)
        case GenerationSpec() as spec:
            from inferd.tasks.text.generation import Generator

            return Generator(model, spec)
        case WhisperSpec() as spec:
            from inferd.tasks.speech.whisper import Whisper

            return Whisper(model, spec)
        case MoonshineSpec() as spec:
            from inferd.tasks.speech.moonshine import Moonshine

            return Moonshine(model, spec)
        case VoiceSpec() as spec:
            from inferd.tasks.speech.voice import Voice

            return Voice(model, spec)
    raise AssertionError("the model has no task")
