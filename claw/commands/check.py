"""`claw check`: tries an environment with the base model for one step, and reports any problems."""

import logging
import math
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from claw.commands.build import build
from claw.commands.trials import Finding, demonstrated_signal, idle_replies, played_signal
from claw.config.checks import construct, locate
from claw.config.compose import env_parts
from claw.config.schema import Config, EnvConfig, Split
from claw.config.sources import MixConfig
from claw.data.identity import Task, identity_of_conversation
from claw.demonstrations.source import DemonstrationSource
from claw.envs import Observation
from claw.envs.from_file import FileEnvironment
from claw.envs.hosting.replay import Move, replay
from claw.errors import ClawError
from claw.model.hardware import machine
from claw.records import Episode, episodes_of
from claw.results.console import counted, duration, say, show_table
from claw.results.metrics import measures_success
from claw.results.report.statistics import share
from claw.rewards.scorer import UNSCORED
from claw.rollouts.source import EnvSource
from claw.sources.source import Source
from claw.sources.tasks import Tasks
from claw.templates import Template

log = logging.getLogger(__name__)

SAMPLED_TASKS = 256  # training tasks that are compared with the evaluation tasks
SHOWN_FAULTS = 50  # of reference answers
SHOWN_CHARS = 4000  # of a prompt


def check(config: Config) -> None:
    if not (isinstance(config.env, EnvConfig | MixConfig) or config.env.option("command") or config.method.sft_weight):
        raise ClawError("There is nothing here that claw plays by itself. Check an environment, or set env.command.")
    machine.tune_process(config.hardware)
    problems = []
    for part, env in env_parts(config).items():
        problems += _check(replace(config, env=env, first_stage={}), f" in {part}" if part else "")
    if problems:
        raise ClawError(f"Fix these before training: {', '.join(problems)}.")


def _check(config: Config, where: str) -> list[str]:
    """Returns the names of the checks that found a problem."""
    with tempfile.TemporaryDirectory() as folder, build(replace(config, run_dir=folder), announce=False) as loop:
        source = loop.source
        player = source.evaluator if isinstance(source, DemonstrationSource) else source
        loop.publisher.publish(0)
        loop.publisher.serve(0)
        started = time.monotonic()
        evaluated = list(episodes_of(source.evaluate(0)))
        evaluation_s = time.monotonic() - started
        groups = loop.collect(1) or []
        sampling_s = time.monotonic() - started - evaluation_s
        # Learning marks the turns that it skips, so the signal is judged first.
        signal = played_signal(source, groups, evaluated) if player is source else None
        started = time.monotonic()
        learned = loop.learner.update(loop.learner.prepare(groups, 0), 1)
        step_s = sampling_s + time.monotonic() - started
        episodes = [*evaluated, *episodes_of(groups)]
        findings = [
            *_task_findings(player, episodes if player is source else evaluated, evaluated),
            _lengths(episodes, loop.learner.trainer.weights.context_tokens),
            signal or demonstrated_signal(groups, learned),
            _time(step_s, evaluation_s, loop.config),
        ]
        _show_prompt(episodes, loop.learner.template)
    rows = [[finding.name, "ok" if finding.ok else "PROBLEM", finding.detail] for finding in findings]
    show_table(f"env={config.env.name}{where}, with {config.model.path}", ["check", "", "finding"], rows)
    return [finding.name.lower() + where for finding in findings if not finding.ok]


def _task_findings(source: Source, played: Sequence[Episode], evaluated: Sequence[Episode]) -> list[Finding]:
    """There are none where demonstrations are all that a run has."""
    if not isinstance(source.tasks, Tasks):
        return []
    unstartable = source.tasks.unstartable
    starts = f"some seeds fail. {unstartable.detail}" if unstartable else "every task that was tried"
    findings = [Finding("Starts", not unstartable, starts), *_references(source.config)]
    findings += [
        Finding("Unusable tasks", False, f"{line} Mend those, or remove them") for line in source.tasks.left_out
    ]
    if isinstance(source, EnvSource):
        sampled = played[len(evaluated) :] or evaluated
        findings += [_repeats(source, sampled), _overlap(source), *idle_replies(source, evaluated)]
    solved = sum(episode.success for episode in evaluated)
    success = share(solved, len(evaluated)) if measures_success(evaluated) else "is not measured"
    base = Finding("Base model", True, f"success {success} on {counted(len(evaluated), 'task')}")
    return [*findings, _rewards(played), base]


def _show_prompt(episodes: Sequence[Episode], template: Template) -> None:
    ids = next((turn.prompt.ids for episode in episodes for turn in episode.turns), None)
    if ids:
        text = str(template.tokenizer.decode(template.plain_ids(ids), clean_up_tokenization_spaces=False))
        over = len(text) - SHOWN_CHARS
        if over > 0:
            text = f"{text[: SHOWN_CHARS // 2]}\n[{over} characters are not shown]\n{text[-SHOWN_CHARS // 2 :]}"
        say(f"One prompt, as the model sees it ({len(ids)} tokens):", "bold")
        say(f"{text}\n")


