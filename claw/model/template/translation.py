"""Between a family's own markup and the common one, in which environments, rewards and judges read every model."""

import json
import re

from claw.markup import COMMON, END_QWEN, END_THINK, OPENING, QWEN, THINK, Markup, Tools, as_json, parse
from claw.model.template.families import Kimi
from claw.records import Message

BEGUN_CALL = re.compile(re.escape(COMMON.call_start) + r'(?: ("(?:[^"\\\n]|\\["\\])*"), "arguments":)?\Z')


def is_common(markup: Markup) -> bool:
    return type(markup) in (Markup, Kimi)


def common_reply(text: str, markup: Markup, tools: Tools) -> str:
    """A reply with nothing to translate stays exactly as it is."""
    if is_common(markup):
        return text
    parsed = markup.parse(text, tools, final=True)
    malformed = markup.opening.search(parsed.content) if tools is not None else None
    if not (parsed.calls or malformed) and parsed == parse(text, tools=False, final=True):
        return text
    cut = malformed.start() if malformed else len(parsed.content)
    said, broken = parsed.content[:cut], parsed.content[cut:]
    if broken and not OPENING.match(broken):  # environments know a malformed call by its tag
        broken = QWEN + broken + END_QWEN
    calls = [f'{{"name": {as_json(call["name"])}, "arguments": {call["arguments"]}}}' for call in parsed.calls]
    blocks = [f"{QWEN}\n{_unable_to_close(call, END_QWEN)}\n{END_QWEN}" for call in calls]
    thought = THINK + _unable_to_close(parsed.reasoning, END_THINK) + END_THINK if parsed.reasoning else ""
    return thought + "\n".join(filter(None, [said, *blocks, broken]))


def own_message(message: Message, markup: Markup, source: str, tools: bool) -> Message:
    """A reply in the common markup, as the fields from which the chat template writes its own."""
    text = message.get("content")
    if is_common(markup) or not isinstance(text, str):
        return message
    parsed, own = parse(text, tools, final=True), dict(message)
    content = parsed.content
    before, _, broken = content.partition(QWEN)
    if markup.opening.match(broken):  # the tag around a malformed call is claw's
        content = before + broken.removesuffix(END_QWEN)
    if calls := [{"name": call["name"], "arguments": json.loads(call["arguments"])} for call in parsed.calls]:
        own["tool_calls"] = [*(own.get("tool_calls") or ()), *({"type": "function", "function": one} for one in calls)]
    if not (markup.reasoning_field and markup.reasoning_field in source):
        thought = "".join(text.partition(END_THINK)[:2]) if text.lstrip().startswith(THINK) else ""
        return own | {"content": thought + content if calls or broken else text}
    reasoning = parsed.reasoning
    if own.get("tool_calls") and not markup.text_beside_calls:
        reasoning, content = f"{reasoning}\n{content}".strip(), ""
    return own | {"content": content} | ({markup.reasoning_field: reasoning} if reasoning else {})


def own_prefill(prefill: str, markup: Markup, direct: bool) -> str:
    """A prefill in the common markup, as the family would begin it."""
    if begun := BEGUN_CALL.search(prefill):
        return prefill[: begun.start()] + markup.begin_call(begun[1] and json.loads(begun[1], strict=False))
    return markup.answer_start + prefill if prefill or direct else ""


def _unable_to_close(text: str, tag: str) -> str:
    return text.replace(tag, tag.replace("/", "\\/"))  # which in JSON is the same string
