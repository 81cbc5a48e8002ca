"""What claw sends to Tinker, against the local trainer. Stock PEFT stands in for the service."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from flask import Flask
from hypothesis import given
from hypothesis import strategies as st

import tiny
from claw.config.compose import compose
from claw.errors import ClawError
from claw.learn.batch import Batch, Sample
from claw.learn.trainer import LocalTrainer
from claw.model.network import reply_logprobs
from claw.records import Prompt
from claw.tinker.download import fetch_files
from claw.tinker.packing import Packed
from claw.tinker.trainer import TinkerTrainer
from claw.tinker.weights import TinkerWeights
from tiny import reply

# Three turns of one episode, the first of them twice, and another episode.
REPLIES = [
    reply((2, 3, 4), (5, 6)),
    reply((2, 3, 4, 5, 6, 7), (8, 9, 10)),
    reply((2, 3, 4, 5, 6, 7, 8, 9, 10, 11), (12,)),
    reply((2, 3, 4), (5, 6)),
    reply((2, 3, 4), (7, 7, 7)),
]


class StockService:
    def __init__(self, stock):
        self.stock, self.passes = stock, []

    def base_sampler(self, name):
        return name

    def new_learner(self, model, seed):
        return "learner"

    def read(self, sampler, sequences):
        with self.stock.disable_adapter():
            return [self.scores(ids).tolist() for ids in sequences]

    def forward(self, learner, sequences):
        self.passes += [("forward", len(sequences))] * bool(sequences)
        return [self.scores(ids).tolist() for ids in sequences]

    def backward(self, learner, sequences, loss, inputs):
        self.passes.append(("backward", len(sequences)))
        for ids, given_ in zip(sequences, inputs, strict=True):
            scores, row = self.scores(ids), SimpleNamespace(**{k: torch.tensor(v) for k, v in given_.items()})
            gain = row.weights * scores if loss == "cross_entropy" else row.advantages * (scores - row.logprobs).exp()
            (-gain.sum()).backward()
        return [self.scores(ids).tolist() for ids in sequences]

    def scores(self, ids):
        return tiny.stock_sampled(self.stock, *reply(ids[:1], ids[1:]))


@pytest.mark.slow
@pytest.mark.parametrize("fresh", [True, False])
@pytest.mark.parametrize(
    "method", ["rl", "opd", "combine", "sft", "grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "gigpo"]
)
def test_loss_and_gradient_are_the_local_trainers(model_path, tmp_path, monkeypatch, method, fresh):
    config = compose(["hardware=tinker", f"model.path={model_path}", f"method={method}"])
    network, rng = tiny.network_of(model_path), random.Random(0)
    service = StockService(tiny.stock_copy(network, model_path, tmp_path))
    monkeypatch.setattr("claw.tinker.weights.TinkerService", lambda *_: service)
    samples = []
    for (prompt, completion), scores in zip(REPLIES, reply_logprobs(network, REPLIES), strict=True):
        drawn = scores if fresh else tuple(score + rng.uniform(-0.6, 0.6) for score in scores)  # so that some clip
        hinted = Prompt((20, 21, *prompt.ids)) if config.method.opd_weight and len(samples) != 1 else None
        sample = Sample(prompt, replace(completion, logprobs=drawn), rng.uniform(-1, 1), hinted, fresh, rng.random())
        samples.append(replace(sample, episode_tokens=6, episode_log_ratio=0 if fresh else rng.uniform(-1e-3, 1e-3)))
    batch = Batch(samples, divisor=7, learn=True)

    expected = LocalTrainer(network, config.method, config.train).backward(batch)
    found = TinkerTrainer(config, TinkerWeights(config, None)).backward(batch)
    assert (found.loss, found.gap) == pytest.approx((expected.loss, expected.gap), abs=1e-4)
    assert found.pulls == [pulls and pytest.approx(pulls, abs=1e-4) for pulls in expected.pulls]
    tiny.assert_same_gradient(tiny.take_gradient(service.stock), tiny.take_gradient(network.model))
    assert service.passes == [("forward", 2)] * (not fresh and method != "sft") + [("backward", 2)]


IDS = st.lists(st.integers(2, 3), min_size=1, max_size=4).map(tuple)


@given(st.lists(st.builds(reply, IDS, IDS), max_size=8))
def test_each_id_is_found_after_its_own_prefix_and_no_sequence_is_sent_inside_another(replies):
    packed = Packed(replies)
    prefixes = [[ids[:end] for end in range(2, len(ids) + 1)] for ids in packed.sequences]
    assert packed.gather(prefixes) == [p.ids + c.ids[: at + 1] for p, c in replies for at in range(len(c.ids))]
    assert all(sum(other[: len(ids)] == ids for other in packed.sequences) == 1 for ids in packed.sequences)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "remedy"),
    [
        ("method=ppo", "critic"),
        ("model.tuning=full", "model.tuning=lora"),
        ("model.lora_alpha=8", "lora_alpha=32"),
        ("model.lora_layers=[q_proj]", "lora_layers"),
        ("train.optimizer=muon", "adamw"),
        ("sampling.temperature=0.7", "temperature=1"),
        ("method.entropy_weight=0.1", "entropy_weight=0"),
        ("method.distillation=top_k", "sampled_token"),
        ("env=chat method.kl_estimator=exact", "k3"),
        ("+first_stage.steps=1", "first stage"),
        ("hardware.learners=2", "hardware.learners"),
        ("engine=vllm", "go together"),
    ],
)
def test_what_tinker_cannot_do_is_refused_with_the_config(setting, remedy):
    with pytest.raises(ClawError, match=remedy):
        compose(["hardware=tinker", *setting.split()])


@pytest.mark.parametrize("env", ["sokoban", "frozenlake", "bandit", "chat", "vagen_sokoban", "sql", "terminal"])
def test_the_built_in_environments_have_defaults_that_it_can_do(env):
    config = compose(["hardware=tinker", f"env={env}"])
    assert (config.model.path, bool(config.env.option("choices"))) == ("Qwen/Qwen3-8B", False)


def test_an_adapters_files_are_fetched_one_by_one_into_its_folder(serving, tmp_path):
    app = Flask(__name__)
    app.get("/<int:number>")(lambda number: f"file {number}")
    url = serving(app)
    fetch_files({"../adapter_config.json": f"{url}/1", "hf/adapter_model.safetensors": f"{url}/2"}, tmp_path / "a")
    assert [file.read_text() for file in sorted((tmp_path / "a").iterdir())] == ["file 1", "file 2"]
    with pytest.raises(ClawError, match="sent no adapter_model"):
        fetch_files({"other": f"{url}/1"}, tmp_path / "b")
    with pytest.raises(ClawError, match="download failed") as raised:
        fetch_files({"other": f"{url}/gone?signature=secret"}, tmp_path / "c")
    assert "secret" not in str(raised.value)
