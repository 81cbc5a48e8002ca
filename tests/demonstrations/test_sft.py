"""`method=sft`, from references, conversations and runs, and as the first stage of another method."""

import csv
import json
import re
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

import tiny
from claw.config.compose import compose
from claw.data.taskfiles.conversations import read_conversations
from claw.demonstrations import readers
from claw.envs import Environment, Observation, Transition
from claw.envs.frozenlake import FrozenLake
from claw.envs.grid import View
from claw.envs.sokoban import Sokoban
from claw.errors import ClawError
from claw.records import turns_of
from claw.results.folder import RunFolder
from claw.results.report.runs import find_runs
from toys import first_texts, playing

CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"side": "up"}'}}
BROKEN = {"function": {"name": "look", "arguments": '{"side": up'}}
TOOLS = [{"name": "look", "parameters": {"type": "object", "properties": {}}}]


def said_by(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def trained(run_dir):
    return [turn for row in RunFolder(run_dir).episodes() if row["kind"] == "train" for turn in row["turns"]]


@pytest.fixture
def questions(tmp_path):
    (path := tmp_path / "sums.csv").write_text("question,answer\n" + "".join(f"{n} up,{n + 1}\n" for n in range(20)))
    return "env=qa", f"env.tasks={path}", "env.url=null", "sampling.max_tokens=3"


@pytest.fixture
def sft(arguments, claw, tmp_path):
    def run(*more):
        claw("run", *arguments, "method=sft", *more)
        return tmp_path / "run"

    return run


def test_the_loss_and_gradient_are_transformers(open_loop, model_path, tmp_path):
    chats = [
        said_by(("system", "Push"), ("user", "hello"), ("assistant", "I move up"), ("user", "Box"), ("assistant", "1")),
        said_by(("user", "Target"), ("assistant", "left or right")),
    ]
    file = jsonl(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats])
    loop = open_loop("method=sft", f"method.demonstrations={file}", "train.tasks_per_step=2")
    network, tokenizer = loop.learner.trainer.weights, loop.learner.template.tokenizer
    tiny.disturb(network)
    marked = tiny.CHAT_TEMPLATE.replace(
        "{{ m.content }}<|end|>",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|end|>{% endif %}{{ '' }}",
    )
    tokenizer.pad_token = tokenizer.eos_token
    options = {"padding": True, "return_tensors": "pt", "return_assistant_tokens_mask": True}
    batch = tokenizer.apply_chat_template(chats, chat_template=marked, **options)
    labels = batch["input_ids"].masked_fill(batch.pop("assistant_masks") == 0, -100)
    stock = tiny.stock_copy(network, model_path, tmp_path / "stock")
    (expected := stock(**batch, labels=labels).loss).backward()

    metrics = loop.learner.backward(loop.learner.prepare(loop.source.collect(1), 0))
    assert metrics["train/loss"] == pytest.approx(expected.item(), abs=1e-5)
    tiny.assert_same_gradient(tiny.take_gradient(network.model), tiny.take_gradient(stock), tolerance=1e-5)


@pytest.mark.slow
def test_references_are_learned_once_a_round_and_never_for_a_held_out_task(sft, questions):
    folder = RunFolder(
        run_dir := sft(*questions, "steps=13", "train.tasks_per_step=2", "eval.episodes=20", "train.lr=0.01")
    )
    asked = Counter((turn["messages"][-1]["content"], turn["reply"]) for turn in trained(run_dir))
    evaluated = {row["turns"][0]["messages"][-1]["content"] for row in folder.episodes() if row["kind"] != "train"}
    assert asked == {(f"{n} up", str(n + 1)): 2 for n in range(20) if f"{n} up" not in evaluated}
    first, last = folder.metrics()[1], folder.metrics()[-1]
    assert last["train/loss"] < 0.9 * first["train/loss"]
    assert not {"rollout/success", "train/logprob_gap"} & last.keys()


def test_only_the_versions_that_are_evaluated_are_published(open_loop, monkeypatch):
    loop = open_loop("method=sft", "steps=5", "eval.every=3")
    published, publish = [], loop.publisher.publish
    monkeypatch.setattr(loop.publisher, "publish", lambda version: published.append(version) or publish(version))
    loop.run(lambda: False)
    assert published == [row["step"] for row in loop.tracker.history if "eval/success" in row] == [0, 3, 5]


@pytest.mark.slow
def test_a_resume_goes_on_with_the_same_demonstrations(sft, questions, tmp_path):
    straight = [row["train/loss"] for row in RunFolder(sft(*questions, "steps=4", "checkpoint.every=2")).metrics()[1:]]
    shutil.rmtree(tmp_path / "run/checkpoints/step-4")
    assert [row["train/loss"] for row in RunFolder(sft(*questions, "steps=4")).metrics()[1:]] == straight


