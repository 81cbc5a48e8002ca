"""The settings that follow from the method and the data. None replaces a key that the user has set."""

import logging
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from omegaconf import OmegaConf

from claw.commands.choice.evidence import Offer, offer_of, trial
from claw.commands.choice.method import FEEDBACK, IMITATE, Choice, choose_method
from claw.commands.stages import LENGTHS, unstarted_first_stage
from claw.config.checks import flat, flatten
from claw.config.compose import compose_plain, env_parts, from_written, to_plain
from claw.config.conflicts import AUTO, runnable
from claw.config.experiments import experiments
from claw.config.gpus import has_fast_bf16, has_gpu
from claw.config.schema import Config, Optimizer, Quantization, Tuning, VllmConfig
from claw.config.variables import mapped
from claw.envs.qa.answers import Answers
from claw.errors import ClawError
from claw.model.loading.files import load_architecture
from claw.model.loading.load import load_template
from claw.records import Episode
from claw.results.console import counted

log = logging.getLogger(__name__)

Changes = dict[str, Any]  # by dotted key

REASONING_PROMPT = 'Think step by step. End with a line that has "Answer:" and then the final answer.'
REASONING_TOKENS = 256
UNPROMPTED = Answers.labels, Answers.objects, Answers.texts  # an instruction to end with an answer would mislead
LENGTH_MARGIN, LENGTH_UNIT = 1.5, 16  # a reply may be longer than any reference in the sample
SFT_BATCH, SFT_MIN_STEPS, EVALUATIONS_PER_PASS = 16, 100, 4
SFT_RATE, RATE_WIDTH = 1e-3, 576  # it suits a model of this width, and a wider one gets less
REWARD_RATE = 1e-4  # likewise. Two steps of AdamW at 5e-4 can leave a model that solves nothing, and so has no signal
BF16_FROM_WIDTH = 512  # a narrower model's products are too small to gain from it
FALLING_SHARE = 1 / 3  # of the budget of a method that samples, whose later batches are the better ones


@dataclass
class _Draft:
    """A config, and the keys of it that must stay."""

    config: Config
    fixed: set[str]

    def changed(self, changes: Changes) -> "_Draft":
        free = {key: value for key, value in changes.items() if key not in self.fixed}
        values = mapped(to_plain(self.config), lambda key, value: free.get(key, value))
        return _Draft(runnable(from_written(values)), self.fixed) if free else self


def choose(config: Config, given: Collection[str]) -> Config:
    """For a run that has not begun. `given` are the keys that the command sets."""
    draft = _Draft(replace(config, choice=replace(config.choice, given=[])), _fixed_keys(config, given))
    offers = {name: offer_of(env) for name, env in env_parts(config).items()}
    _warn_of_tags(offers.values())
    draft = _with_method(draft, offers) if config.method.name == AUTO else draft.changed(_prompts(draft, offers))
    draft = draft.changed(_first_stage_recipe(draft, offers))
    draft = draft.changed(_recipe(draft, offers))
    return draft.changed(_schedule(draft) | _precision(draft.config)).config


def with_fitting_prompt(config: Config, given: Collection[str]) -> Config:
    """For a model that is only scored: the prompt and the reply length that a run on these tasks would have."""
    draft = _Draft(config, _fixed_keys(config, given))
    offer = replace(offer_of(config.env), has_fixed_labels=False)  # the scored file's answers must not be offered
    return draft.changed(_prompts(draft, {"": offer})).config


def _fixed_keys(config: Config, given: Collection[str]) -> set[str]:
    keys = set(config.choice.given or given)
    if config.experiment.name in experiments():
        written: Any = OmegaConf.to_container(OmegaConf.load(experiments()[config.experiment.name]))
        keys |= set(dict(flatten(written)))
    if config.hardware.hosted or config.model.tuning is Tuning.full:  # the recipes are for a local adapter
        keys |= {"train.lr", "train.optimizer", "train.beta1"}
    if config.hardware.hosted:
        keys |= {"sampling.temperature", "env.choices"}
    if config.method.name == AUTO and "method.name" in keys:  # a config file sets the whole section
        usual = _defaults_of(AUTO, config)
        keys -= {key for key, value in flatten(to_plain(config)["method"], "method") if value == usual.get(key)}
    return keys


