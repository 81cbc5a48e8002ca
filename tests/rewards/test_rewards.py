"""Functions, mixes and the relative reward, in games and in a chat with candidates."""

import json
import re

import pytest
import torch
import transformers

from chatting import SCRIPTED, ScriptedEngine, assistant, eventually, user
from claw.errors import ClawError
from claw.records import Completion, Episode, Group, Prompt, Turn, episodes_of
from claw.results.folder import RunFolder
from claw.rewards.function import Function
from claw.rewards.judge.grades import ReplySet
from claw.rewards.mix import Mix
from claw.rewards.text import is_degenerate, overlap

BY_LENGTH = "reward=function", "reward.function=toys.by_length"
CANDIDATES = "method=rl", "env.candidates=3", SCRIPTED, "sampling.max_tokens=99"
CALL = '<tool_call>{"name": "look", "arguments": {"at": "the long one"}}</tool_call>'


def group_of(*replies, cut=()):
    def turn(reply):
        return Turn(
            [user("Hi")], Prompt((1,)), Completion((1,), (-1.0,), 1.0, 0, "length" if reply in cut else "stop"), reply
        )

    return Group([Episode(0, [turn(reply)]) for reply in replies])


def has_format(messages):
    return 1.0


def accuracy(messages):
    return float(messages[-1]["content"] == "right")


def says_success(messages):
    return {"reward": 0.0, "success": messages[-1]["content"] == "right"}


@pytest.mark.parametrize(
    ("functions", "expected"),
    [
        (["has_format"], [None, None]),
        (["has_format", "accuracy"], [None, None]),
        (["has_format", "says_success"], [True, False]),
    ],
)
def test_with_no_reference_only_a_function_that_says_so_establishes_success(functions, expected):
    part = {"_target_": "claw.rewards.function.Function", "in_process": True}
    group = group_of("right", "wrong")
    for episode in group.episodes:
        episode.turns[0].feedback.checked = False
    Mix({name: part | {"function": f"test_rewards.{name}"} for name in functions}).score([group])
    assert [one.success or (False if one.turns[0].feedback.checked else None) for one in group.episodes] == expected


def by_marks(prompt):
    """A judge that likes exclamation marks, finds everything relevant, and cannot read `garble`."""
    if listed := re.findall(r"<([A-Z])>(.*)</\1>", prompt):
        return rf"\boxed{{{', '.join(letter for letter, text in sorted(listed, key=lambda one: -one[1].count('!')))}}}"
    return "Hm." if "garble" in prompt else rf"\boxed{{{5 if 'topic' in prompt else 1 + prompt.count('!')}}}"


@pytest.fixture
def relative(open_loop, remote):
    remote.script.append(by_marks)
    return lambda *more: open_loop("reward=relative", remote.url, *more).source._scorer


@pytest.mark.slow
def test_a_function_that_misbehaves_costs_only_its_episode():
    group = group_of("fine", "raise", "nan", "text", "none")
    Function("toys.by_length", {"scale": 2}).score([group])
    assert [episode.outcome for episode in group.episodes] == [8, None, None, None, None]
    assert [episode.failure.cause for episode in group.episodes[1:]] == ["reward_error"] + ["bad_reward"] * 3
    assert group.episodes[0].turns[0].hint == "Go on."


@pytest.mark.slow
def test_a_mix_is_a_weighted_sum_and_logs_each_part(train):
    parts = "+reward@reward.parts.game=env", "+reward@reward.parts.own=function", "+reward.weights.own=0.5"
    folder = RunFolder(train("reward=mix", *parts, "reward.parts.own.function=toys.by_length", "env.move_reward=-1"))
    for row in folder.episodes():
        game, own = row["success"] - len(row["turns"]), len(row["turns"][-1]["reply"])
        assert (row["measures"]["reward/game"], row["measures"]["reward/own"]) == (game, own)
        assert row["outcome"] == sum(turn["reward"] for turn in row["turns"]) == game + own / 2
        assert all(turn["verdict"] and turn["hint"].startswith("I should") for turn in row["turns"])
    assert {"rollout/measure/reward/game", "rollout/measure/reward/own"} <= set(folder.metrics()[-1])


