"""The rules of `method=auto`. docs/methods.md describes them."""

from collections.abc import Callable, Collection, Mapping
from statistics import fmean
from typing import NamedTuple

from claw.commands.choice.evidence import Offer
from claw.config.checks import locate
from claw.config.schema import Config
from claw.envs.qa.answers import Answers
from claw.envs.qa.checks import CHECKS
from claw.envs.qa.gym import PREFIX
from claw.records import Episode
from claw.rewards.env import EnvScorer

IMITATE, SEARCH, FEEDBACK = "sft", "expert_iteration", "combine"
IMITATED = Answers.labels, Answers.objects, Answers.spans, Answers.phrases, Answers.texts
SEARCH_KEYS = "method.examples", "method.example_share", "method.max_temperature", "method.tries_per_imitation"
CLEAR_GAIN = 0.2  # in a trial's success, from which reasoning counts as working
CUT_SHARE = 0.25  # of a trial's replies. If more are cut off, replies get more room


class Choice(NamedTuple):
    method: str
    why: str
    reasons: bool = False  # whether the model is asked to think before it answers
    needs_room: bool = False


Trial = Callable[[bool], list[Episode]]  # plays a few tasks, with or without reasoning


def choose_method(config: Config, fixed: Collection[str], offers: Mapping[str, Offer], trial: Trial) -> Choice:
    """`fixed` are the keys that the user has set. `offers` has each part of a mix, or else one without a name."""
    env = config.env
    if config.method.demonstrations:
        return Choice(IMITATE, "there are demonstrations to imitate")
    if key := _key_of_feedback(config, fixed):
        return Choice(FEEDBACK, f"{key} is set, which is for learning from rewards and hints")
    if locate(config.reward._target_) is not EnvScorer:
        return Choice(FEEDBACK, "a reward of your choice scores the replies")
    if env.name == "mix":
        if all(offer.replies and offer.answers in (None, *IMITATED) for offer in offers.values()):
            return Choice(IMITATE, "every part has replies to imitate")
        return Choice(FEEDBACK, "not every part has replies to imitate")
    offer = offers[""]
    if env.name == "qa" and (env.option("tools") or env.option("check") not in CHECKS):
        reasons = offer.answers is Answers.results and not env.option("tools")
        choice = _by_check(trial(reasons), answers_are_hints=bool(env.option("tools")) or "env.hint" not in fixed)
        return choice._replace(reasons=reasons)
    if offer.answers:
        return _by_answers(offer, trial)
    if env.name == "swe" and not offer.replies:
        return Choice(SEARCH, "only the tests tell a repair, so right episodes are searched for")
    if env.name == "swe" and not env.option("edit"):
        return Choice(FEEDBACK, "a patch does not show how to find the fault, so it is only a hint")
    if offer.replies:
        return Choice(IMITATE, "every task has a reply to imitate")
    if env.name == "sql" and offer.rows:
        return Choice(SEARCH, "the tasks have results in place of queries, so queries are searched for and checked")
    if env.name == "browser":
        return Choice(SEARCH, "a page only says whether its task was done, so right episodes are searched for")
    if env.name == "qa" and str(env.option("tasks")).startswith(PREFIX):
        return _by_working("the tasks are generated problems", trial(True))
    if (env.name == "terminal" and offer.rows) or (env.option("command") and env.option("tasks")):
        return _by_check(trial(False))
    return Choice(FEEDBACK, "there are no replies to imitate, so it learns from rewards, verdicts and hints")


def _key_of_feedback(config: Config, fixed: Collection[str]) -> str | None:
    """A setting that imitation would ignore or refuse."""
    keys = sorted(key for key in fixed if key.startswith("method.") and key not in SEARCH_KEYS)
    if config.train.max_lag and "train.max_lag" in fixed:
        keys.append("train.max_lag")
    if config.first_stage:
        keys.append("first_stage")
    return keys[0] if keys else None


def _by_answers(offer: Offer, trial: Trial) -> Choice:
    facts = f"the answers are {offer.answers}"
    if offer.answers in IMITATED:
        return Choice(IMITATE, f"{facts}, so they are imitated")
    episodes = trial(True)
    if offer.answers is Answers.results:
        return _by_working(facts, episodes)
    if _success(episodes) < offer.guess + CLEAR_GAIN:
        return Choice(IMITATE, f"{facts}, and reasoning solves only {_tally(episodes)}, so they are imitated")
    if offer.answers is not Answers.worked and _success(episodes) < _success(trial(False)) + CLEAR_GAIN:
        return Choice(IMITATE, f"{facts}, and reasoning is not clearly better than answering, so they are imitated")
    return _by_working(facts, episodes)


def _by_working(facts: str, episodes: list[Episode]) -> Choice:
    cut = sum(turn.completion.stop_reason == "length" for episode in episodes for turn in episode.turns)
    why = f"{facts}, so the model reasons and is checked. It solves {_tally(episodes)}"
    # A model that solves nothing is more likely to ramble than to need the room.
    needs_room = cut > CUT_SHARE * len(episodes) and any(episode.success for episode in episodes)
    return Choice(SEARCH, why, reasons=True, needs_room=needs_room)


def _by_check(episodes: list[Episode], answers_are_hints: bool = False) -> Choice:
    """Search keeps only what is right, so it would waste hints, and rewards that tell better from worse."""
    if any(turn.hint for episode in episodes for turn in episode.turns) and not answers_are_hints:
        return Choice(FEEDBACK, "the tasks give hints")
    unsolved = {episode.outcome for episode in episodes if not episode.success and episode.outcome is not None}
    if len(unsolved) > 1 or max(unsolved, default=0) > 0:
        return Choice(FEEDBACK, "the tasks give partial rewards")
    return Choice(SEARCH, f"there is only a check, so right episodes are searched for. It solves {_tally(episodes)}")


def _success(episodes: list[Episode]) -> float:
    return fmean(episode.success for episode in episodes)


def _tally(episodes: list[Episode]) -> str:
    return f"{sum(episode.success for episode in episodes)} of {len(episodes)} in a trial"
