"""Validates an OpenAI chat request, and converts it to plain messages and tools."""

import json
from contextlib import suppress
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from claw.errors import ClawError
from claw.markup import well_formed
from claw.pictures import Picture, bytes_of_url
from claw.records import Message
from claw.services.http.bodies import ApiError

MAX_MESSAGES = 16384
Stop = Annotated[str, Field(max_length=1000)]

# Unsupported parameters, each with the value at which it has no effect and is accepted.
UNSUPPORTED: dict[str, Any] = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1, "min_p": 0}
UNSUPPORTED |= {"logit_bias": {}, "functions": []}


class TooLongError(ApiError):
    def __init__(self, message: str, tokens: int | None = None) -> None:
        super().__init__(400, message, "context_length_exceeded", "messages")
        self.tokens = tokens  # None if the messages were refused uncounted


def plain_call(name: str, arguments: Any) -> dict[str, Any]:
    """Parses the call's arguments, because chat templates take them as an object."""
    with suppress(ValueError, TypeError, RecursionError):
        arguments = json.loads(well_formed(json.dumps(json.loads(arguments or "{}"), ensure_ascii=False)))
    return {"name": name, "arguments": arguments}


class FunctionCall(BaseModel):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(BaseModel):
    id: str | None = None
    function: FunctionCall


class ImageUrl(BaseModel):
    url: str


class ContentPart(BaseModel):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None

    def plain(self) -> str:
        """Its text, or its `Picture`."""
        if self.type in ("text", "refusal"):
            return self.text or self.refusal or ""
        if self.type != "image_url" or self.image_url is None:
            problem = f"claw reads text and image_url, and a message holds a part of type '{self.type}'. Remove it."
            raise ApiError(400, problem, "unsupported_content", "messages")
        try:
            return Picture(bytes_of_url(self.image_url if isinstance(self.image_url, str) else self.image_url.url))
        except ClawError as error:
            raise ApiError(400, str(error), "invalid_image", "messages") from error


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # vLLM's name for it

    @property
    def parts(self) -> list[ContentPart]:
        return self.content if isinstance(self.content, list) else [ContentPart(type="text", text=self.content)]

    def plain(self) -> Message:
        pieces = [part.plain() for part in self.parts]
        runs = (("" if kind is Picture else "\n").join(some) for kind, some in groupby(pieces, type))
        role = {"developer": "system", "function": "tool"}.get(self.role, self.role)
        message: Message = {"role": role, "content": "".join(runs)}
        if pictures := [piece for piece in pieces if isinstance(piece, Picture)]:
            message["pictures"] = pictures
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": plain_call(call.function.name, call.function.arguments)}
                for call in self.tool_calls
            ]
        if role == "assistant" and isinstance(thought := self.reasoning_content or self.reasoning, str) and thought:
            message["reasoning_content"] = thought
        return message | ({"tool_call_id": self.tool_call_id} if self.tool_call_id else {})


class FunctionSpec(BaseModel):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(None, exclude=True)  # the model is not told


class ToolSpec(BaseModel):
    type: Literal["function"] = "function"
    function: FunctionSpec


class ChatRequest(BaseModel):
    """The body of POST /v1/chat/completions. Unknown fields, such as `store`, are kept in `model_extra`."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    model: str = "policy"
    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[ToolSpec] = []
    tool_choice: Literal["auto", "none", "required"] | ToolSpec = "auto"
    n: int = Field(1, ge=1, le=16)
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = []
    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, le=2**31)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    stream: bool = False
    stream_options: dict[str, Any] = {}
    response_format: dict[str, Any] = {}
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    @field_validator("messages", mode="before")
    @classmethod
    def _refuse_too_many(cls, messages: Any) -> Any:
        if isinstance(messages, list) and len(messages) > MAX_MESSAGES:
            problem = f"There are over {MAX_MESSAGES} messages. Please reduce the length of the messages."
            raise TooLongError(problem)
        return messages

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def wanted_tool(self) -> str | None:
        return self.tool_choice.function.name if isinstance(self.tool_choice, ToolSpec) else None

    def offered_tools(self) -> list[ToolSpec]:
        return [] if self.tool_choice == "none" else self.tools

    def callable_tools(self) -> list[ToolSpec]:
        return [tool for tool in self.offered_tools() if self.wanted_tool in (None, tool.function.name)]

    def count_pictures(self) -> int:
        return sum(part.type == "image_url" for message in self.messages for part in message.parts)

    def plain_messages(self) -> list[Message]:
        return [message.plain() for message in self.messages]

    def stops(self) -> list[str]:
        return [stop for stop in ([self.stop] if isinstance(self.stop, str) else self.stop) if stop]

    def constraint(self) -> dict[str, Any] | None:
        return None if self.response_format.get("type", "text") == "text" else self.response_format
