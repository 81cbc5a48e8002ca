"""Answers one chat request: builds its prompt, generates its choices, and records them as turns."""

import re
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from jinja2 import TemplateError

from claw.config.schema import SamplingConfig
from claw.endpoint.choice import DecodedChoice
from claw.endpoint.constraints import Constraints, constrains_calls
from claw.endpoint.request import ChatRequest, TooLongError
from claw.engines.engine import BASE, Request, Token, prefix_key_of
from claw.engines.policy import Call, Policy
from claw.errors import ClawError, first_line
from claw.markup import COMMON
from claw.messages import read_messages
from claw.pictures import MAX_PICTURES
from claw.records import ClientCall, Completion, Message, Prompt, Turn, readable_text
from claw.runtime.http.bodies import ApiError
from claw.seeds import derive_seed
from claw.templates.size import least_tokens

MODELS = {"policy": None, "base": BASE}  # any other name is the policy too
ID_PREFIX = "chatcmpl-"
GREEDY_BELOW = 0.01  # lower temperatures overflow


@dataclass
class RequestHooks:
    """How a source takes part in one request."""

    fields: dict[str, Any]  # added to the reply, and to each chunk
    record: Callable[["ChatResponse"], None]  # called before the client has the end of the reply
    version: int | None = None  # the version that answers; None is the served one
    release: Callable[[], None] = lambda: None  # called last, even after an error
    candidates: int = 1  # replies to generate. `record` puts the best first
    show: Callable[[list[Message]], list[Message]] = list  # makes the prompt's messages. Turns keep the client's
    accept: Callable[[], None] = lambda: None  # called once the endpoint has no reason left to refuse the request
    overflow_reply: str | None = None  # answers a request that is over the context, in place of an error
    prefill: str = ""  # how the reply begins
    endings: tuple[str, ...] = ()  # if any, the reply is the prefill and one of these


