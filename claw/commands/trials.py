"""The trials of `claw check`: has a run anything to learn from, and does its reward pay for idle replies?"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from claw.config.checks import locate
from claw.config.method import MethodConfig
from claw.engines.policy import Call
from claw.envs import Observation
from claw.learn.advantages import teaches
from claw.learn.teacher import with_hint
from claw.records import Completion, Episode, Failure, Group, Metrics, Prompt, Turn, episodes_of, turns_of
from claw.results.console import counted
from claw.rewards.env import EnvScorer
from claw.rewards.scorer import Reads
from claw.rollouts.agent import make_agent
from claw.rollouts.runner import Rollout, RolloutRunner
from claw.rollouts.source import EnvSource
from claw.sources.source import Source

TRIED_TASKS = 16
LUCKY_SHARE = 0.1  # of the tasks, that an idle reply may solve
TAUGHT_SHARE = 0.5  # of the tasks, that a teacher must solve where its hints are all that there is to learn from
EASY = "Every episode is solved already, so give harder tasks"
HARD = "Give replies to imitate (method=sft), easier tasks, partial rewards or choices, or take a larger model"


class Finding(NamedTuple):
    """One row of the table that `claw check` prints."""

    name: str
    ok: bool
    detail: str


def demonstrated_signal(groups: Sequence[Group], learned: Metrics) -> Finding:
    trained = sum(turn.skipped is None for turn in turns_of(groups))
    if not trained:
        return Finding("Signal", False, "no reply of the first batch can be imitated. Give other demonstrations")
    return Finding("Signal", True, f"{counted(trained, 'turn')} to imitate, at a loss of {learned['train/loss']:.2f}")


def played_signal(source: Source, groups: Sequence[Group], evaluated: Sequence[Episode]) -> Finding:
    """Bad verdicts alone are no signal, and neither is a hint that does not help the teacher to solve its task."""
    method, episodes = source.config.method, list(episodes_of(groups))
    solved = sum(episode.success for episode in (*episodes, *evaluated))
    has_others = method.rl_weight or method.opd_weight
    if method.imitation_weight and not has_others and solved == len(episodes) + len(evaluated):
        return Finding("Signal", False, f"there is nothing to learn from. {EASY}")
    if method.imitation_weight and (solved or not has_others):
        words = f"{solved} of {len(episodes) + len(evaluated)} episodes are right, and only such are imitated"
        return Finding("Signal", solved > 0, words if solved else f"{words}. {HARD}")

    taught = sum(teaches(group, method) for group in groups)
    hinted = [group for group in groups if method.opd_weight and any(turn.hint for turn in turns_of([group]))]
    spread = sum(not group.flat for group in groups)
    words = f"{taught} of {len(groups)} groups have a signal: outcomes differ in {spread}, and {len(hinted)} have hints"
    if taught and (_rewards_lead(groups, method) or method.other_teacher):
        return Finding("Signal", True, words)
    if taught and hinted:
        checked = any(turn.feedback.checked for turn in turns_of(groups))
        if solved or not checked or not isinstance(source, EnvSource):
            return Finding("Signal", True, words)
        tries = _play_with_hints(source, hinted)
        right = sum(episode.success for episode in tries)
        words += f". None is solved, and the teacher solves {right} of {len(tries)} with its hint"
        if right >= TAUGHT_SHARE * len(tries):
            return Finding("Signal", True, words)
    all_solved = all(episode.success for episode in episodes)
    remedy = EASY if all_solved else HARD
    return Finding("Signal", False, f"{words}. There is nothing to learn from. {remedy}")


def _rewards_lead(groups: Sequence[Group], method: MethodConfig) -> bool:
    """Whether anything that the policy did was better than something else."""
    if method.advantages != MethodConfig.advantages:  # the user's own rule may read anything
        return True
    compared = [Group(list(episodes_of(groups)))] if method.has_critic else groups
    verdicts = {turn.verdict for turn in turns_of(groups)} - {None}
    return any(not group.flat for group in compared) or 1 in verdicts or len(verdicts) > 1


def idle_replies(source: EnvSource, evaluated: Sequence[Episode]) -> list[Finding]:
    """Finds a reward that pays as much for doing nothing as for the model's own tries."""
    seeds = list(dict.fromkeys(episode.task for episode in evaluated))[:TRIED_TASKS]
    starts = [start for start in source.envs.starts(seeds) if isinstance(start, Observation)]
    if any(start.choices for start in starts) or Reads.siblings in source.components.reward_reads:
        return []  # the model cannot give such a reply, or no reply has a score by itself
    usual = _mean_outcome([episode for episode in evaluated if episode.task in seeds])
    is_own = locate(source.config.reward._target_) is not EnvScorer
    scripts = {"an empty reply": lambda call: ""}
    if not any(start.board for start in starts):  # a game's prompt names moves, so saying it back would be a move
        scripts["the question said back"] = lambda call: call.messages[-1]["content"]
    words, paid = [], []
    for name, write in scripts.items():
        episodes = _play_script(source, seeds, write)
        solved, earned = sum(episode.success for episode in episodes), _mean_outcome(episodes)
        words.append(f"{name} earns {earned:.3g} and solves {solved} of {len(episodes)}")
        unsolved = _mean_outcome([episode for episode in episodes if not episode.success])  # without lucky ones
        # From an environment, 0 is never a reward. Other scorers may use any scale, such as one below 0.
        is_rewarded = unsolved >= usual and (unsolved > 0 or (is_own and usual < 0))
        is_scored = any(episode.outcome is not None for episode in episodes)
        if solved > LUCKY_SHARE * len(episodes) or (is_scored and is_rewarded):
            paid.append(name)
    detail = f"{', and '.join(words)}. The model earns {usual:.3g}"
    if paid:
        detail += f". The reward pays for {' and for '.join(paid)}, which training would learn. Make it stricter"
    return [Finding("Idle replies", not paid, detail)]