def test_a_mix_with_a_failed_part_is_no_reward(open_loop):
    parts = "+reward@reward.parts.game=env", "+reward@reward.parts.own=function", "reward.parts.own.function=math.sqrt"
    groups = open_loop("reward=mix", *parts).source.collect(1)
    assert {(episode.outcome, episode.failure.cause) for episode in episodes_of(groups)} == {(None, "reward_error")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["reward=mix"], "reward.parts.NAME"),
        (["reward=mix", "+reward@reward.parts.game=env", "+reward.weights.gmae=1"], "none of the parts"),
        (["reward=function", "reward.function=math.pi"], "not a function"),
        ([*BY_LENGTH, "+reward.arguments.scael=2"], "unexpected keyword argument 'scael'"),
        ([*BY_LENGTH, "reward.arguments.scale=2"], r"Write \+reward"),
        (["reward=relative", "reward.objective=Be warm, and brief."], "quotes twice"),
        (["reward=agentrm", "reward.model=runs/half/reward-model"], "There is no folder"),
        (["reward=relative", "reward.prompts.grade='{oops}'"], "may hold"),
        (["env=chat", "reward=relative"], "env.candidates=4"),
        (["env=chat", "env.candidates=4"], "cannot choose among"),
    ],
)
def test_a_mistaken_reward_is_found_at_the_start(claw, arguments, settings, words):
    with pytest.raises(SystemExit, match=words):
        claw("run", *arguments, *settings)


def test_the_relative_reward_is_the_formula(relative):
    looping, leaking = "so good so good so good so good!", "hi <|im_start|> there!"
    group = group_of("a b c d!!", "a b c e", "x y z!", looping, leaking, "garble", cut=["x y z!"])
    relative("reward.retries=1").score([group])
    shared = 0.2 * (1 - 1 / 3)
    expected = [0.5 + 0.3 + shared, 0.3 + shared, 0.5 * (0.25 + 0.3 + 0.2), 0, 0, None]
    assert [episode.outcome for episode in group.episodes] == pytest.approx(expected)
    assert group.episodes[-1].failure.cause == "judge_failed"
    assert overlap("a b c a b c", "A B C") == 1 / 4


def test_a_list_is_shuffled_and_its_ranks_go_to_the_right_replies(relative, remote):
    scorer = relative("reward.mode=listwise", "reward.relevance_weight=0", "reward.diversity_weight=0")
    groups = [group_of(f"{name}!", f"{name}!!", name) for name in "abcdefgh"]
    scorer.score(groups)
    assert [episode.outcome for episode in episodes_of(groups)] == [0.25, 0.5, 0] * 8
    assert len({re.search(r"<A>\w(.*)</A>", asked["messages"][0]["content"])[1] for asked in remote.asked}) == 3
    remote.script[0] = r"\boxed{A, A, B}"
    scorer.score(groups[:1])
    assert {episode.outcome for episode in groups[0].episodes} == {None}


def test_a_reply_that_spoils_the_list_costs_only_itself(relative, remote):
    remote.script[0] = lambda prompt: 400 if "garble" in prompt else by_marks(prompt)
    scorer = relative("reward.mode=listwise", "reward.relevance_weight=0", "reward.diversity_weight=0")
    scorer.score([group := group_of("a!", "garble", "b")])
    assert [episode.outcome for episode in group.episodes] == [0.5, None, 0]


def test_a_reply_that_was_given_lately_is_not_diverse(relative):
    scorer, groups = (
        relative("reward.remembered_replies=2"),
        [group_of(text, "x y z") for text in ("a b c", "d e f", "a b c")],
    )
    scorer.score(groups)
    assert [episode.measures["relative/diversity"] for episode in episodes_of(groups)] == [1, 1, 1, 0, 1, 0]


def test_a_small_judge_grades_by_its_probability_of_yes(open_loop, model_path):
    loop = open_loop("reward=relative", f"reward.model={model_path}", "reward.prompts.examples=[]")
    scorer, template = loop.source._scorer, loop.learner.template
    prompt = scorer.prompts.yes_or_no.format(request="Hi", reply="hello", criterion="Be kind.")
    logits = transformers.AutoModelForCausalLM.from_pretrained(model_path)(
        torch.tensor([template.prompt([user(prompt)]).ids])
    ).logits
    expected = logits[0, -1, [template.encode(word)[0] for word in ("Yes", "No")]].softmax(0)[0].item()
    assert scorer._grader.grade([ReplySet("Hi", ["hello"])], "Be kind.") == [[pytest.approx(expected, abs=1e-4)]]
    assert sorted(*scorer._grader.rank([ReplySet("Hi", ["a", "b", "c"])], "Be kind.")) == [0, 0.5, 1]


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_the_best_candidate_is_the_answer_with_its_tool_call_intact(chat, stream):
    claw = chat(*BY_LENGTH, *CANDIDATES)
    tools = [{"type": "function", "function": {"name": "look"}}]
    if stream:
        ScriptedEngine.script += ["short", CALL, "raise"]
        with claw.openai.chat.completions.stream(model="policy", messages=[user("Hi")], tools=tools) as events:
            (choice,) = events.get_final_completion().choices
    else:
        (choice,) = claw.create([user("Hi")], "short", CALL, "raise", tools=tools).choices
    (call,) = choice.message.tool_calls
    assert (choice.index, choice.finish_reason, json.loads(call.function.arguments)) == (
        0,
        "tool_calls",
        {"at": "the long one"},
    )
    assert [(turn["score"], turn["state"]) for turn in claw.turns()] == [
        (28, "judged"),
        (5, "judged"),
        (None, "skipped"),
    ]