@pytest.mark.parametrize("as_tasks", [False, True])
def test_every_assistant_turn_of_a_conversation_is_learned_with_its_tools(open_loop, tmp_path, as_tasks):
    messages = [
        *said_by(("assistant", "Welcome"), ("user", "hello")),
        {"role": "assistant", "content": "wrong", "weight": 0},
        *said_by(("user", "look")),
        {"role": "assistant", "content": "Let me see."},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        *said_by(("tool", "a box"), ("assistant", "A box.")),
    ]
    file = jsonl(tmp_path / "chats.jsonl", [{"messages": messages, "tools": TOOLS}])
    tasks = "env=qa", f"env.tasks={file}", "env.url=null", "eval.split=train", "eval.held_out_share=0"
    loop = open_loop("method=sft", "train.tasks_per_step=1", *tasks if as_tasks else [f"method.demonstrations={file}"])
    call, answer = turns_of(loop.source.collect(1))
    assert call.reply == 'Let me see.\n<tool_call>\n{"name": "look", "arguments": {"side": "up"}}\n</tool_call>'
    assert (answer.reply, answer.tools[0]["function"]["name"]) == ("A box.", "look")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "007"}]}'),
        ("b.jsonl", '{"prompt": "hi", "completion": "007"}'),
        ("c.json", json.dumps([{"prompt": said_by(("user", "hi")), "completion": said_by(("assistant", "007"))}])),
        ("e.json", json.dumps([{"question": "a", "answer": "b", "messages": said_by(("user", "hi"), ("gpt", "007"))}])),
        ("d.csv", "My replies\n\nPrompt;Completion\nhi;007\n;\n"),
    ],
)
def test_the_usual_shapes_of_a_file_need_no_environment(sft, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    run_dir = sft("env=none", f"method.demonstrations={name}", "steps=1", "train.tasks_per_step=1")
    assert [(turn["messages"], turn["reply"]) for turn in trained(run_dir)] == [(said_by(("user", "hi")), "007")]
    assert RunFolder(run_dir).summary()["status"] == "finished"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": said_by(("user", "hi"))}, "line 1 has no assistant's reply"),
        ({"messages": said_by(("user", "hi"), ("assistant", " "))}, "an empty reply"),
        ({"prompt": "hi", "completion": "no", "label": False}, "nothing to learn.*marks it as bad"),
        ({"prompt": "hi", "completion": [{"role": "assistant", "tool_calls": [BROKEN]}]}, "no JSON object"),
        ({"text": "hi"}, "has no conversation, only 'text'"),
        ({"prompt": "hi", "completion": " "}, "lacks its prompt or its completion"),
        ({"messages": said_by(("user", "a"), ("assistant", "b")), "tools": [3]}, "broken tools"),
    ],
)
def test_a_bad_conversation_is_refused_and_leaves_nothing(sft, tmp_path, row, message):
    with pytest.raises(SystemExit, match=message):
        sft("env=none", f"method.demonstrations={jsonl(tmp_path / 'bad.jsonl', [row])}")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["rows.csv", "rows.jsonl"])
def test_a_reply_is_read_as_it_is_written_and_unread_columns_are_named(tmp_path, name, said):
    replies = ["    if x:\n        return 1", "['a', 'b']", "1.250", "2,5", "N/A"]
    shared = {"System": "Arr", "Instruction": "Add", "Input": "1 2", "passage": "Tom is five"}
    rows = [shared | {"Output": reply} for reply in replies]
    if name.endswith(".csv"):
        with (tmp_path / name).open("w", newline="") as file:
            csv.writer(file, delimiter=";").writerows([rows[0], *(row.values() for row in rows)])
    else:
        jsonl(tmp_path / name, rows)
    expected = [said_by(("system", "Arr"), ("user", "Add\n\n1 2"), ("assistant", reply)) for reply in replies]
    assert [row.values["messages"] for row in read_conversations(str(tmp_path / name))] == expected
    assert "not shown these columns" in (warning := said()) and "'passage'." in warning


def test_a_conversation_that_is_too_long_is_not_learned(sft, tmp_path):
    file = jsonl(tmp_path / "long.jsonl", [{"prompt": "hi " * 99, "completion": "up"}])
    with pytest.raises(SystemExit, match=r"1 are left out, since each is longer than the context\. Raise model"):
        sft("env=none", f"method.demonstrations={file}", "model.context_tokens=32", "steps=1")