def _warn_of_tags(offers: Iterable[Offer]) -> None:
    rows = sum(offer.tagged_rows for offer in offers)
    if rows:
        problem = (
            f"The answer lists several labels in {counted(rows, 'row')}. Any one is right, and the first is taught."
        )
        log.warning('%s If a reply must give them all, write them as one text, such as "bug, refund".', problem)


def _with_method(draft: _Draft, offers: Mapping[str, Offer]) -> _Draft:
    def prompted(choice: Choice) -> _Draft:
        return draft.changed(_prompts(draft, offers, choice))

    def play(reasons: bool) -> list[Episode]:
        return trial(prompted(Choice(AUTO, "", reasons)).config)

    choice = choose_method(draft.config, draft.fixed, offers, play)
    try:
        chosen = prompted(choice).changed(_settings_of(choice.method, draft.config))
    except ClawError as conflict:
        choice = Choice(FEEDBACK, f"{choice.method} does not fit your settings: {str(conflict).rstrip('.')}")
        chosen = prompted(choice).changed(_settings_of(FEEDBACK, draft.config))
    log.info("Chose method=%s: %s.", choice.method, choice.why)
    return chosen.changed({"choice.why": choice.why})


def _settings_of(method: str, config: Config) -> Changes:
    """All that naming the method would have changed."""
    if method == FEEDBACK:  # `auto` begins with its settings
        return {"method.name": method}
    before, after = _defaults_of(AUTO, config), _defaults_of(method, config)
    return {key: value for key, value in after.items() if value != before.get(key)}


def _defaults_of(method: str, config: Config) -> Changes:
    groups = f"method={method}", f"env={config.env.name}", f"hardware={config.hardware.name}"
    return dict(flatten(compose_plain([*groups, "run_dir=."])))


def _prompts(draft: _Draft, offers: Mapping[str, Offer], choice: Choice | None = None) -> Changes:
    """The prompt, the choices and the reply's length. There is no `choice` where the method is named."""
    config = draft.config
    first = unstarted_first_stage(config) if config.first_stage else None
    if not config.reward._target_.endswith(".EnvScorer") or (first and not _imitates_references(first, config)):
        return {}  # the replies may be of any kind
    imitates = bool(first) or (choice.method == IMITATE if choice else config.method.sft_weight)
    imitates = imitates and not config.method.demonstrations
    changes, lengths = Changes(), [config.sampling.max_tokens]
    for name, env in env_parts(config).items():
        key, offer = f"env.parts.{name}" if name else "env", offers.get(name, Offer())
        is_direct = env.name == "qa" and not env.option("tools")
        is_plain = is_direct and "." not in env.option("check")
        is_free = is_direct and not (env.option("choices") or env.option("prefill"))
        reasons = (is_plain and not imitates and _needs_working(offer, config)) or (choice and choice.reasons)
        if is_free and (reasons or (is_plain and offer.answers is Answers.worked)):
            changes[f"{key}.system_prompt"] = REASONING_PROMPT
            lengths.append(REASONING_TOKENS * (2 if choice and choice.needs_room else 1))
        elif is_plain and (offer.answers in UNPROMPTED or (offer.answers is Answers.closed and imitates)):
            changes[f"{key}.system_prompt"] = ""
            may_constrain = imitates or f"{key}.system_prompt" not in draft.fixed  # the user's may ask for more
            if is_free and may_constrain and offer.has_fixed_labels and not config.hardware.hosted:
                changes[f"{key}.choices"] = AUTO
        elif env.name == "sql" and offer.rows and not (offer.replies or env.option("tool") or env.option("words")):
            changes[f"{key}.prefill"] = "SELECT"  # or the model may state results, and never write a query
        if offer.replies and "sampling.max_tokens" not in draft.fixed:
            lengths.append(_room_for(offer.replies, config))
    return changes | {"sampling.max_tokens": max(lengths)}