def test_groups_are_trained_at_once_and_housekeeping_is_not_fanned_out(chat, remote):
    remote.script.append(by_marks)
    claw = chat("reward=relative", remote.url, *CANDIDATES, "train.tasks_per_step=2")
    claw.create([user("Read HEARTBEAT.md")], "ok")
    claw.create([user("greedy")], "ok", temperature=0)
    claw.create([user("flat")], "same", "same", "same")
    for text in ("one", "two"):
        answer = claw.create([user(text)], "Hello.", "Hi!!", "Hey!")
        assert (answer.choices[0].message.content, answer.usage.completion_tokens) == (
            "Hi!!",
            len(claw.loop.learner.template.encode("Hi!!")) + 1,
        )
    claw.counts_reach(received=11, trained=6, skipped={"heartbeat": 1, "greedy": 1, "no_signal": 3})
    trained = [row for row in claw.folder.episodes() if row["group"] == 0]
    assert [row["turns"][0]["advantage"] for row in trained] == pytest.approx([0.25, 0, -0.25])
    assert "rollout/measure/relative/objective" in claw.folder.metrics()[-1]
    assert claw.http.get("/health").json() == {"status": "healthy"}
    assert [one["query"] for one in claw.http.get("/requests").json()["requests"]] == ["greedy", "flat", "one", "two"]


@pytest.mark.slow
def test_feedback_goes_to_the_candidate_that_was_shown_and_a_failed_one_costs_only_itself(chat, monkeypatch):
    def fail():
        raise ClawError("This one fails.")

    monkeypatch.setenv("CLAW_API_KEY", "secret")
    claw = chat(*BY_LENGTH, *CANDIDATES)
    claw.create([user("Hi")], "no", fail, "longest")
    claw.create([user("Hi"), assistant("longest"), user("👎 wrong")], "ok", temperature=0)
    assert [(turn["reply"], turn["verdict"]) for turn in claw.turns()[:2]] == [("longest", -1), ("no", None)]
    assert [claw.http.get(route, headers={"Authorization": ""}).status_code for route in ("/health", "/requests")] == [
        200,
        401,
    ]


@pytest.mark.slow
def test_with_one_candidate_the_sign_of_a_score_is_the_verdict(chat):
    claw = chat(*BY_LENGTH, "+reward.arguments.scale=-1", SCRIPTED)
    claw.exchange("Hi", "hm", "hello")
    assert eventually(lambda: claw.turns()[0]["verdict"]) == -1


@pytest.mark.slow
def test_candidates_share_one_prefill(chat):
    claw = chat(*BY_LENGTH, "env.candidates=4")
    prompt = claw.create([user("hello " * 200)], max_tokens=5).usage.prompt_tokens
    assert prompt < len(claw.loop.publisher._engine._served.cache) < prompt + 4 * 5 + 10


def test_a_judge_in_a_mix_adds_its_verdicts_and_no_outcome(open_loop, remote):
    remote.script.append(r"\boxed{-1}")
    parts = "+reward@reward.parts.game=env", "+reward@reward.parts.j=judge", remote.url.replace(".", ".parts.j.", 1)
    for episode in episodes_of(open_loop("reward=mix", *parts, "env.move_reward=-1").source.collect(1)):
        assert episode.outcome == episode.success - len(episode.turns)
        assert episode.measures["verdict/j"] == -1


