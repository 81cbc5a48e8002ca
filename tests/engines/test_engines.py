"""What every engine must do, checked on the embedded one and on real vLLM."""

import math
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace

import httpx
import psutil
import pytest
import torch
import transformers
from peft.helpers import rescale_adapter_scale

import tiny
from chatting import eventually
from claw.config.checks import locate
from claw.config.compose import compose
from claw.config.schema import SamplingConfig
from claw.engines.altered import EXPLORER_STRENGTH
from claw.engines.engine import BASE, EXPLORER, TRIAL, Request
from claw.engines.policy import Call, Policy
from claw.engines.publisher import Publisher
from claw.errors import ClawError
from claw.model.loading.load import load_template
from claw.records import Prompt
from claw.runtime.placement import ThisMachine

HELLO = [{"role": "user", "content": "hello"}]
PROBE = (5, 6, 7, 8, 9, 10)


class Rig:
    def __init__(self, folder, engine, tuning="lora"):
        self.folder, self.tuning = folder, tuning
        self.path = tiny.make_model(
            folder / "model", head_dim=64
        )  # the head size that vLLM's CPU kernels are built for
        self.settings = ["hardware=cpu", f"engine={engine}", f"model.path={self.path}", "model.context_tokens=512"]
        config = compose([*self.settings, f"model.tuning={tuning}"])
        self.network = tiny.network_of(self.path, context_tokens=512, tuning=config.model.tuning)
        self.template = load_template(config.model)
        self.engine = locate(config.engine._target_)(config, self.network, ThisMachine(folder))
        self.policy = Policy(self.engine, self.template, 512)

    def serve(self, version):
        self.engine.publish(version)
        self.engine.serve(version)

    def assert_ratio_is_one(self, *replies):
        stock = tiny.stock_copy(self.network, self.path, self.folder / "stock")
        for prompt_ids, completion in replies:
            assert completion.logprobs == pytest.approx(
                tiny.stock_sampled(stock, prompt_ids, completion).tolist(), abs=2e-4
            )


KINDS = ["transformers lora", "transformers full"]
KINDS += [pytest.param(f"vllm {tuning}", marks=pytest.mark.vllm) for tuning in ("lora", "full")]


@pytest.fixture(scope="module", params=KINDS)
def started_rig(request, tmp_path_factory):
    if "vllm" in request.param:
        request.getfixturevalue("vllm_on_path")
    rig = Rig(tmp_path_factory.mktemp("rig"), *request.param.split())
    with closing(rig.engine):
        yield rig


@pytest.fixture
def rig(started_rig):
    started_rig.serve(1)
    return started_rig


def skipping(monkeypatch, rig, route):
    """vLLM is never sent this route, and the engine hears that it went well."""
    service = rig.engine._replicas[0].service
    post = service.post_once
    monkeypatch.setattr(
        service, "post_once", lambda to, *a, **k: httpx.Response(200) if to == route else post(to, *a, **k)
    )


@pytest.mark.parametrize("temperature", [0, 0.6, 1, 1.3])
@pytest.mark.parametrize("allowed", [None, (4, 9, 30)])
def test_sampler_and_learner_use_one_distribution(rig, temperature, allowed):
    requests = [Request(Prompt((5, 6, 7 + seed % 2)), temperature, 6, seed, allowed=allowed) for seed in range(4)]
    completions = rig.engine.generate(requests)
    assert [(len(c.ids), c.stop_reason, c.version) for c in completions] == [(6, "length", 1)] * 4
    assert (completions[0].ids == completions[2].ids and completions[1].ids == completions[3].ids) == (temperature == 0)
    rig.assert_ratio_is_one(*((r.prompt.ids, c) for r, c in zip(requests, completions, strict=True)))


def test_tokens_are_drawn_as_often_as_their_logprobs_say(rig):
    completions = rig.engine.generate(
        [Request(Prompt((5, 6)), 0.7, 1, seed, allowed=(4, 9, 30)) for seed in range(400)]
    )
    counts = Counter(completion.ids for completion in completions)
    for completion in completions:
        assert counts[completion.ids] / 400 == pytest.approx(torch.tensor(completion.logprobs).exp().item(), abs=0.08)


def test_more_prompt_tokens_than_one_batch_holds(rig):
    requests = [Request(Prompt((seed, *range(2, 200))), 1.0, 2, seed) for seed in range(12)]
    rig.assert_ratio_is_one(*zip([r.prompt.ids for r in requests], rig.engine.generate(requests), strict=True))


