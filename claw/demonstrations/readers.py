"""Reads demonstrations from an environment's references, a file of conversations, or a run's successful episodes."""

import logging
import re
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from claw.config.checks import construct, locate
from claw.config.compose import env_parts
from claw.config.schema import Config, EnvConfig, SourceConfig
from claw.config.sources import part_weight
from claw.data.identity import name_of_row, names_in
from claw.data.taskfiles.conversations import conversation_in, read_conversations
from claw.data.taskfiles.images import PictureFiles, read_picture
from claw.data.taskfiles.questions import CONVERSATIONS
from claw.data.taskfiles.rows import PackedRows
from claw.data.taskfiles.tools import tools_in
from claw.envs import Environment, Observation
from claw.envs.base import with_pictures
from claw.envs.from_file import FileEnvironment
from claw.errors import ClawError, first_line
from claw.markup import parse_json
from claw.messages import Message, is_learned, parse_reply, read_messages, tool_call
from claw.pictures import PLACEHOLDER, Picture
from claw.records import Tool
from claw.results.folder import RunFolder
from claw.rollouts.agent import make_agent, messages_of
from claw.seeds import derive_seed

log = logging.getLogger(__name__)

PLAYED_EPISODES = 2048  # of an environment that generates its tasks
READABLE_CALL = re.compile(r"([^\s(]+)\((\{.*\})\)")
OTHER_SOURCES = "Set method.demonstrations to a file of conversations, or to a run's folder."


@dataclass(frozen=True)
class GivenReply:
    """One reply to learn: the last of the messages."""

    messages: list[Message]
    tools: Sequence[Tool] = ()
    prefill: str = ""


@dataclass(frozen=True)
class Demonstration:
    """The replies of one episode or conversation."""

    examples: list[GivenReply]
    starts: list[Observation] = field(default_factory=list)  # the generated tasks that lead to it
    shown: Sequence[Observation] = ()  # the observations in its prompt. Each may be the start of another task
    shows: Sequence[str] = ()  # the names of tasks in its prompts, which its messages may not tell


class Demonstrations(Protocol):
    """Each is built when it is asked for, so that a large file stays packed."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Demonstration: ...


def open_demonstrations(config: Config, stack: ExitStack) -> dict[str, Demonstrations]:
    """The keys are the names of a mix's parts. Outside a mix, and for a file or a run, the one key is empty."""
    path = config.method.demonstrations
    if path is None:
        return {name: _references(env, stack) for name, env in env_parts(config).items() if part_weight(config, name)}
    folder = RunFolder(Path(path).expanduser())
    if folder.metrics_file.is_file():
        return {"": _successes(folder)}
    if (folder.path.parent / folder.metrics_file.name).is_file() and folder.path.is_dir():
        raise ClawError(f"{path} holds no episodes. Give the run's own folder, {folder.path.parent}.")
    return {"": Conversations(path)}


def _references(settings: SourceConfig, stack: ExitStack) -> Demonstrations:
    found: Demonstrations = []
    if isinstance(settings, EnvConfig) and _has_references(locate(settings._target_)):
        env = stack.enter_context(closing(construct(locate(settings._target_), settings.options, "env")))
        found = References(env, settings) if isinstance(env, FileEnvironment) else _played(env, settings)
    if not found:
        raise ClawError(f"env={settings.name} has no reference replies for SFT to learn. {OTHER_SOURCES}")
    return found


def _has_references(kind: type) -> bool:
    """Asked before the environment is built, since most should only ever run in their server."""
    return issubclass(kind, Environment) and kind.reference_reply is not Environment.reference_reply


