"""Writes the grammar for a request's `response_format` and strict tools, in the model's own markup."""

import json
import logging
from functools import cache
from typing import Any

from claw.endpoint.request import ChatRequest, ToolSpec
from claw.errors import first_line
from claw.markup import COMMON, END_QWEN, QWEN
from claw.model.template.control_tokens import any_of
from claw.policy.grammar import Grammar
from claw.policy.policy import Policy
from claw.services.http.bodies import ApiError

log = logging.getLogger(__name__)

ANY_OBJECT = {"type": "object"}
# With free spacing, a small model may write blanks until its limit.
SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
TERMINALS = "TEXT: /(?s:.*)/", r"GAP: /[ \n]{0,2}/"


def constrains_calls(request: ChatRequest, policy: Policy) -> bool:
    """Whether the grammar describes the tool calls. It then also forces one, where the request does."""
    tools = request.callable_tools()
    if not (tools and (request.constraint() or any(tool.function.strict for tool in tools))):
        return False
    if not (able := policy.template.markup is COMMON and policy.vocabulary is not None):
        _warn_of_loose_calls()
    return able


def grammar_for(request: ChatRequest, policy: Policy, opening: str) -> Grammar | None:
    """`opening` is the start of the reply that the prompt holds."""
    calls = constrains_calls(request, policy)
    if not (calls or (request.constraint() and not request.forces_call)):
        return None
    if policy.vocabulary is None:
        problem = "A response_format needs a fast tokenizer, and other hardware than Tinker. Leave it out."
        raise ApiError(400, problem, "unsupported_parameter", "response_format")
    try:
        return Grammar(LarkWriter(policy).write(request, opening, calls), policy.vocabulary)
    except ValueError as error:
        problem = f"claw cannot follow this schema: {first_line(error)[:300]}"
        raise ApiError(400, problem, "invalid_value", "response_format" if request.constraint() else "tools") from error


class LarkWriter:
    """A mark such as <think> is one special token in some models, and plain text in others."""

    def __init__(self, policy: Policy) -> None:
        template, vocabulary = policy.template, policy.vocabulary
        assert vocabulary is not None
        self._markup, self._source = template.markup, template.source
        added = template.tokenizer.added_tokens_decoder.items()
        self._special = {str(token): id_ for id_, token in added if vocabulary.is_special_token(id_)}
        self._rules = list(TERMINALS)
        self._other_ends = [f"<[{id_}]>" for id_ in template.stop_ids if id_ != vocabulary.eos_token]

    def write(self, request: ChatRequest, opening: str, calls: bool) -> str:
        if calls:
            options = " | ".join(self._call(tool) for tool in request.callable_tools())
            self._rules.append(f"call: GAP ({options}) GAP {self._literal(END_QWEN)}")
        if request.constraint() or request.forces_call:
            answers = [] if request.forces_call else [self._json(_schema_of(request.response_format))]
            answers += [f"({self._literal(QWEN)} call GAP)+"] * calls
            start = f"{self._reasoning(opening)} {self._literal(self._markup.answer_start)} ({' | '.join(answers)})"
        else:
            marks = " | ".join(self._literal(mark) for mark in self._markup.think if mark in self._special)
            thoughts = f"(TEXT ({marks}))*" if marks else ""
            start = f"({thoughts} {self._text_until(QWEN)} call)* {thoughts} TEXT"
        ending = f"({' | '.join(self._other_ends)})?" if self._other_ends else ""  # a turn may have its own end token
        return "\n".join([f"start: {start} {ending}", *self._rules])

    def _reasoning(self, opening: str) -> str:
        think, end = self._markup.think
        if not (opening or think in self._source):
            return ""
        rest = f"{self._text_until(end)} GAP"
        return rest if opening else f"({self._literal(think)} {rest})?"

    def _call(self, tool: ToolSpec) -> str:
        """As without `strict`, keywords that cannot be enforced are let through."""
        function = tool.function
        arguments = self._json((function.strict and function.parameters) or ANY_OBJECT, lenient=True)
        name = json.dumps(json.dumps(function.name, ensure_ascii=False))
        return rf'"{{\"name\":" " "? {name} "," " "? "\"arguments\":" " "? {arguments} "}}"'

    def _json(self, schema: dict[str, Any], lenient: bool = False) -> str:
        return self._rule("", f"%json {json.dumps(schema | {'x-guidance': SPACING | {'lenient': lenient}})}")

    def _text_until(self, mark: str) -> str:
        spelled = self._rule("[lazy]", f"TEXT {json.dumps(mark)}")
        return f"({spelled} | TEXT {self._literal(mark)})" if mark in self._special else spelled

    def _rule(self, attributes: str, body: str) -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name

    def _literal(self, text: str) -> str:
        pattern = any_of(token for token in self._special if token in text)
        plain, tokens = pattern.split(text), [f"<[{self._special[one]}]>" for one in pattern.findall(text)]
        pairs = zip((one and json.dumps(one) for one in plain), [*tokens, ""], strict=True)
        return " ".join(piece for pair in pairs for piece in pair if piece)


def _schema_of(response_format: dict[str, Any]) -> dict[str, Any]:
    match response_format:
        case {"type": "json_object"}:
            return ANY_OBJECT
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    problem = "response_format is of type text, json_object, or json_schema with json_schema.schema."
    raise ApiError(400, problem, "invalid_value", "response_format")


@cache
def _warn_of_loose_calls() -> None:
    log.warning("claw has no grammar for this model's tool calls, so their arguments may not fit a strict schema.")