def test_a_sampled_end_token_is_kept_with_its_logprob(rig):
    requests = [Request(Prompt((5, 6)), 1.0, 40, seed, stop_ids=(0,), allowed=tuple(range(8))) for seed in range(8)]
    stopped = [completion for completion in rig.engine.generate(requests) if completion.stop_reason == "stop"]
    assert stopped
    assert all(completion.ids.index(0) == len(completion.ids) - 1 for completion in stopped)
    rig.assert_ratio_is_one(*(((5, 6), completion) for completion in stopped))


def test_a_rare_end_token_has_a_ratio_of_one_in_the_learner(rig):
    requests = [Request(Prompt((5, 6)), 2.0, 40, seed, stop_ids=(0,), allowed=tuple(range(100))) for seed in range(24)]
    rare = [c for c in rig.engine.generate(requests) if c.stop_reason == "stop" and c.logprobs[-1] < math.log(0.02)]
    assert rig.network.sampled_logprobs([(Prompt((5, 6)), rare[0])]).tolist() == pytest.approx(
        rare[0].logprobs, abs=2e-4
    )


def one_prompt_on_two_versions(rig):
    request = Request(Prompt(tuple(range(2, 302))), 1.0, 3, seed=0)
    (before,) = rig.engine.generate([request])
    tiny.disturb(rig.network, seed=2)
    rig.serve(2)
    (after,) = rig.engine.generate([request])
    assert after.version == 2
    return request.prompt.ids, before, after


def test_a_new_version_does_not_use_the_old_ones_cache(rig):
    prompt, before, after = one_prompt_on_two_versions(rig)
    assert after.logprobs != pytest.approx(before.logprobs, abs=1e-2)
    rig.assert_ratio_is_one((prompt, after))


def test_the_explorer_has_a_faded_adapter_and_leaves_the_served_one_alone(rig):
    if rig.tuning == "full":
        pytest.skip("there is no adapter")
    rig.engine.publish(EXPLORER)
    request = Request(Prompt(PROBE), 1.0, 4, seed=0)
    served, faded = rig.engine.generate([request, replace(request, version=EXPLORER)])
    rig.assert_ratio_is_one((PROBE, served))
    stock = tiny.stock_copy(rig.network, rig.path, rig.folder / "stock")
    with rescale_adapter_scale(stock, EXPLORER_STRENGTH):
        assert faded.logprobs == pytest.approx(tiny.stock_sampled(stock, PROBE, faded).tolist(), abs=2e-4)
    assert faded.logprobs != pytest.approx(tiny.stock_sampled(stock, PROBE, faded).tolist(), abs=2e-3)


def test_whole_weights_would_meet_a_stale_cache_without_its_reset(rig, monkeypatch):
    if rig.engine.keeps_versions:
        pytest.skip("each version has a cache of its own")
    skipping(monkeypatch, rig, "/reset_prefix_cache")
    prompt, _, after = one_prompt_on_two_versions(rig)
    with pytest.raises(AssertionError):
        rig.assert_ratio_is_one((prompt, after))


def test_only_the_run_can_command_its_vllm(rig):
    if not hasattr(rig.engine, "_replicas"):
        pytest.skip("the embedded engine has no server")
    service = rig.engine._replicas[0].service
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        for route in ("/pause", "/collective_rpc", "/tokenize", "/invocations", "/v1/load_lora_adapter"):
            assert httpx.post(service.url + route, json={}, headers=headers).status_code == 401
    assert httpx.post(service.url + "/tokenize", json={"prompt": "a"}, headers=service.headers).status_code == 200
    assert [httpx.get(service.url + route).status_code for route in ("/health", "/metrics")] == [200, 200]


def test_a_server_that_is_attached_by_url_gets_its_key(rig, monkeypatch, tmp_path):
    if not hasattr(rig.engine, "_replicas"):
        pytest.skip("the embedded engine has no server")
    service = rig.engine._replicas[0].service
    config = compose([*rig.settings, f"engine.url={service.url}", f"model.tuning={rig.tuning}"])
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with pytest.raises(ClawError, match="Set VLLM_API_KEY"):
        type(rig.engine)(config, rig.network, ThisMachine(tmp_path))
    monkeypatch.setenv("VLLM_API_KEY", service.headers["Authorization"].split()[1])
    with closing(type(rig.engine)(config, rig.network, ThisMachine(tmp_path))) as attached:
        assert len(attached.generate([Request(Prompt((5, 6)), 1.0, 3, 0)])[0].ids) == 3