@pytest.mark.slow
def test_a_runs_successes_teach_another_run(train, tmp_path):
    task = *playing("Copy"), "eval.split=train", "eval.held_out_share=0"
    played = train(*task, "method=rl", "steps=8", "train.lr=0")
    solved = {turn["reply"] for turn in trained(played) if turn["reward"]}
    more = f"method.demonstrations={played}", f"run_dir={tmp_path / 'sft'}", "train.lr=0.01", "train.tasks_per_step=8"
    taught = train(*task, "method=sft", *more, "steps=40", "eval.every=40")
    assert {turn["reply"] for turn in trained(taught)} == solved
    assert len(solved) == 4
    assert all(turn["reply"] == f"I move {turn['messages'][-1]['content']}" for turn in trained(taught))
    assert RunFolder(taught).summary()["evaluation"]["final"]["success"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "learned"),
    [("eval.episodes=1", 13), ("env.prompt=Solve: {question}", 13), ("eval.split=validation", 13)],
)
def test_a_conversation_that_asks_a_held_out_question_is_left_out(open_loop, questions, tmp_path, more, learned):
    def asked(*settings):
        loop = open_loop("method=sft", *questions, more, "train.tasks_per_step=20", *settings)
        return {turn.request.removeprefix("Solve: ").split()[0] for turn in turns_of(loop.source.collect(1))}

    file = jsonl(tmp_path / "all.jsonl", [{"prompt": f"{n}  UP", "completion": "x"} for n in range(20)])
    from_file = asked(f"method.demonstrations={file}", "eval.demonstrations=0")
    assert from_file == asked(f"run_dir={tmp_path / 'references'}")
    assert len(from_file) == learned


def test_an_environment_without_references_is_refused(open_loop):
    with pytest.raises(ClawError, match=r"no reference replies.*method\.demonstrations"):
        open_loop("method=sft", "env=bandit")


@pytest.mark.parametrize(
    "more", [[], ["env.grounding=true"], ["env.history_turns=1"], ["env=frozenlake", "env.size=3"]]
)
def test_a_games_solver_demonstrates_each_training_board_once(open_loop, monkeypatch, more):
    monkeypatch.setattr(readers, "PLAYED_EPISODES", 40)
    loop = open_loop("method=sft", "env.hold_out=layout", *more)
    played, usable = loop.source._demonstrations[""], loop.source._usable[""]
    held_out = set(first_texts(loop.source.evaluator, loop.source.tasks.evaluation))
    conversations = [tuple(message["content"] for message in one.examples[0].messages) for one in played]
    assert len(set(conversations)) == len(played) > len(usable) > 10
    assert not held_out.intersection(text for index in usable for text in conversations[index])
    for *_, board, reply in conversations:
        assert re.fullmatch(rf"({board}\. )?I move \w+", reply)
        assert reply.startswith(board) == ("env.grounding=true" in more)
    assert all(turn.demonstrated for turn in turns_of(loop.source.collect(1)))


@pytest.mark.slow
def test_no_turn_of_a_test_task_is_demonstrated(open_loop):
    own = "env=custom", "env._target_=toys.Keyless", "env.url=null", "env.history_turns=0", "env.max_turns=2"
    source = open_loop("method=sft", *own).source
    played = source._demonstrations[""]
    shown = [played[index].examples[0].messages[0]["content"].split() for index in source._usable[""]]
    assert ({word for _, word in shown}, len(shown) > 900) == ({"up", "down"}, True)
    assert all(int(task) % 10 for task, _ in shown)


@pytest.mark.parametrize("game", ["sokoban", "frozenlake"])
@pytest.mark.parametrize("setting", ["method=sft", "env.grounding=true"])
def test_a_games_entropy_bonus_is_only_for_sampled_choices(game, setting):
    assert compose([f"env={game}"]).method.entropy_weight > compose([f"env={game}", setting]).method.entropy_weight == 0


def test_a_description_gives_rows_and_columns_and_then_directions():
    (lake := FrozenLake(desc=["FFH" + "F" * 8, "FFS" + "F" * 7 + "G"], view=View.grid, grounding=True)).reset(0)
    assert lake.reference_reply() == "You 0102. Goal 0110. Hole up. Goal 8 right. I move right"


@pytest.mark.parametrize(
    ("reply", "moves"),
    [
        ("Target 1 up of box. Box 1 left.", []),
        ("I move up. Box 1 up 2 right", ["up"]),
        ("Box 1 left. I move: Down", ["down"]),
        ("I should move to the left.", ["left"]),
    ],
)
def test_a_description_is_no_move(reply, moves):
    (game := Sokoban(grounding=True)).reset(0)
    assert game.step(reply).info["actions"] == moves


class Parity(Environment):
    def __init__(self, reference):
        self.reference = reference

    def reset(self, seed):
        self.number = seed % 4
        return Observation(str(self.number), prefill="It is ")

    def step(self, reply):
        return Transition(Observation("Done."), 0.0, True, reply.endswith(("even", "odd")[self.number % 2]))

    def reference_reply(self):
        return self.reference(self.number)


