"""Sampling while the learner steps."""

import json
import sys

import pytest

import toys
from chatting import eventually
from claw.records import episodes_of, turns_of
from claw.results.folder import RunFolder

SEEN = "eval.split=train", "eval.held_out_share=0"


def advance(loop, step):
    """One step of the loop, without the update."""
    groups = loop.source.collect(step)
    loop.publisher.publish(step)
    loop.publisher.serve(step)
    loop.source.end_step(step)
    return groups


@pytest.fixture
def ahead(open_loop):
    def start(*more):
        loop = open_loop("steps=99", *SEEN, *more)
        loop.publisher.publish(0)
        loop.publisher.serve(0)
        return loop

    return start


@pytest.mark.slow
def test_no_trained_turn_is_older_than_the_bound_and_the_lag_is_logged(train):
    folder = RunFolder(train("train.max_lag=2", "steps=8"))
    lags = [
        row["step"] - 1 - row["policy_version"]
        for row in folder.episodes()
        if row["kind"] == "train" and row["turns"][0]["skipped"] is None
    ]
    assert 0 < max(lags) == max(row["rollout/max_lag"] for row in folder.metrics()[1:]) <= 2
    for row in folder.metrics()[1:]:
        assert min(row["time/sampler_idle"], row["time/learner_idle"]) >= 0
        assert row["turns/received"] == sum(
            v for k, v in row.items() if k.startswith(("turns/trained", "turns/skipped"))
        )
    assert RunFolder(train("train.max_lag=2", "steps=9")).summary()["step"] == 9


def test_it_plays_no_further_ahead_than_the_lag_allows(ahead):
    loop = ahead(*toys.playing("Straggler"), "train.max_lag=1")
    loop.source.collect(1)
    waiting = loop.source._prefetcher
    eventually(lambda: waiting._finished.qsize() == 3 and not waiting._playing)
    assert not waiting._slots.acquire(blocking=False)


def test_a_straggler_holds_nobody_up_and_is_dropped_when_it_is_too_old(ahead):
    loop = ahead(*toys.playing("Straggler"), "train.max_lag=1")
    toys.Straggler.held.release()
    early = [group for step in range(1, 5) for group in advance(loop, step)]
    assert len(early) >= 12
    toys.Straggler.gate.set()
    eventually(lambda: not loop.source._prefetcher._playing)
    late = [turn for step in (5, 6) for turn in turns_of(advance(loop, step)) if turn.completion.version == 0]
    assert {turn.skipped for turn in late} == {"too_old"}


@pytest.mark.slow
@pytest.mark.parametrize("fault", [toys.playing("Constant"), ("reward=function", "reward.function=math.sqrt")])
def test_flat_and_failed_groups_give_their_places_up(ahead, fault):
    loop = ahead("train.max_lag=1", *fault)
    for step in (1, 2):  # each sees twice as many groups as there are places
        assert len(list(episodes_of(advance(loop, step)))) == 4 * 3 * 3


@pytest.mark.slow
def test_agent_programs_run_ahead_too(arguments, claw, tmp_path):
    (tmp_path / "tasks.jsonl").write_text("".join(json.dumps({"n": n}) + "\n" for n in range(20)))
    (tmp_path / "agent.py").write_text(
        "import json, os, urllib.request as u\n"
        "body = json.dumps({'messages': [{'role': 'user', 'content': input()}], 'max_tokens': 4}).encode()\n"
        "key = {'Authorization': 'Bearer ' + os.environ['OPENAI_API_KEY']}\n"
        "reply = json.load(u.urlopen(u.Request(os.environ['OPENAI_BASE_URL'] + '/chat/completions', body, key)))\n"
        "print(sum(reply['choices'][0]['message']['content'].encode()))\n"
    )
    command = f"env.command={sys.executable} agent.py"
    claw("run", *arguments, "env=agent", command, "env.tasks=tasks.jsonl", "train.max_lag=1", "steps=4", "eval.every=2")
    assert max(row["rollout/max_lag"] for row in RunFolder(tmp_path / "run").metrics()[1:]) == 1