def test_choices_that_share_tokens_or_contain_each_other(rig):
    choices = ("left", "left or right", "left or up", "down")
    turns = rig.policy.reply(
        [Call(HELLO, seed, "I move ", choices) for seed in range(128)], SamplingConfig(temperature=2)
    )
    assert {turn.reply for turn in turns} == {f"I move {choice}" for choice in choices}
    assert {len(turn.completion.ids) for turn in turns} == {1, 2, 3}
    chances = {turn.reply: torch.tensor(turn.completion.logprobs).sum().exp() for turn in turns}
    assert sum(chances.values()) == pytest.approx(1, abs=1e-4)
    assert rig.template.tokenizer.decode(turns[0].prompt.ids).endswith("assistant\nI move")
    rig.assert_ratio_is_one(*((turn.prompt.ids, turn.completion) for turn in turns[:8]))


def test_a_reply_is_cut_to_the_context_and_a_prompt_beyond_it_fails_alone(rig):
    calls = [Call([{"role": "user", "content": "z" * length}], 0) for length in (495, 600)]
    fits, overflows = rig.policy.reply(calls, SamplingConfig(max_tokens=64, ignore_eos=True))
    assert len(fits.prompt.ids) + len(fits.completion.ids) == 512
    assert overflows.cause == "context_overflow"


def test_an_engine_that_keeps_its_old_weights_stops_the_run(rig, monkeypatch):
    publisher = Publisher(rig.engine, rig.network, PROBE)
    for version in (6, 7):
        tiny.disturb(rig.network, 0.01, seed=version)
        publisher.publish(version)
    generate = rig.engine.generate
    if rig.engine.keeps_versions:
        monkeypatch.setattr(rig.engine, "generate", lambda asked: generate([replace(r, version=7) for r in asked]))
    else:
        skipping(monkeypatch, rig, "/collective_rpc")
    tiny.disturb(rig.network, 0.01, seed=8)
    with pytest.raises(ClawError, match=r"version 8.*version 7"):
        publisher.publish(8)


def test_an_engine_that_ignores_new_weights_fails_its_trial(rig, monkeypatch):
    generate = rig.engine.generate
    if rig.engine.keeps_versions:
        monkeypatch.setattr(rig.engine, "generate", lambda asked: generate([replace(r, version=1) for r in asked]))
    else:
        skipping(monkeypatch, rig, "/collective_rpc")
    with pytest.raises(ClawError, match="ignores new weights"):
        Publisher(rig.engine, rig.network, PROBE).publish(2)


def test_no_reply_comes_from_a_trial(rig):
    rig.engine.publish(TRIAL)
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(rig.engine.generate, [Request(Prompt((5, 6)), 1.0, 4, 0)])
        rig.engine.generate([Request(Prompt((5, 6)), 1.0, 40, 0, version=TRIAL, replica=0)])
        rig.engine.publish(2)
    rig.assert_ratio_is_one(((5, 6), reply.result()[0]))


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_more_allowed_ids_than_vllm_takes_at_once(rig, monkeypatch, temperature):
    monkeypatch.setattr("claw.engines.vllm.allowed.MAX_ALLOWED", 10)
    requests = [Request(Prompt((5, 6)), temperature, 1, seed, allowed=tuple(range(200))) for seed in range(2)]
    rig.assert_ratio_is_one(*(((5, 6), completion) for completion in rig.engine.generate(requests)))


def test_limits_on_the_embedded_engine_change_no_reply(tmp_path):
    rig = Rig(tmp_path, "transformers")
    requests = [Request(Prompt((5, 6, seed)), 1.0, 2 + seed, seed) for seed in range(12)]
    rig.serve(1)
    roomy = rig.engine.generate(requests)
    config = compose(rig.settings)
    config.engine = replace(config.engine, max_parallel_replies=3, cache_tokens=20)
    rig.engine = type(rig.engine)(config, rig.network)
    rig.serve(1)
    cramped = rig.engine.generate(requests)
    assert [completion.ids for completion in cramped] == [completion.ids for completion in roomy]
    rig.assert_ratio_is_one(*((r.prompt.ids, c) for r, c in zip(requests, cramped, strict=True)))


def test_a_cache_full_of_old_replies_does_not_narrow_the_batch(tmp_path, monkeypatch):
    rig = Rig(tmp_path, "transformers")
    config = compose(rig.settings)
    config.engine = replace(config.engine, cache_tokens=80)
    engine, widths = type(rig.engine)(config, rig.network), []
    advance = engine._advance
    monkeypatch.setattr(engine, "_advance", lambda version, some: widths.append(len(some)) or advance(version, some))
    engine.generate([Request(Prompt((seed,)), 1.0, 9, seed) for seed in range(5, 29)])
    assert widths == [8] * 27