def _mean_outcome(episodes: Sequence[Episode]) -> float:
    return fmean([episode.outcome for episode in episodes if episode.outcome is not None] or [0.0])


def _play_script(source: EnvSource, seeds: Sequence[int], write: Callable[[Call], str]) -> list[Episode]:
    def turn_of(call: Call) -> Turn | Failure:
        text = write(call)
        ids = source.components.template.encode(text)
        completion = Completion(ids, (0.0,) * len(ids), 1.0, 0, "stop")
        return Turn(call.messages, Prompt(()), completion, call.prefill + text, call.prefill, call.tools)

    return _play(source, seeds, lambda calls: [turn_of(call) for call in calls])


def _play_with_hints(source: EnvSource, groups: Sequence[Group]) -> list[Episode]:
    """The untrained policy is the teacher. It gets a hint wherever an earlier episode got one."""
    config = source.config
    hints = {turn.request: config.method.hint_label + turn.hint for turn in turns_of(groups) if turn.hint}

    def hinted(call: Call) -> Call:
        hint = hints.get(call.messages[-1]["content"])
        return replace(call, messages=with_hint(call.messages, hint) if hint else call.messages, previous=None)

    def reply(calls: Sequence[Call]) -> list[Turn | Failure]:
        greedy = replace(config.sampling, temperature=0)
        return source.components.policy.reply([hinted(call) for call in calls], sampling=greedy, version=0)

    return _play(source, [group.episodes[0].task for group in groups[:TRIED_TASKS]], reply)


def _play(
    source: EnvSource, seeds: Sequence[int], reply: Callable[[Sequence[Call]], list[Turn | Failure]]
) -> list[Episode]:
    rollouts = [Rollout(Episode(seed), seed, seed, make_agent(source.env)) for seed in seeds]
    RolloutRunner(source.env, source.envs, reply).play(rollouts)
    episodes = [rollout.episode for rollout in rollouts]
    source.components.scorer.score([Group([episode]) for episode in episodes])
    return episodes