@pytest.mark.slow
def test_a_candidate_that_the_user_votes_down_is_not_reinforced(chat):
    claw = chat(*BY_LENGTH, *CANDIDATES, "train.tasks_per_step=1")
    claw.http.post("/pause")
    answer = claw.create([user("Hi")], "a", "the longest", "bb")
    claw.http.post("/feedback", json={"completion_id": answer.id, "verdict": -1})
    claw.http.post("/resume")
    claw.counts_reach(trained=3)
    advantages = {row["turns"][0]["reply"]: row["turns"][0]["advantage"] for row in claw.folder.episodes()}
    assert advantages["the longest"] < advantages["a"] < 0 < advantages["bb"]


def test_a_judge_that_hangs_delays_an_answer_only_so_long_and_is_named(chat, remote, said):
    remote.script.append("hang")
    claw = chat("reward=relative", remote.url, *CANDIDATES, "env.max_scoring_s=0.3", "reward.retries=0")
    assert claw.create([user("Hi")], "a", "a", "a").choices[0].message.content == "a"
    assert claw.status()["turns"]["skipped"] == {"scoring_failed": 3}
    assert "env.max_scoring_s" in said()


@pytest.mark.slow
def test_several_streamed_choices_keep_their_own_text(chat):
    claw, texts = chat(*BY_LENGTH, *CANDIDATES), ["", "", ""]
    for chunk in claw.create([user("Hi")], "a", "ccc ", "bb", n=3, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert texts == [turn["reply"] for turn in claw.turns()] == ["ccc ", "bb", "a"]


def test_what_counts_as_degenerate():
    assert not any(map(is_degenerate, ("The answer is 10000000000.", "x\n" + "^" * 12, "我今天很开心。朋友们都来了。")))
    assert is_degenerate("我今天非常非常开心啊朋友们。" * 30)


@pytest.mark.slow
def test_in_a_chat_a_mix_weighs_its_judge_and_keeps_its_votes(chat, remote):
    remote.script.append(r"\boxed{-1}")
    judge = "+reward@reward.parts.j=judge", remote.url.replace(".", ".parts.j.", 1), "+reward.weights.j=100"
    own = "+reward@reward.parts.own=function", "reward.parts.own.function=toys.by_length"
    claw = chat("reward=mix", *judge, *own, SCRIPTED)
    claw.exchange("Hi", "hm", "hello")
    claw.counts_reach(judged=1)
    assert (claw.turns()[0]["verdict"], claw.turns()[0]["votes"]) == (-1, [-1] * 3)


def test_a_candidate_that_ends_at_the_clients_stop_is_not_cut_off(chat, remote):
    remote.script.append(by_marks)
    claw = chat("reward=relative", remote.url, *CANDIDATES)
    assert claw.create([user("Hi")], "Hi!! END", "Hey!", "Hello.", stop="END").choices[0].message.content == "Hi!! "


def test_a_reward_sees_the_calls_and_who_answered_them():
    (episode,) = group_of("done").episodes
    call = {"function": {"name": "rm", "arguments": {"a": 1}}}
    episode.turns[0].messages += [assistant("") | {"tool_calls": [call]}, {"role": "tool", "content": "ok"}]
    episode.turns[0].next_state, episode.turns[0].next_role = "Error", "tool"
    assert [tuple(message.values()) for message in episode.conversation()[1:]] == [
        ("assistant", 'rm({"a": 1})'),
        ("tool", "ok"),
        ("assistant", "done"),
        ("tool", "Error"),
    ]


def test_a_run_whose_reward_always_fails_ends_with_the_reason(train, tmp_path):
    with pytest.raises(ClawError, match=r"Nothing could be scored in 5 steps\. math\.sqrt raised TypeError"):
        train("reward=function", "reward.function=math.sqrt", "steps=9")
    folder = RunFolder(tmp_path / "run")
    assert (folder.summary()["status"], folder.checkpoints.latest()) == ("failed", 5)


@pytest.mark.slow
def test_so_does_one_whose_judge_always_fails_even_beside_the_games_verdicts(train, remote):
    remote.script.append(401)
    parts = "+reward@reward.parts.game=env", "+reward@reward.parts.j=judge", remote.url.replace(".", ".parts.j.", 1)
    with pytest.raises(ClawError, match="Nothing could be scored"):
        train("reward=mix", *parts, "reward.parts.j.votes.count=1", "steps=9")


@pytest.mark.slow
def test_a_finished_run_can_be_scored_by_a_new_mix(train, claw, env_url, said):
    parts = "+reward@reward.parts.game=env", "+reward@reward.parts.own=function", "+reward.weights.own=2"
    claw("eval", str(train()), f"env.url={env_url}", "reward=mix", *parts, "reward.parts.own.function=toys.by_length")
    assert "reward/own: " in said()