class ChatResponse:
    """The reply to one request. A request that cannot be answered is refused here, before any streaming."""

    def __init__(self, request: ChatRequest, policy: Policy, sampling: SamplingConfig, hooks: RequestHooks) -> None:
        self.request = request
        self._policy = policy
        self._sampling = sampling
        self._hooks = hooks
        self.number = uuid.uuid4().hex
        self.created = int(time.time())
        self.id = ID_PREFIX + self.number
        self.choices: list[DecodedChoice] = []
        self.turns: list[Turn] = []  # one for each choice; those past `request.n` are hidden candidates
        self.client_left: Callable[[], bool] = lambda: False
        self.overflow: TooLongError | None = None  # if the hooks' `overflow_reply` answers in the model's place
        self._tools = [tool.shown() for tool in request.offered_tools()]
        self._arguments = policy.template.effort_arguments(request.effort) | request.chat_template_kwargs
        sees = not policy.template.why_no_pictures
        try:
            self._refuse_pictures(request.count_pictures(sees))  # before any is decoded
            self.messages = request.plain_messages(sees)
            self._refuse_unsupported()
            self._build_prompt()
        except TooLongError as error:
            if hooks.overflow_reply is None:
                raise
            self.overflow = error
            self.prompt = Prompt(())
            self.choices = [
                DecodedChoice(index, policy.template, hooks.overflow_reply, [], ()) for index in range(request.n)
            ]
        else:
            self._constraints = Constraints(request, policy, self.prompt.opening)

    @property
    def disconnected(self) -> bool:
        return self.client_left()

    def generate(self, progress: Callable[[DecodedChoice], None]) -> None:
        if self.overflow:
            return
        if self._hooks.endings:
            self._choose()
            return

        def add_token(choice: DecodedChoice, token: Token) -> bool:
            ended = choice.add_token(token)
            if self._hooks.candidates == 1:  # among several, it is not known yet which will be shown
                progress(choice)
            return ended or self.disconnected

        choices = list(map(self._new_choice, range(max(self.request.n, self._hooks.candidates))))
        engine_requests = [self._engine_request(one.index, partial(add_token, one)) for one in choices]
        for choice, completion in zip(choices, self._run_engine(engine_requests), strict=True):
            if completion is not None:
                self.turns.append(self._turn(choice, completion))
                self.choices.append(choice)
        self.reorder(range(len(self.choices)))

    def reorder(self, order: Sequence[int]) -> None:
        self.choices = [self.choices[place] for place in order]
        self.turns = [self.turns[place] for place in order]
        for index, choice in enumerate(self.choices):
            choice.index = index

    @property
    def shown(self) -> list[DecodedChoice]:
        return self.choices[: self.request.n]

    def _new_choice(self, index: int) -> DecodedChoice:
        return DecodedChoice(
            index,
            self._policy.template,
            self.prompt.opening,
            self.request.stops(),
            self._tools,
            one_call=not self.request.parallel_tool_calls,
            schemas=self._constraints.arguments,
        )

    def _turn(self, choice: DecodedChoice, completion: Completion) -> Turn:
        if choice.stopped and completion.stop_reason == "length":
            completion = replace(completion, stop_reason="stop_sequence")
        self._constraints.check(choice, completion)
        (received,) = read_messages([choice.message()], "The reply")
        return Turn(
            self.messages,
            self.prompt,
            completion,
            readable_text(received),
            self._prefill,
            self._tools,
            client=ClientCall(self._arguments, received),
            skipped=self._skip_reason(),
        )

    def _choose(self) -> None:
        """Picks among the endings as an environment's episode does."""
        for index in range(self.request.n):
            asked = self._engine_request(index)
            call = Call(self._shown_messages, asked.seed, self._hooks.prefill, self._hooks.endings)
            (turn,) = self._policy.reply([call], SamplingConfig(asked.temperature), asked.version)
            if not isinstance(turn, Turn):
                raise _too_long(self._policy.context_tokens, None)
            choice = DecodedChoice(index, self._policy.template, turn.reply, [], ())
            choice.stopped = True
            self.choices.append(choice)
            self.turns.append(turn)

    def _run_engine(self, engine_requests: list[Request]) -> Sequence[Completion | None]:
        """A candidate that fails is left out, as long as there are enough to show."""
        engine = self._policy.engine
        if len(engine_requests) == self.request.n:
            return engine.generate(engine_requests)
        with ThreadPoolExecutor(len(engine_requests)) as threads:
            attempts = [threads.submit(engine.generate, [one]) for one in engine_requests]
        errors = list(filter(None, (attempt.exception() for attempt in attempts)))
        if len(engine_requests) - len(errors) < self.request.n:
            raise errors[0]
        return [None if attempt.exception() else attempt.result()[0] for attempt in attempts]

    def usage(self) -> dict[str, int]:
        prompt = len(self.prompt.ids)
        written = sum(len(turn.completion.ids) for turn in self.turns[: self.request.n])
        return {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written}

    def _refuse_pictures(self, count: int) -> None:
        why = self._policy.template.why_no_pictures
        if count and why:
            raise ApiError(400, why, "unsupported_content", "messages")
        if count > MAX_PICTURES:
            problem = f"There are over {MAX_PICTURES} pictures. Please reduce the length of the messages."
            raise TooLongError(problem)

    def _refuse_unsupported(self) -> None:
        request = self.request
        if request.wanted_tool and not self._policy.template.markup.call_name:
            problem = "claw cannot make this model call a named tool. Offer only that one, with tool_choice required."
            raise ApiError(400, problem, "unsupported_parameter", "tool_choice")
        if request.logprobs and self._hooks.endings:
            problem = "This run's replies are chosen from a list, and have no logprobs. Leave that field out."
            raise ApiError(400, problem, "unsupported_parameter", "logprobs")
        if request.forces_call and not request.callable_tools():
            raise ApiError(400, "tool_choice asks for a tool that is not in tools.", "invalid_value", "tool_choice")

    def _build_prompt(self) -> None:
        request = self.request
        limit = self._policy.context_tokens
        prefilled = request.forces_call and not constrains_calls(request, self._policy)
        self._prefill = COMMON.begin_call(request.wanted_tool) if prefilled else self._hooks.prefill.rstrip(" ")
        if least_tokens([self.messages, self._tools, request.chat_template_kwargs]) >= limit:
            raise _too_long(limit, None)
        try:
            template = self._policy.template.with_arguments(self._arguments)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"chat_template_kwargs: {error}", "invalid_value", "chat_template_kwargs") from error
        self._shown_messages = self._hooks.show(self.messages)
        try:
            self.prompt = template.prompt(self._shown_messages, self._prefill, tools=self._tools)
        except ClawError as error:  # it is about a picture, and must not stop the run
            raise ApiError(400, str(error), "invalid_image", "messages") from error
        except (TemplateError, TypeError, ValueError, RecursionError) as error:
            raise ApiError(400, f"The model's chat template refuses these messages: {first_line(error)}") from error
        if len(self.prompt.ids) >= limit:
            raise _too_long(limit, len(self.prompt.ids))

    def _engine_request(self, index: int, listener: Callable[[Token], bool] | None = None) -> Request:
        request = self.request
        temperature = self._sampling.temperature if request.temperature is None else request.temperature
        wanted = request.max_completion_tokens or request.max_tokens or self._sampling.max_tokens
        return Request(
            self.prompt,
            temperature if temperature >= GREEDY_BELOW and request.top_p else 0,
            min(wanted, self._policy.context_tokens - len(self.prompt.ids)),
            derive_seed(self.id if request.seed is None else request.seed, index),
            self._policy.template.stop_ids,
            version=MODELS.get(request.model) or self._hooks.version,
            listener=listener,
            alternatives=request.top_logprobs,
            top_p=request.top_p or 1.0,
            top_k=max(request.top_k, 0),
            grammar=self._constraints.grammar,
            prefix_key=prefix_key_of(self.messages),
        )

    def _skip_reason(self) -> str | None:
        if MODELS.get(self.request.model) is not None:
            return "base_model"
        if self.disconnected:
            return "disconnected"
        if self.request.top_p < 1 or self.request.top_k > 0:
            return "top_p_or_top_k"
        return None


def completion_id(given: str) -> str:
    """A reply's id as it is stored, from its id in any format."""
    return re.sub(r"\A(resp|msg)_", ID_PREFIX, given)


def _too_long(limit: int, counted: int | None) -> TooLongError:
    tokens = counted or f"over {limit}"
    problem = (  # clients shorten their history only on OpenAI's own wording
        f"This model's maximum context length is {limit} tokens. However, your messages resulted in {tokens} tokens, "
        "and the reply needs at least 1. Please reduce the length of the messages."
    )
    return TooLongError(problem, counted)
