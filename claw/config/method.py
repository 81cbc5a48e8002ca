"""The `method` section: which signals are learned from, and how. The files in conf/method/ name some choices."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from omegaconf import MISSING

from claw.config.fields import number


class Credit(StrEnum):
    token = "token"  # every turn gets the episode's return
    step = "step"  # every turn gets the discounted return from there on
    stepwise = "stepwise"  # the episode's return and the turn's verdict, standardised among turns of the same number
    gigpo = "gigpo"  # as `token`, plus the return from there on against the group's other turns in the same state
    masked_gae = "masked_gae"  # GAE over the model's tokens, across turns
    turn_wise_gae = "turn_wise_gae"  # GAE over turns; a turn's tokens share its advantage
    bi_level_gae = "bi_level_gae"  # GAE over turns, and then over the tokens of each


class CriticKind(StrEnum):
    linear = "linear"  # a ridge regression on the frozen model's hidden states, solved after each batch
    adapter = "adapter"  # a value head on an adapter of its own, with one gradient step a batch


class Distillation(StrEnum):
    top_k = "top_k"
    sampled_token = "sampled_token"
    forward_kl = "forward_kl"


class HintChoice(StrEnum):
    longest = "longest"
    overlap = "overlap"  # the one whose teacher's four likeliest tokens overlap the student's most, over the reply


class Average(StrEnum):
    token = "token"  # over all the batch's tokens
    episode = "episode"  # over each episode's tokens, and then over the episodes
    fixed = "fixed"  # the sum, divided by the number of episodes and by `sampling.max_tokens`


class Ratio(StrEnum):
    token = "token"  # each token has its own
    sequence = "sequence"  # the geometric mean over the episode's tokens
    product = "product"  # their product, so that the episode is one action


class Clipping(StrEnum):
    ppo = "ppo"  # a clipped token has no gradient
    cispo = "cispo"  # the clipped ratio only weights the token's gradient


class KlEstimator(StrEnum):
    exact = "exact"  # over all allowed tokens
    k3 = "k3"  # from the sampled token alone


@dataclass
class MethodConfig:
    name: str = MISSING
    rl_weight: float = number(1.0, at_least=0)  # weight of the policy-gradient loss
    opd_weight: float = number(1.0, at_least=0)  # weight of the distillation loss
    sft_weight: float = number(0.0, at_least=0)  # weight of the cross-entropy on demonstrations
    demonstrations: str | None = None  # a file of conversations, or a run's folder; null is the tasks' references
    imitation_weight: float = number(0.0, at_least=0)  # weight of the cross-entropy on each task's best right episode
    examples: int = number(2, at_least=0)  # in expert iteration, similar solved tasks that some tries are shown
    example_share: float = number(0.5, at_least=0, at_most=1)  # share of a search's tries that are shown examples
    max_temperature: float = number(1.3, at_least=0, at_most=2)  # a task that stays unsolved is tried at up to this
    tries_per_imitation: float = number(4.0, above=0)  # a step imitates one kept episode for this many that it plays
    group_weight: float = number(1.0, at_least=0)  # in the advantage, weight of the return against the group's
    verdict_weight: float = number(1.0, at_least=0)  # in the advantage, weight of the turn's verdict
    verdict_centring: float = number(0.0, at_least=0, below=1)  # share of the step's mean verdict that is subtracted
    credit: Credit = Credit.token  # how an episode's rewards are assigned to its turns
    discount: float = number(0.9, at_least=0, at_most=1)  # discount per turn, for a credit that looks ahead by turns
    state_weight: float = number(1.0, at_least=0)  # under `credit=gigpo`, weight of the comparison within a state
    token_discount: float = number(1.0, at_least=0, at_most=1)  # discount per token, in masked and bi-level GAE
    gae_lambda: float = number(1.0, at_least=0, at_most=1)  # 1 trusts the rewards that followed, and 0 the critic
    critic: CriticKind = CriticKind.linear  # how the values for GAE are learned
    critic_lr_factor: float = number(1.0, above=0)  # the learning rate of `critic=adapter` is `train.lr` times this
    divide_by_deviation: bool = False  # divide advantages by the group's standard deviation
    sample_deviation: bool = False  # that deviation has n - 1 in its denominator and 1e-4 added, as in TRL
    leave_one_out: bool = False  # an episode's baseline is the mean of the others in its group
    overlong_share: float = number(0.0, at_least=0, at_most=1)  # this last share of `sampling.max_tokens` costs up to 1
    dynamic_sampling: int = number(0, at_least=0)  # most further batches played to replace groups that teach nothing
    keep_groups_share: float = number(1.0, above=0, at_most=1)  # train on this share of groups: those that vary most
    average: Average = Average.token  # how the tokens' losses become the batch's
    ratio: Ratio = Ratio.token  # what the ratio of new to old probability is taken over
    clipping: Clipping = Clipping.ppo  # what clipping the ratio does
    clip_low: float = number(0.2, at_least=0, at_most=1)  # the ratio is clipped at 1 minus this
    clip_high: float = number(0.28, at_least=0)  # the ratio is clipped at 1 plus this
    dual_clip: float | None = number(None, above=1)  # under a negative advantage, a larger ratio has no gradient
    importance_cap: float | None = number(None, at_least=1)  # weight tokens by learner over sampler, up to this
    entropy_weight: float = number(0.0, at_least=0)  # bonus for the exact entropy at each position
    kl_weight: float = number(0.0, at_least=0)  # penalty for the KL to the model as it was loaded
    kl_estimator: KlEstimator = KlEstimator.exact  # how that KL is computed
    distillation: Distillation = Distillation.top_k  # the divergence from the teacher
    top_k: int = number(50, at_least=1)  # the teacher's likeliest tokens that `distillation=top_k` compares
    max_pull_nats: float = number(2.0, above=0)  # clip on the log-prob difference of `distillation=sampled_token`
    hint_label: str = "Hint: "  # stands before the hint, on a new line
    hint_choice: HintChoice = HintChoice.longest  # the hint that is used where a judge has written several
    teacher_path: str | None = None  # another model as the teacher; null is the policy's base model
    hinted_only: bool = False  # `teacher_path` teaches only the turns that have a hint
    advantages: str = "claw.learn.advantages.assign_advantages"  # the function that sets each turn's advantage
    loss: str = "claw.learn.loss.token_losses"  # the function that computes each token's loss
    options: dict[str, Any] = field(default_factory=dict)  # settings for your own advantage or loss function

    @property
    def other_teacher(self) -> str | None:
        return self.teacher_path if self.opd_weight else None

    @property
    def has_critic(self) -> bool:
        return self.credit in (Credit.masked_gae, Credit.turn_wise_gae, Credit.bi_level_gae)

    @property
    def reads_base(self) -> bool:
        return bool(self.kl_weight or (self.opd_weight and not self.teacher_path))


REHEARSAL = MethodConfig("sft", rl_weight=0.0, opd_weight=0.0, sft_weight=1.0)
