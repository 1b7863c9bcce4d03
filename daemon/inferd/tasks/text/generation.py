"""Chat and completions."""

from functools import cached_property

from inferd.errors import BadRequestError
from inferd.graph import Array
from inferd.modelfiles.task_specs import CHAT_TEMPLATE, GenerationSpec
from inferd.planning.plan import CompiledModel
from inferd.tasks.orders import Generate, Summary, Text
from inferd.tasks.performer import Performer, TaskRequest
from inferd.tasks.requirements import configured
from inferd.tasks.steps import Steps
from inferd.tasks.text.chat_template import ChatTemplate
from inferd.tasks.text.context import Context
from inferd.tasks.text.sampling import Sampler, with_defaults
from inferd.tasks.text.stops import StopSequences
from inferd.tasks.text.tokenizer import MAX_CHARACTERS_PER_TOKEN, check_ids, load_tokenizer, reserve_to_encode


class Generator(Performer):
    """It keeps the context of the last answer, so a conversation's next turn has only its new tokens read."""

    #: Sampling makes several arrays of the vocabulary's size.
    own_bytes = 2**23

    def __init__(self, model: CompiledModel, spec: GenerationSpec) -> None:
        self._model = model
        self._spec = spec
        self._tokenizer = load_tokenizer(model)
        self._last_context: Context | None = None
        eos = self._tokenizer.token_to_id(spec.special_tokens.get("eos_token", ""))
        self._eos_ids = {*spec.eos_ids, eos}

    @property
    def cached_bytes(self) -> int:
        return self._last_context.nbytes if self._last_context else 0

    def drop_cache(self) -> None:
        self._last_context = None

    @cached_property
    def _template(self) -> ChatTemplate:
        source = self._model.assets[CHAT_TEMPLATE].tobytes().decode()
        return ChatTemplate(source, self._spec.special_tokens, self._tokenizer)

    def _steps(self, request: TaskRequest, sound: Array | None) -> Steps[Summary]:
        order = request.order
        spec = configured(request.model, self._spec, request.text, order.kind)
        assert isinstance(order, Generate)
        assert isinstance(spec, GenerationSpec)
        assert spec.max_tokens
        prompt = self._prompt(order, spec.max_tokens)
        context = self._last_context or Context(spec, self._model.description.methods[spec.method])
        self._last_context = None
        context.keep_start_of(prompt)
        cached = len(context.tokens)
        room = spec.max_tokens - len(prompt)
        count, has_stopped = yield from self._write(order, context, prompt, min(order.max_tokens or room, room))
        self._last_context = context
        return Summary(len(prompt), cached, count, "stop" if has_stopped else "length")

    def _prompt(self, order: Generate, limit: int) -> list[int]:
        most = limit * MAX_CHARACTERS_PER_TOKEN
        characters = sum(len(message.content) for message in order.messages) + len(order.prompt)
        ids: list[int] | None = None
        if order.messages and not self._spec.has_chat_template:
            raise BadRequestError("the model's folder has no chat template, so it takes only a plain prompt")
        if characters <= most:
            reserve_to_encode(characters)
            if order.messages:
                ids = self._template.tokens(order.messages, most)
            elif isinstance(order.prompt, str):
                ids = self._tokenizer.encode(order.prompt).ids
            else:
                check_ids(self._tokenizer, ids := order.prompt, "the prompt")
        if ids is None or len(ids) >= limit:
            size = f"{len(ids)} tokens" if ids else f"over {most} characters"
            raise BadRequestError(f"the prompt has {size}, and the limit is {limit} tokens with the answer")
        if not ids:
            raise BadRequestError("the prompt has no tokens")
        return ids

    def _write(self, order: Generate, context: Context, prompt: list[int], most: int) -> Steps[tuple[int, bool]]:
        """Gives the number of tokens, and whether the answer has ended by itself."""
        sampler = Sampler(with_defaults(order.sampling, self._spec.sampling), prompt)
        stops = StopSequences(order.stop)
        # A completion goes on from its prompt, so its first token keeps the space that it may begin with.
        stream = self._tokenizer.decode_stream(None if order.messages else prompt, skip_special_tokens=True)
        unread = prompt[len(context.tokens) :]
        count = 0
        is_at_end = False
        while count < most and not is_at_end:
            token = sampler.choose((yield from context.read(unread)))
            count += 1
            unread = [token]
            is_eos = token in self._eos_ids
            if not is_eos and (text := stops.add(stream.step(token) or "")):
                yield Text(text)
            is_at_end = is_eos or stops.is_reached
        if stops.held:
            yield Text(stops.held)
        return count, is_at_end