def _imitates_references(first: Config, config: Config) -> bool:
    return bool(first.method.sft_weight) and not first.method.demonstrations and first.env == config.env


def _needs_working(offer: Offer, config: Config) -> bool:
    """To search for a short answer that the file already has is only worth it for the reasoning that leads there."""
    searches = config.method.imitation_weight and offer.answers not in (None, Answers.objects, Answers.texts)
    return offer.answers is Answers.results or bool(searches)


def _room_for(replies: Collection[str], config: Config) -> int:
    longest = max(replies, key=lambda reply: len(reply.encode()))
    tokens = len(load_template(config.model).encode_text(longest))
    return LENGTH_UNIT * math.ceil(LENGTH_MARGIN * tokens / LENGTH_UNIT)


def _recipe(draft: _Draft, offers: Mapping[str, Offer]) -> Changes:
    method = draft.config.method
    if method.sft_weight:
        return _imitation(draft, offers)
    return _reward_rate(draft.config, offers) if method.rl_weight else {}


def _first_stage_recipe(draft: _Draft, offers: Mapping[str, Offer]) -> Changes:
    """It would otherwise inherit the rate that suits the later method."""
    if not draft.config.first_stage:
        return {}
    own = set(flat(draft.config.first_stage))
    first = _Draft(unstarted_first_stage(draft.config), draft.fixed.difference(LENGTHS) | own)
    recipe = {"train.lr": first.config.train.lr} | _recipe(first, offers)
    return {"choice.first_stage": [f"{key}={value}" for key, value in recipe.items() if key not in first.fixed]}


def _imitation(draft: _Draft, offers: Mapping[str, Offer]) -> Changes:
    """SFT's recipe for a file. A run of a given number of `steps` can be extended, so it keeps a steady rate."""
    config, rows = draft.config, sum(offer.rows for offer in offers.values())
    has_budget = config.max_minutes or config.train.passes
    if not (rows or config.method.demonstrations) or ("steps" in draft.fixed and not has_budget):
        return {}
    changes: Changes = {"train.lr": _for_width(SFT_RATE, config)}
    if not has_budget:
        changes |= {"train.passes": 1.0, "train.min_steps": SFT_MIN_STEPS}
    batch = config.train.tasks_per_step if "train.tasks_per_step" in draft.fixed else SFT_BATCH
    every = max(SFT_MIN_STEPS // EVALUATIONS_PER_PASS, rows // (batch * EVALUATIONS_PER_PASS))
    return changes | {"train.tasks_per_step": batch, "eval.every": every, "checkpoint.every": min(every, 100)}


def _reward_rate(config: Config, offers: Mapping[str, Offer]) -> Changes:
    """For free replies to a file's tasks. A reply that is one of a few choices cannot fall apart."""
    is_free = any(offers[name].rows and not env.option("choices") for name, env in env_parts(config).items())
    if not is_free or config.train.optimizer is not Optimizer.adamw:
        return {}
    return {"train.lr": _for_width(REWARD_RATE, config)}


def _for_width(rate: float, config: Config) -> float:
    return round(rate * min(1.0, math.sqrt(RATE_WIDTH / _width(config))), 5)


def _schedule(draft: _Draft) -> Changes:
    """A budget takes the place of the default length and decay."""
    config = draft.config
    if not (config.max_minutes or config.train.passes):
        return {}
    if "train.decay_steps" in draft.fixed and config.train.decay_steps:
        return {"steps": None}
    share = 1.0 if config.method.sft_weight else round(FALLING_SHARE, 2)
    return {"steps": None, "train.decay_steps": None, "train.decay_share": share}


def _precision(config: Config) -> Changes:
    """bf16 on a processor that has it. It has not been compared for weights in 4 bits, or under vLLM."""
    is_plain = config.model.quantization is Quantization.none and not isinstance(config.engine, VllmConfig)
    if config.hardware.name != "cpu" or not is_plain or has_gpu() or not has_fast_bf16():
        return {}
    return {"hardware.dtype": "bfloat16"} if _width(config) >= BF16_FROM_WIDTH else {}


def _width(config: Config) -> int:
    return load_architecture(config.model.path).get_text_config().hidden_size