@pytest.mark.parametrize(
    ("reference", "kept", "warning"),
    [
        (lambda number: f"It is {('even', 'odd')[number % 2]}", 4, "^$"),
        (lambda number: "It is even", 4, "ended without success"),
        (lambda number: {0: "It is even", 1: "It is odd"}[number], 2, r"left out\. With seed \d+: KeyError: [23]$"),
    ],
)
def test_references_that_lose_or_fail_are_reported(caplog, reference, kept, warning):
    assert len(readers._played(Parity(reference), compose([]).env)) == kept
    assert re.search(warning, "".join(one.getMessage() for one in caplog.records if one.levelname == "WARNING"))


@pytest.mark.parametrize("reply", ["", "even", 2])
def test_a_reference_must_be_a_whole_reply(reply):
    with pytest.raises(ClawError, match=f"returned {reply!r}. Return text that begins with the prefill 'It is '"):
        readers._played(Parity(lambda number: reply), compose([]).env)


def test_noise_without_pictures_is_refused(open_loop, monkeypatch):
    monkeypatch.setattr(readers, "PLAYED_EPISODES", 40)
    with pytest.raises(ClawError, match="No demonstration has a picture"):
        open_loop("method=sft", "train.picture_noise=0.4")


def test_slippery_ice_has_no_reference():
    (lake := FrozenLake(is_slippery=True)).reset(0)
    assert lake.reference_reply() is None


@pytest.mark.parametrize("game", [Sokoban, FrozenLake])
@pytest.mark.parametrize("grounding", [False, True])
def test_a_games_reference_replies_win_it_in_the_fewest_moves(game, grounding):
    env = game(view=View.grid, grounding=grounding)
    for seed in range(20):
        assert bool(env.reset(seed).choices) != grounding
        steps = [env.step(env.reference_reply()) for _ in env.best_moves()]
        assert (steps[-1].success, env.reference_reply()) == (True, None)


@pytest.mark.slow
def test_a_first_stage_is_the_same_as_two_runs_and_is_not_repeated(claw, arguments, questions, tmp_path, said):
    later = *arguments, *questions, "method=grpo", "method.opd_weight=1", "steps=1"
    staged = *later, "+first_stage.method=sft", "+first_stage.steps=2", "+first_stage.train.lr=0.01"
    claw("run", *staged)
    claw("run", *arguments, *questions, "method=sft", "train.lr=0.01", "run_dir=one")
    claw("run", *later, "model.path=one/adapter", "run_dir=two")
    both, apart = (load_file(f"{name}/adapter/adapter_model.safetensors") for name in ("run", "two"))
    assert all(torch.equal(both[name], apart[name]) for name in apart)
    assert [run.name for run in find_runs([tmp_path / "run"])] == ["run"]
    assert RunFolder(tmp_path / "run").config()["model"] == RunFolder(tmp_path / "one").config()["model"]
    said()
    claw("run", *staged, "steps=2")
    assert "method=sft" not in said()
    with pytest.raises(SystemExit, match=r"different run: first_stage\.steps"):
        claw("run", *staged, "steps=2", "++first_stage.steps=3")


def test_repeated_prompts_are_set_aside_together_to_measure_the_loss(sft, tmp_path):
    rows = [{"messages": said_by(("user", f"Push {n // 8}"), ("assistant", f"{n}"))} for n in range(160)]
    run = sft(
        "env=none", f"method.demonstrations={jsonl(tmp_path / 'a.jsonl', rows)}", "train.tasks_per_step=72", "steps=2"
    )
    assert len({turn["messages"][-1]["content"] for turn in trained(run)}) == 18
    assert RunFolder(run).metrics()[0]["validation/loss"] > 0


def test_a_conversations_last_reply_is_learned_after_the_prefill(sft, tmp_path):
    rows = [{"messages": said_by(("user", f"Push {n}"), ("assistant", "up"))} for n in range(20)]
    run = sft(
        "env=qa", f"env.tasks={jsonl(tmp_path / 'a.jsonl', rows)}", "env.url=null", "env.prefill='I move '", "steps=1"
    )
    assert {turn["reply"] for turn in trained(run)} == {"I move up"}


def test_a_reply_that_a_run_cut_off_is_not_imitated(sft, questions, monkeypatch):
    folder = RunFolder(sft(*questions, "steps=1"))
    whole, cut, *_ = (row | {"success": True} for row in folder.episodes() if row["kind"] == "train")
    cut["turns"][0]["stop_reason"] = "length"
    monkeypatch.setattr(folder, "episodes", lambda: [whole, cut])
    (kept,) = readers._successes(folder)
    assert kept.examples[0].messages[-1]["content"] == whole["turns"][0]["reply"]
