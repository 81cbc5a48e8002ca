"""Turns scored groups into an update. The learner chooses what is learned from, and a trainer does the arithmetic."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from statistics import fmean

from claw.config.checks import locate
from claw.config.method import Average, MethodConfig, Ratio
from claw.config.schema import SamplingConfig, TrainConfig
from claw.errors import ClawError
from claw.learn.advantages import learning_signals, penalise_overlong
from claw.learn.gae import critic_metrics
from claw.learn.memory import Memory
from claw.learn.teacher import with_hint
from claw.model.loading.load import save_tokenizer
from claw.model.network import reply_logprobs
from claw.model.weights.full_tuning import FullyTunedNetwork
from claw.records import CriticEstimate, Group, Metrics, Prompt, Turn, episodes_of, turns_of
from claw.seeds import derive_seed
from claw.templates import Template
from claw.trainers.batch import Sample, replies_of
from claw.trainers.hints import choose_hints
from claw.trainers.local import Trainer
from claw.trainers.minibatch import EpisodeSamples, Minibatch, cut_into_minibatches, interleaved
from claw.trainers.optimizers import learning_rate
from claw.trainers.ranks.wire import pack, unpack

MIN_TEMPERATURE = 0.5
REHEARSED_PER_UPDATE = 4
MEMORY_FILE = "memory.pt"
SIGNAL_CASES = {(True, True): "both", (False, True): "hint_only", (True, False): "rl_only", (False, False): "neither"}


@dataclass
class PreparedBatch:
    """A batch whose advantages are computed, in minibatches."""

    minibatches: list[Minibatch]
    metrics: Metrics
    rate_share: float = 1.0


class Learner:
    """Learns from a batch in two calls: `prepare`, then `update`."""

    def __init__(
        self,
        trainer: Trainer,
        template: Template,
        method: MethodConfig,
        train: TrainConfig,
        sampling: SamplingConfig | None = None,
        memory: Memory | None = None,
    ) -> None:
        self.trainer = trainer
        self.template = template
        self.method = method
        self.train = train
        self._sampling = sampling or SamplingConfig()
        self.memory = memory
        self._assign_advantages = locate(method.advantages)
        locate(method.loss)  # a wrong name fails before the first step

    def prepare(self, groups: Sequence[Group], version: int) -> PreparedBatch:
        """`version` names the present weights. Some turns may come from older ones."""
        if any(turn.rehearsed for turn in turns_of(groups)):
            return self._prepare_rehearsal(list(turns_of(groups)))
        kept, recalled = self._remember(groups)
        self._rescore_at_one([turn for turn in turns_of(groups) if not (turn.skipped or turn.demonstrated)])
        penalise_overlong(groups, self.method.overlong_share, self._sampling.max_tokens)
        if self.method.has_critic:
            self._set_values([turn for group in groups for episode in group.scored for turn in episode.turns])
        choose_hints(turns_of(groups), self.method, self.trainer, self._teacher_prompt)
        self._assign_advantages(groups, self.method)
        on_policy = [episode.turns for episode in episodes_of(groups) if not episode.explores]
        prepared = self.prepare_episodes(on_policy, version, recalled)
        for turn in kept:  # the memory has these among the episodes to imitate, so they are trained on
            turn.skipped = None
        prepared.metrics |= critic_metrics(list(turns_of(groups)))
        if self.memory:
            prepared.metrics |= self.memory.metrics() | {"signal/imitated": sum(map(len, recalled))}
        return prepared

    def prepare_episodes(
        self, episodes: Sequence[Sequence[Turn]], version: int, recalled: Sequence[Sequence[Turn]] = ()
    ) -> PreparedBatch:
        """For turns that have their advantages. Those that add nothing are skipped, but count in the loss's divisor."""
        unskipped = ([turn for turn in turns if turn.skipped is None] for turns in episodes)
        usable = list(filter(None, unskipped))
        cases: Counter[str] = Counter()
        chosen = list(filter(None, (self._choose(turns, version, cases) for turns in usable)))
        metrics: Metrics = {f"signal/{case}": cases[case] for case in SIGNAL_CASES.values()}
        if not (chosen or recalled):  # one turn is still read, so that train/logprob_gap is measured
            first = islice((turn for turn in chain(*episodes) if not turn.demonstrated), 1)
            read = [(turn, Sample(turn.prompt, turn.completion, fresh=_is_fresh(turn, version))) for turn in first]
            return PreparedBatch([Minibatch([read], 1, learn=False)], metrics)
        divisors = {
            Average.token: sum(map(_tokens, usable)),
            Average.episode: len(usable),
            Average.fixed: len(usable) * self._sampling.max_tokens,
        }
        divisor = divisors[self.method.average] or 1
        updates = self.train.updates_per_batch * max(1, math.ceil(len(recalled) / self.train.tasks_per_step))
        minibatches = cut_into_minibatches(interleaved(chosen, _imitated(recalled, divisor)), updates, divisor)
        # An episode's clipping range may be narrower than the engine's rounding error. So with several updates,
        # its ratio is taken against the learner's own log-probs and not the sampler's.
        sensitive = self.method.ratio is not Ratio.token and len(minibatches) * self.train.epochs > 1
        for minibatch in minibatches:
            if self.method.importance_cap or (sensitive and minibatch.fresh):
                minibatch.fix_old_logprobs(self.trainer.weights)
        return PreparedBatch(minibatches, {} if self.method.sft_weight else metrics)

    def update(self, prepared: PreparedBatch, step: int, abandoned: Callable[[], bool] = lambda: False) -> Metrics:
        """Takes an optimiser step on each minibatch, `train.epochs` times over. Returns the mean of their metrics."""
        rate = learning_rate(self.train, step) * prepared.rate_share
        updates = list[Metrics]()
        for minibatch in prepared.minibatches * self.train.epochs:
            metrics = self.backward(prepared, minibatch, derive_seed("noise", step, len(updates)))
            norm = self.trainer.step(rate) if minibatch.learn else 0.0
            if not math.isfinite(norm or 0):
                raise ClawError(f"The gradient of step {step} is not finite, and was not applied. Lower train.lr.")
            if norm is not None:
                metrics["train/grad_norm"] = norm
            updates.append(metrics)
            if not minibatch.learn or abandoned():
                break
            for one in prepared.minibatches:
                for sample in one.samples:
                    sample.fresh = False
        means = {name: fmean(one[name] for one in updates if name in one) for name in updates[0]}
        computed = sum(one.get("train/tokens_computed", 0) for one in updates)
        if computed:
            means["train/tokens_computed"] = computed
        return prepared.metrics | means | {"train/lr": rate}

    def backward(self, prepared: PreparedBatch, minibatch: Minibatch | None = None, seed: int = 0) -> Metrics:
        """Accumulates the gradient of one minibatch, by default the first."""
        minibatch = minibatch or prepared.minibatches[0]
        samples = minibatch.samples
        if self.method.ratio is not Ratio.token and not minibatch.fresh:
            minibatch.measure_episode_ratios(self.trainer.weights)
        noise = (self.train.picture_noise, seed) if self.train.picture_noise else None
        stats = self.trainer.backward(replace(minibatch.batch, picture_noise=noise))
        for turn, pull in zip(minibatch.turns, stats.pulls, strict=True):
            turn.pull = turn.pull or pull
        tokens = sum(len(sample.completion.ids) for sample in samples)
        metrics = {f"train/{name}": total / tokens for name, total in stats.sums.items()}
        metrics["train/loss"] = stats.loss if minibatch.learn else 0.0
        unshared = sum(len(sample.prompt.ids) + len(sample.completion.ids) - 1 for sample in samples)
        if unshared:
            metrics |= {"train/token_sharing": unshared / stats.computed, "train/tokens_computed": stats.computed}
        fresh = sum(len(sample.completion.ids) for sample in samples if sample.fresh)
        if fresh:
            metrics["train/logprob_gap"] = stats.gap / fresh
        return metrics

    def save(self, folder: Path) -> None:
        self.trainer.save(folder)
        if self.memory:
            (folder / MEMORY_FILE).write_bytes(pack(self.memory.state_dict()))
        model = folder / FullyTunedNetwork.folder_name
        if model.is_dir():  # so that it can be served as it is
            save_tokenizer(self.template, model)

    def load(self, folder: Path) -> None:
        self.trainer.load(folder)
        if self.memory:
            self.memory.load_state_dict(unpack((folder / MEMORY_FILE).read_bytes()))

    def discard(self, folder: Path) -> None:
        self.trainer.discard(folder)

    def _remember(self, groups: Sequence[Group]) -> tuple[list[Turn], list[list[Turn]]]:
        """Returns the turns that the memory keeps, and the episodes to imitate. The more tries, the more of those."""
        if not self.memory:
            return [], []
        kept = self.memory.keep(groups)
        size = self.train.tasks_per_step
        tries = sum(len(group.episodes) for group in groups)
        batches = max(1, round(tries / self.method.tries_per_imitation / size))
        return kept, self.memory.recall(batches * size)

    def _set_values(self, turns: Sequence[Turn]) -> None:
        for turn, values in zip(turns, self.trainer.values(replies_of(turns)), strict=True):
            turn.critic = CriticEstimate(values)

    def _rescore_at_one(self, turns: Sequence[Turn]) -> None:
        """Rescores some replies at temperature 1, as greedy ones are.

        A gradient grows as 1 / temperature, so that is done for a client's cold replies. Weights without logits can
        score at no other temperature, so there it is done for all.
        """
        if self.trainer.weights.has_logits:
            coldest = min(MIN_TEMPERATURE, self._sampling.temperature)
            chosen = [turn for turn in turns if 0 < turn.completion.temperature < coldest]
        else:
            chosen = [turn for turn in turns if turn.completion.temperature != 1]
        if not chosen:
            return
        for turn in chosen:
            turn.completion = replace(turn.completion, temperature=0)
        for turn, logprobs in zip(chosen, reply_logprobs(self.trainer.weights, replies_of(chosen)), strict=True):
            turn.completion = replace(turn.completion, logprobs=logprobs)

    def _prepare_rehearsal(self, turns: Sequence[Turn]) -> PreparedBatch:
        chosen = [[(turn, Sample(turn.prompt, turn.completion))] for turn in turns]
        updates = math.ceil(len(turns) / REHEARSED_PER_UPDATE)
        return PreparedBatch(cut_into_minibatches(chosen, updates, _tokens(turns), rehearsal=True), {})

    def _choose(self, turns: Sequence[Turn], version: int, cases: Counter[str]) -> EpisodeSamples:
        """The samples of one episode's turns that add to the loss."""
        method = self.method
        tokens = _tokens(turns)
        samples = []
        idle = []
        for turn in turns:
            rewarded, taught = learning_signals(turn.advantage, turn.hint, method)
            teacher_prompt = self._teacher_prompt(turn) if taught else None
            cases[SIGNAL_CASES[rewarded, teacher_prompt is not None]] += 1
            sample = Sample(
                turn.prompt,
                turn.completion,
                turn.advantage or 0.0,
                teacher_prompt,
                _is_fresh(turn, version),
                weight=1 / tokens if method.average is Average.episode else 1.0,
                episode_tokens=tokens,
                token_advantages=tuple(turn.critic.advantages),
                value_targets=tuple(turn.critic.targets),
            )
            samples.append((turn, sample))
            has_other_term = turn.demonstrated or turn.critic.targets or method.entropy_weight or method.kl_weight
            if not (rewarded or teacher_prompt or has_other_term):
                idle.append(turn)
        if method.ratio is Ratio.token or len(idle) == len(turns):  # an episode's own ratio needs all its turns
            for turn in idle:
                turn.skipped = "no_signal"
        return [(turn, sample) for turn, sample in samples if turn.skipped is None]

    def _teacher_prompt(self, turn: Turn) -> Prompt | None:
        """The prompt with the turn's hint, if any. None if the teacher's context has no room for it."""
        prompt = turn.prompt
        messages = turn.teacher_messages or turn.messages
        if turn.hint or turn.teacher_messages:
            if turn.hint:
                messages = with_hint(messages, self.method.hint_label + turn.hint)
            template = self.template.with_arguments(turn.client.template_args)
            prompt = template.prompt(messages, turn.prefill, tools=turn.tools, direct=bool(turn.completion.allowed))
        return prompt if len(prompt.ids) + len(turn.completion.ids) <= self.trainer.teacher_context else None


def _imitated(episodes: Sequence[Sequence[Turn]], divisor: float) -> list[EpisodeSamples]:
    """Their part of the loss is the mean over their own tokens, whatever the rest of the batch is divided by."""
    tokens = sum(map(_tokens, episodes))

    def sample(turn: Turn) -> Sample:
        return Sample(turn.prompt, turn.completion, weight=divisor / tokens, imitated=True)

    return [[(turn, sample(turn)) for turn in turns] for turns in episodes]


def _tokens(turns: Sequence[Turn]) -> int:
    return sum(len(turn.completion.ids) for turn in turns)


def _is_fresh(turn: Turn, version: int) -> bool:
    return not turn.demonstrated and turn.completion.version == version