def _played(env: Environment, settings: EnvConfig) -> list[Demonstration]:
    """Plays episodes with the reference replies. Each distinct turn is a demonstration."""
    log.info("Playing %d episodes of %s with its reference replies.", PLAYED_EPISODES, settings.name)
    found: dict[int, Demonstration] = {}
    faults = []
    lost_episodes = 0
    for number in range(PLAYED_EPISODES):
        seed = derive_seed("references", number)
        try:
            start, turns, lost = _play(env, settings, seed)
        except Exception as error:  # the user's own
            kind = "" if isinstance(error, ClawError) else f"{type(error).__name__}: "
            faults.append(f"With seed {seed}: {kind}{first_line(error)}")
            continue
        lost_episodes += lost
        for turn in turns:
            found.setdefault(hash(repr(turn.examples[0].messages)), turn).starts.append(start)
    if faults and not found:
        raise ClawError(f"env={settings.name} failed to play its references. {faults[0]}")
    if faults:
        log.warning("%d of those episodes failed, and are left out. %s", len(faults), faults[0])
    if lost_episodes:  # they are kept, since an environment need not report success
        log.warning("%d of those episodes ended without success. Check that reference_reply is right.", lost_episodes)
    return list(found.values())


def _play(env: Environment, settings: EnvConfig, seed: int) -> tuple[Observation, list[Demonstration], bool]:
    """Returns the first observation, the turns, and whether the episode ended without success."""
    agent = make_agent(settings)
    start = env.reset(seed)
    agent.begin(env.system_prompt, start)
    turns: list[Demonstration] = []
    for _ in range(settings.max_turns):
        text = env.reference_reply()
        if text is None:
            break
        now = agent.observations[-1]
        messages = [*messages_of(agent), Message(role="assistant", content=text)]
        if not (isinstance(text, str) and text.strip() and text.startswith(now.prefill)):
            wanted = f"text that begins with the prefill {now.prefill!r}" if now.prefill else "some text"
            raise ClawError(f"reference_reply returned {text!r:.80}. Return {wanted}.")
        reply = GivenReply(messages, now.tools or start.tools, now.prefill)
        turns.append(Demonstration([reply], shown=list(agent.shown())))
        step = env.step(agent.act(text))
        if step.done:
            return start, turns, not step.success
        agent.observe(text, step)
    return start, turns, False


class References:
    """Each task of the environment's file, as the policy would be shown it, with its reference as the reply."""

    def __init__(self, env: FileEnvironment, settings: EnvConfig) -> None:
        self._config = settings
        self._env = env
        if not env.rows:
            problem = "These tasks are generated, and SFT needs a file of them in env.tasks."
            raise ClawError(f"{problem} Or: {OTHER_SOURCES}")
        why = env.why_no_rewards()
        if why:
            raise ClawError(f"SFT has no reply to learn. {why}. Or: {OTHER_SOURCES}")

    def __len__(self) -> int:
        return len(self._env.rows)

    def __getitem__(self, index: int) -> Demonstration:
        row = self._env.rows[index]
        agent = make_agent(self._config)
        start = self._env.start(row.values)
        agent.begin(self._env.system_prompt, start)
        shown = messages_of(agent)
        own = conversation_in(row, [self._env.question, *CONVERSATIONS])
        if own and is_learned(own[-1]):
            last = _after_prefill(own[-1], start.prefill)
            return Demonstration(_each_reply([*shown, last], start.tools or tools_in(row), start.prefill))
        text = self._env.reference_reply()
        if text is None:
            raise ClawError(f"{row.place} has no reference reply for SFT to learn. Add one, or remove the row.")
        reply = Message(role="assistant", content=text)
        given = conversation_in(row, self._env.references())
        if given:  # the reference is a message, and may have reasoning or calls
            reply = given[-1] | reply
        return Demonstration([GivenReply([*shown, reply], start.tools, start.prefill)])


class Conversations:
    """The conversations of a file. Their pictures are read only when they are asked for."""

    def __init__(self, file: str) -> None:
        self._files = PictureFiles(file, "images")
        self._rows = PackedRows(map(self._files.resolve, read_conversations(file)))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Demonstration:
        place, values = self._rows[index]
        try:
            files = [read_picture(source, source in self._files.paths) for source in values["images"]]
        except ClawError as error:
            raise ClawError(f"{place}: {error}") from error
        pictures = [Picture(file.data) for file in files]
        marks = [file.mark for file in files]
        examples = _each_reply(with_pictures(values["messages"], PLACEHOLDER, pictures), values["tools"])
        # A task is known by its picture's file, and a picture that was scaled down has another mark.
        as_filed = with_pictures(values["messages"], PLACEHOLDER, marks) if marks != pictures else []
        return Demonstration(examples, shows=[*names_in(as_filed), name_of_row(values["row"])])