def _references(config: Config) -> list[Finding]:
    """Checks that each task accepts its own reference answer."""
    settings = config.env
    if not isinstance(settings, EnvConfig) or (settings.url and not settings.options.get("tasks")):
        return []
    kind = locate(settings._target_)
    if not issubclass(kind, FileEnvironment):
        return []
    with closing(construct(kind, settings.options, "env")) as env:
        tried = list(env.try_references())
        total = len(env.rows) + len(env.test_rows)
    if not tried:
        return []
    faults = [f"{row.place} {fault}" for row, fault in tried if fault]
    for fault in faults[:SHOWN_FAULTS]:
        log.warning("%s", fault)
    words = f"{len(tried) - len(faults)} of {len(tried)} pass their own check"
    if len(tried) < total:
        words += f", of {total} tasks in all"
    if faults:
        words += f". {min(len(faults), SHOWN_FAULTS)} that fail are listed above. Mend those, or choose another check"
    return [Finding("References", not faults, words)]


def _repeats(source: EnvSource, episodes: Sequence[Episode]) -> Finding:
    """Replays the episodes' actions, to check that the environment is deterministic."""
    if not source.envs.replays:
        return Finding("Repeats", True, "not tried, since the environment says that it does not replay")
    played = dict(enumerate(episode for episode in episodes[: source.env.parallel] if episode.failure is None))
    # It is done twice, since a scorer may have replaced the recorded rewards.
    first, second = (_replayed_rewards(source, played) for _ in range(2))
    differing = [slot for slot in played if slot not in first or first[slot] != second.get(slot)]
    if differing:
        remedy = "Draw only from random.Random(seed), and set all state anew in reset. Or set replays = False."
        return Finding("Repeats", False, f"{len(differing)} of {len(played)} episodes went another way. {remedy}")
    return Finding("Repeats", True, f"{len(played)} episodes repeat from their seeds and actions")


def _replayed_rewards(source: EnvSource, played: dict[int, Episode]) -> dict[int, list[object]]:
    """Leaves out the episodes whose observations differ."""
    source.envs.reset({slot: episode.task for slot, episode in played.items()})
    moves = {slot: list(map(Move.of_turn, episode.turns)) for slot, episode in played.items()}
    replayed = {slot: steps for slot, steps in replay(source.envs.step, moves).items() if isinstance(steps, list)}
    bonuses = source.envs.final_rewards(replayed)
    return {slot: [*(step.reward for step in steps), bonuses[slot]] for slot, steps in replayed.items()}


def _overlap(source: EnvSource) -> Finding:
    """Finds tasks that the model cannot tell apart, though their keys differ."""
    config = source.config
    if config.eval.split is Split.train:
        return Finding("Held-out tasks", True, "none, as configured: evaluation is on training tasks")

    def as_shown(tasks: Sequence[Task]) -> list[str]:
        starts = (one for one in source.envs.starts([task.seed for task in tasks]) if isinstance(one, Observation))
        return [identity_of_conversation(start.messages, with_system=True) for start in starts]

    steps = range(1, 2 + SAMPLED_TASKS // config.train.tasks_per_step)
    held_out = source.tasks.evaluation[:SAMPLED_TASKS]
    trained = {name for step in steps for name in as_shown(source.tasks.training(step))}
    common = sum(name in trained for name in as_shown(held_out))
    words = f"{common} of the {len(held_out)} read like one of {len(trained)} training tasks"
    if common:
        words += ". Give tasks that read alike the same key."
    return Finding("Held-out tasks", not common, words)


def _rewards(episodes: Sequence[Episode]) -> Finding:
    outcomes = [episode.outcome for episode in episodes if episode.outcome is not None]
    harmless = {"context_overflow", UNSCORED} if outcomes else {"context_overflow"}
    failures = [episode.failure for episode in episodes if episode.failure and episode.failure.cause not in harmless]
    if outcomes and not failures:
        return Finding("Rewards", True, f"all finite, from {min(outcomes):.3g} to {max(outcomes):.3g} an episode")
    details = {failure.cause: failure.detail for failure in failures}
    counts = Counter(failure.cause for failure in failures)
    words = [f"{n} of {len(episodes)} episodes failed with {cause}. {details[cause]}" for cause, n in counts.items()]
    return Finding("Rewards", False, " ".join(words) or "no episode was scored")


def _lengths(episodes: Sequence[Episode], context: int) -> Finding:
    turns = [turn for episode in episodes for turn in episode.turns]
    over = sum(bool(episode.failure and episode.failure.cause == "context_overflow") for episode in episodes)
    cut = sum(turn.completion.stop_reason == "length" for turn in turns)
    longest = max((len(turn.prompt.ids) for turn in turns), default=0)
    words = f"prompts of up to {longest} tokens, in a context of {context}"
    if cut:
        words += f". {cut} of {len(turns)} replies were cut off: raise sampling.max_tokens if they need more"
    if over:
        words += f". {over} episodes did not fit: shorten them, or raise model.context_tokens"
    return Finding("Lengths", not over, words)


def _time(step_s: float, evaluation_s: float, config: Config) -> Finding:
    words = f"{step_s:.1f} s for a step, and {evaluation_s:.1f} s for an evaluation"
    steps = config.steps
    if steps:
        total_s = steps * step_s + (1 + math.ceil(steps / config.eval.every)) * evaluation_s
        words += f": about {duration(total_s)} for {counted(steps, 'step')}"
    return Finding("Time", True, words)
