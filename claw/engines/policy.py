"""Conversations in, turns out: free-form replies, choices and prefill, over any engine."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

from llguidance import LLTokenizer
from llguidance.hf import from_tokenizer

from claw.config.schema import SamplingConfig
from claw.engines.engine import Engine, Request, prefix_key_of
from claw.errors import ClawError
from claw.pictures import MAX_PICTURES, pictures_in
from claw.records import Completion, Failure, Ids, Message, Tool, Turn
from claw.seeds import derive_seed
from claw.templates import Template, written_ids
from claw.templates.size import least_tokens


@dataclass(frozen=True)
class Call:
    """One conversation to reply to."""

    messages: list[Message]
    seed: int
    prefill: str = ""
    choices: tuple[str, ...] = ()  # if any, the reply is the prefill and one of these
    previous: Turn | None = None
    tools: Sequence[Tool] = ()
    max_prompt_tokens: int | None = None
    max_tokens: int | None = None  # beside the sampling's own limit
    deadline: float | None = None  # on the monotonic clock. The reply is cut off there
    temperature: float | None = None  # in place of the sampling's own
    version: int | None = None  # in place of the one that its batch asks for


@dataclass(eq=False)
class Policy:
    """An engine and a chat template: it takes messages, and returns turns."""

    engine: Engine
    template: Template
    context_tokens: int
    can_mask: bool = True  # whether tokens can be ruled out in training, as choices and grammars need

    @cached_property
    def vocabulary(self) -> LLTokenizer | None:
        """The tokenizer as grammars read it, if they can."""
        with suppress(ValueError):
            return from_tokenizer(self.template.tokenizer) if self.can_mask else None
        return None

    def reply(
        self, calls: Sequence[Call], sampling: SamplingConfig, version: int | None = None
    ) -> list[Turn | Failure]:
        builders = [ReplyBuilder(call, sampling, self.template, self.context_tokens) for call in calls]
        busy = [builder for builder in builders if builder.result is None]
        while busy:
            completions = self.engine.generate([builder.request(version) for builder in busy])
            for builder, completion in zip(busy, completions, strict=True):
                builder.add(completion)
            busy = [builder for builder in busy if builder.result is None]
        return [builder.result for builder in builders if builder.result is not None]


@lru_cache(maxsize=4)  # a file's labels are the same for all its tasks, and may be hundreds
def _encoded(template: Template, spaces: str, choices: tuple[str, ...]) -> dict[Ids, str]:
    return {template.encode_text(spaces + choice) + template.stop_ids[:1]: choice for choice in choices}


class ReplyBuilder:
    """One reply. Free text takes one request. A choice takes a request for each token, until one choice is left."""

    def __init__(self, call: Call, sampling: SamplingConfig, template: Template, context_tokens: int) -> None:
        self._call = call
        self._sampling = sampling
        self._template = template
        # Tokenizers join a space to the word after it, so the prefill's last spaces belong to the reply.
        self._prefill = call.prefill.rstrip(" ")
        self.result: Turn | Failure | None = None
        if least_tokens([call.messages, call.tools]) >= context_tokens:
            self.result = Failure("context_overflow", f"A prompt is far over the context of {context_tokens} tokens.")
            return
        if len(pictures_in(call.messages)) > MAX_PICTURES:
            detail = f"A prompt has over {MAX_PICTURES} pictures. Lower env.history_turns."
            self.result = Failure("context_overflow", detail)
            return
        self._prompt = template.prompt(call.messages, self._prefill, call.previous, call.tools, bool(call.choices))
        self._room = context_tokens - len(self._prompt.ids)
        spaces = call.prefill[len(self._prefill) :]
        self._choices = _encoded(template, spaces, tuple(call.choices))
        self._candidates = self._choices
        if call.choices and not template.stop_ids:
            raise ClawError("Choices need a tokenizer with an end token. Use another model, or free-form replies.")
        self._drawn: list[Completion] = []
        if self._room < max(map(len, self._candidates), default=1):
            detail = f"A prompt of {len(self._prompt.ids)} tokens leaves no room in a context of {context_tokens}."
            self.result = Failure("context_overflow", detail)
        elif call.max_prompt_tokens and len(self._prompt.ids) > call.max_prompt_tokens:
            detail = f"A prompt of {len(self._prompt.ids)} tokens is over env.max_prompt_tokens."
            self.result = Failure("context_overflow", detail)

    def request(self, version: int | None) -> Request:
        temperature = self._sampling.temperature if self._call.temperature is None else self._call.temperature
        version = version if self._call.version is None else self._call.version
        seed = derive_seed(self._call.seed, len(self._drawn))
        request = partial(Request, version=version, prefix_key=prefix_key_of(self._call.messages))
        if self._candidates:
            allowed = tuple(sorted({ids[len(self._drawn)] for ids in self._candidates}))
            return request(self._prompt.extended(self._ids), temperature, 1, seed, allowed=allowed)
        stop_ids = () if self._sampling.ignore_eos else self._template.stop_ids
        max_tokens = min(self._sampling.max_tokens, self._room, self._call.max_tokens or self._room)
        return request(self._prompt, temperature, max_tokens, seed, stop_ids, deadline=self._call.deadline)

    def add(self, completion: Completion) -> None:
        if not self._candidates:
            self.result = turn = self._turn(completion, self._prefill)
            turn.reply = self._template.reply(self._prompt, written_ids(turn), self._call.tools)
            return
        if self._drawn and completion.version != self._drawn[0].version:  # all its tokens must be of one version
            self._drawn = []
            self._candidates = self._choices
            return
        self._drawn.append(completion)
        drawn = self._ids
        self._candidates = {ids: choice for ids, choice in self._candidates.items() if ids[: len(drawn)] == drawn}
        if len(self._candidates) == 1:  # the rest of the choice is claw's text, and carries no loss
            logprobs = tuple(part.logprobs[0] for part in self._drawn)
            allowed = tuple(allowed for part in self._drawn for allowed in part.allowed or ())
            joined = Completion(drawn, logprobs, completion.temperature, self._drawn[0].version, "stop", allowed)
            self.result = self._turn(joined, self._call.prefill + next(iter(self._candidates.values())))

    @property
    def _ids(self) -> Ids:
        return tuple(part.ids[0] for part in self._drawn)

    def _turn(self, completion: Completion, reply: str) -> Turn:
        call = self._call
        return Turn(call.messages, self._prompt, completion, reply, self._prefill, call.tools, choices=call.choices)