def _after_prefill(reply: Message, prefill: str) -> Message:
    """The policy's replies begin with the prefill, so those that it imitates must too."""
    if reply.get("tool_calls") or reply["content"].startswith(prefill.rstrip(" ")):
        return reply
    return reply | Message(role="assistant", content=prefill + reply["content"])


def _each_reply(messages: list[Message], tools: Sequence[Tool], prefill: str = "") -> list[GivenReply]:
    """The replies to learn. A greeting that comes before the user's first message is not one."""
    messages = _joined_replies(messages)
    asked = min(number for number, message in enumerate(messages) if message["role"] not in ("system", "assistant"))
    replies = (number for number, message in enumerate(messages) if is_learned(message))
    return [GivenReply(messages[: number + 1], tools, prefill) for number in replies if number > asked]


def _joined_replies(messages: list[Message]) -> list[Message]:
    """Many files have some words and then each call as a message of its own, which a model writes in one turn."""
    joined = messages[:1]
    for message in messages[1:]:
        last = joined[-1]
        is_one_turn = message["role"] == last["role"] == "assistant" and is_learned(message) == is_learned(last)
        if is_one_turn and (message.get("tool_calls") or not last.get("tool_calls")):
            joined[-1] = _joined(last, message)
        else:
            joined.append(message)
    return joined


def _joined(first: Message, second: Message) -> Message:
    both = first | second
    both["content"] = "\n".join(filter(None, [first["content"], second["content"]]))
    if "reasoning_content" in first and "reasoning_content" in second:
        both["reasoning_content"] = f"{first['reasoning_content']}\n{second['reasoning_content']}"
    if "tool_calls" in first:
        both["tool_calls"] = first["tool_calls"] + second["tool_calls"]
    return both


def _successes(folder: RunFolder) -> list[Demonstration]:
    """A run's successful training episodes. They are read as messages, so that another model can learn them."""

    def example(turn: dict[str, Any]) -> GivenReply:
        # A user's agent may have recorded keys of its own.
        stored: list[Any] = [
            {key: one[key] for key in one if key in Message.__annotations__} for one in turn["messages"]
        ]
        asked = read_messages(folder.pictures.restore(stored), f"An episode of {folder.path}")
        tools = turn.get("tools", ())
        reply = turn.get("message") or _earlier_reply(turn)
        if reply == parse_reply(turn["reply"], bool(tools)):  # the text says it all, and keeps its spacing
            return GivenReply(
                [*asked, Message(role="assistant", content=turn["reply"])], tools, turn.get("prefill", "")
            )
        return GivenReply([*asked, reply], tools)

    found = []
    cut = 0
    for row in folder.episodes():
        if row["kind"] != "train" or not row["success"] or row["failure"]:
            continue
        turns = [turn for turn in row["turns"] if turn["skipped"] != "held_out"]
        whole = [turn for turn in turns if turn["stop_reason"] != "length"]  # the others would teach it to break off
        cut += len(turns) - len(whole)
        if whole:
            shows = list(dict.fromkeys(identity for turn in turns for identity in turn.get("shows", ())))
            found.append(Demonstration(list(map(example, whole)), shows=shows))
    if cut:
        log.warning("%d replies of %s were cut off at sampling.max_tokens, and are not learned.", cut, folder.path)
    if not found:
        raise ClawError(f"{folder.path} has no successful training episode to learn from. Give another run.")
    return found


def _earlier_reply(turn: dict[str, Any]) -> Message:
    """A turn that was stored without its message. A client's calls are then last lines such as `name({"a": 1})`."""
    lines = turn["reply"].split("\n")
    sampled = "".join(turn["tokens"])
    calls = []
    while lines:
        found = READABLE_CALL.fullmatch(lines[-1])
        if not found:
            break
        name = found[1]
        arguments = parse_json(found[2])
        if f"{name}({{" in sampled or not isinstance(arguments, dict):  # the model wrote that line itself
            break
        calls.append(tool_call(name, arguments))
        lines.pop()
    if not calls:
        return parse_reply(turn["reply"], bool(turn.get("tools")))
    return Message(role="assistant", content="\n".join(lines), tool_calls=calls[::-1])