def test_callers_in_many_threads_get_the_replies_that_they_would_get_alone(rig):
    requests = [Request(Prompt((5, 6, seed)), 1.0, 2 + seed, seed) for seed in range(16)]
    with ThreadPoolExecutor(16) as threads:
        together = list(threads.map(lambda request: rig.engine.generate([request])[0], requests))
    assert [completion.ids for completion in together] == [c.ids for c in rig.engine.generate(requests)]


def test_a_reply_under_way_keeps_its_version_while_the_learner_moves_on(rig):
    started, go_on = threading.Event(), threading.Event()
    before = tiny.stock_copy(rig.network, rig.path, rig.folder / "before")
    request = Request(Prompt((5, 6)), 1.0, 8, 0, listener=lambda _: started.set() or not go_on.wait(60))
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(rig.engine.generate, [request])
        assert started.wait(60)
        tiny.disturb(rig.network, seed=3)
        swapped = threads.submit(rig.serve, 2)
        eventually(lambda: swapped.done() or getattr(rig.engine, "_swapping", False))
        go_on.set()
    swapped.result()
    (completion,) = reply.result()
    assert (completion.version, len(completion.ids)) == (1, 8)
    assert completion.logprobs == pytest.approx(tiny.stock_sampled(before, (5, 6), completion).tolist(), abs=2e-4)


def test_a_listener_hears_the_base_models_likeliest_tokens_and_can_end_the_reply(rig):
    if not rig.engine.keeps_versions:
        pytest.skip("it holds one model")
    heard = []
    request = Request(
        Prompt((5, 6)), 0.7, 50, 0, version=BASE, alternatives=3, listener=lambda t: heard.append(t) or len(heard) == 4
    )
    (completion,) = rig.engine.generate([request])
    assert tuple(token.id for token in heard) == completion.ids
    stock = transformers.AutoModelForCausalLM.from_pretrained(rig.path)
    expected = tiny.stock_logprobs(stock, (5, 6), completion).topk(3)
    assert [[id_ for id_, _ in token.alternatives] for token in heard] == expected.indices.tolist()
    assert [p for token in heard for _, p in token.alternatives] == pytest.approx(
        expected.values.flatten().tolist(), abs=2e-4
    )


def test_top_k_and_top_p_leave_only_the_likeliest(rig):
    heard = []
    rig.engine.generate([Request(Prompt((5, 6)), 1.0, 1, 0, alternatives=2, listener=heard.append)])
    (first, chance), (second, _) = heard[0].alternatives
    for limit in ({"top_k": 2}, {"top_p": torch.tensor(chance).exp().item() + 1e-4}):
        completions = rig.engine.generate([Request(Prompt((5, 6)), 1.0, 1, seed, **limit) for seed in range(40)])
        assert {completion.ids[0] for completion in completions} == {first, second}


def test_a_reply_goes_on_from_where_it_was_when_its_server_is_killed(rig):
    if not hasattr(rig.engine, "_replicas") or rig.engine.keeps_versions:
        pytest.skip("it has no server, or is killed in the test on Ray")
    heard, server = [], rig.engine._replicas[0].service.process
    victims = psutil.Process(server.process.pid).children(recursive=True)

    def listener(token):
        heard.append(token.id)
        for process in victims if len(heard) == 3 else ():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    (completion,) = rig.engine.generate([Request(Prompt((5, 6)), 1.0, 500, 0, listener=listener)])
    assert rig.engine._replicas[0].service.process is not server
    assert (completion.ids, len(heard)) == (tuple(heard), 500)
    rig.assert_ratio_is_one(((5, 6), completion))


def test_a_choice_of_several_tokens_comes_from_one_version(rig, monkeypatch):
    if not rig.engine.keeps_versions:
        pytest.skip("it holds one model")
    generate, versions = rig.engine.generate, []

    def publishing_once(requests):
        completions = generate(requests)
        versions.append(completions[0].version)
        if len(versions) == 1:
            tiny.disturb(rig.network, seed=11)
            rig.serve(77)
        return completions

    monkeypatch.setattr(rig.engine, "generate", publishing_once)
    call = Call([{"role": "user", "content": "Go."}], 0, choices=("a 1", "a 2", "b 1", "b 2"))
    (turn,) = rig.policy.reply([call], SamplingConfig())
    assert (versions[0] != 77, turn.completion.version, len(turn.completion.ids) > 1) == (True, 77, True)
    rig.assert_ratio_is_one((turn.prompt.ids, turn.completion))
