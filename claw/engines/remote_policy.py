"""A policy on any OpenAI-compatible server. It gives text and no ids, so it can be scored and not trained."""

import base64
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from io import BytesIO
from types import SimpleNamespace
from typing import Any, cast

from PIL import Image

from claw.config.schema import SamplingConfig
from claw.engines.engine import Engine
from claw.engines.policy import Call, Policy
from claw.errors import ClawError
from claw.markup import COMMON, Json, as_json, well_formed
from claw.messages import Message, parse_json, parse_reply
from claw.records import Completion, Failure, Prompt, Turn
from claw.runtime.calls import CallError, RefusedError, retry
from claw.runtime.http.chat_server import ChatServer
from claw.seeds import derive_seed
from claw.templates import Template
from claw.templates.history import with_call_ids

KEY_VARIABLE = "CLAW_EVAL_API_KEY"
PARALLEL = 8
RETRIES = 4
TIMEOUT_S = 600
# The server has the versions and the cache, so this is all that sources and judges find of an engine.
NO_ENGINE = cast(Engine, SimpleNamespace(keeps_versions=False, kept_tokens=None, clear_cache=lambda: None))


class RemotePolicy(Policy):
    def __init__(
        self, url: str, model: str | None, template: Template, context_tokens: int, show_choices: bool = False
    ) -> None:
        """`template` counts the replies' tokens. With `show_choices`, the last message lists them."""
        super().__init__(NO_ENGINE, template, context_tokens)
        self._threads = ThreadPoolExecutor(PARALLEL)
        self._has_answered = False
        self._show_choices = show_choices
        try:
            self._server = ChatServer(url, model, _only_model, KEY_VARIABLE, TIMEOUT_S)
        except CallError as error:
            remedy = f"Check url and {KEY_VARIABLE}, or name the model with model=NAME."
            raise ClawError(f"The server at {error} {remedy}") from error
        self.model = self._server.model

    def reply(
        self, calls: Sequence[Call], sampling: SamplingConfig, version: int | None = None
    ) -> list[Turn | Failure]:
        """A refusal fails its episode. A server that refuses everything, or is down, has no score."""
        remedy = f"Check url, model and {KEY_VARIABLE}."
        try:
            turns = list(self._threads.map(partial(self._turn, sampling), calls))
        except CallError as error:
            raise ClawError(f"The server at {self._server.url} cannot be scored. {error} {remedy}") from error
        refusals = [turn for turn in turns if isinstance(turn, Failure)]
        self._has_answered |= len(refusals) < len(turns)
        if refusals and not self._has_answered:
            raise ClawError(f"The server at {self._server.url} refuses every request. {refusals[0].detail} {remedy}")
        return turns

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._server.close()

    def _turn(self, sampling: SamplingConfig, call: Call) -> Turn | Failure:
        if call.temperature is not None:
            sampling = replace(sampling, temperature=call.temperature)
        if call.choices and self._show_choices:
            last = call.messages[-1].copy()
            last["content"] += "\n\nReply with only one of these:\n" + "\n".join(call.choices)
            call = replace(call, messages=[*call.messages[:-1], last])
        try:
            text, was_cut = retry(partial(self._ask, call, sampling), RETRIES)
        except RefusedError as error:
            return Failure("server_refused", str(error))
        ids = self.template.encode_text(text)
        completion = Completion(ids, (0.0,) * len(ids), sampling.temperature, 0, "length" if was_cut else "stop")
        reply = _as_asked(text, call)
        prefill = call.prefill.rstrip(" ")
        return Turn(call.messages, Prompt(()), completion, reply, prefill, call.tools, choices=call.choices)

    def _ask(self, call: Call, sampling: SamplingConfig) -> tuple[str, bool]:
        request: Json = {
            "messages": _sent_messages(call),
            "max_tokens": min(sampling.max_tokens, call.max_tokens or sampling.max_tokens),
            "temperature": sampling.temperature,
            "seed": derive_seed(call.seed) % 2**31,
        }
        if call.tools:
            request["tools"] = list(call.tools)
        return self._server.ask(request, _read_answer)


def _only_model(names: list[str]) -> str:
    if len(names) > 1 and names[0] != "policy":  # claw's own servers offer their base model too
        raise ClawError(f"The server has {len(names)} models, such as {', '.join(names[:5])}. Choose with model=NAME.")
    return names[0]


def _sent_messages(call: Call) -> list[Json]:
    """A prefill goes as the start of the assistant's message."""
    messages: list[Any] = list(call.messages)
    if call.tools:  # an environment's history has its calls as text, and no ids
        parsed = [_with_calls(message) for message in messages]
        messages = with_call_ids(cast(list[Json], parsed), COMMON)
    sent = list(map(_sent_message, messages))
    if call.prefill:
        sent.append({"role": "assistant", "content": call.prefill.rstrip(" ")})
    return sent


def _with_calls(message: Message) -> Message:
    is_text_reply = message["role"] == "assistant" and "tool_calls" not in message
    return parse_reply(message["content"], tools=True) if is_text_reply else message


def _sent_message(message: Json) -> Json:
    sent: Json = {key: message[key] for key in ("role", "content", "tool_call_id") if key in message}
    if sent["role"] == "tool" and "tool_call_id" not in sent:  # it answers no call
        sent["role"] = "user"
    for call in message.get("tool_calls", ()):
        function = call["function"] | {"arguments": as_json(call["function"]["arguments"])}
        sent.setdefault("tool_calls", []).append(call | {"function": function})
    pictures = {picture: picture.data for picture in message.get("pictures", ())}
    if pictures:
        pieces = filter(None, re.split(f"({'|'.join(pictures)})", message["content"]))
        sent["content"] = [_picture_part(pictures[one]) if one in pictures else _text_part(one) for one in pieces]
    return sent


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def _picture_part(data: bytes) -> Json:
    kind = Image.open(BytesIO(data)).get_format_mimetype()
    return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{base64.b64encode(data).decode()}"}}


def _read_answer(answer: Json) -> tuple[str, bool]:
    """Returns the reply in the common markup, and whether it was cut off."""
    choice = answer["choices"][0]
    functions = [call["function"] for call in choice["message"].get("tool_calls") or ()]
    calls = [{"name": one["name"], "arguments": parse_json(one["arguments"] or "{}")} for one in functions]
    text = (choice["message"].get("content") or "") + COMMON.write(calls)
    return well_formed(text), choice.get("finish_reason") == "length"


def _as_asked(text: str, call: Call) -> str:
    """Makes a server's text a reply that begins with the prefill, which the server may or may not have repeated.

    A server cannot be held to choices, so a text that begins with a choice counts as that choice.
    """
    prefill = call.prefill.rstrip(" ")
    if not prefill and not call.choices:
        return text
    rest = text.lstrip().removeprefix(prefill) if text.lstrip().startswith(prefill) else text
    begun = [choice for choice in call.choices if re.match(rf"\s*{re.escape(choice.strip())}(?!\w)", rest)]
    if begun:
        return call.prefill + max(begun, key=len)
    return prefill + rest if rest[:1].isspace() else call.prefill + rest
