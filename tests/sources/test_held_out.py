"""No held-out task is ever trained on, and a task never changes sides."""

import json
import re
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

import seeing
from chatting import assistant, user
from claw.agents.tasks import TaskFiles
from claw.commands.build import build
from claw.config.checks import construct, locate
from claw.config.compose import compose
from claw.config.schema import Split
from claw.config.sources import ProgramsConfig
from claw.data.identity import GENERATED, Listing
from claw.data.taskfiles import images
from claw.demonstrations import readers
from claw.envs import Observation
from claw.envs.qa import QA
from claw.errors import ClawError
from claw.records import turns_of
from claw.results.folder import RunFolder
from claw.sources.mixed_tasks import MixedTasks
from claw.sources.surveyed import open_tasks
from toys import playing

PROGRAM = """
import json, os, sys, urllib.request
body = json.dumps({"messages": [{"role": "user", "content": "Say: " + json.load(sys.stdin)["text"]}]}).encode()
key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key))
print(1)
"""


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def questions(numbers):
    """Each has a word of its own, by which the tests find it again."""
    return [{"question": f"push q{n}q up", "passage": f"box {n % 7}", "answer": f"{n}"} for n in numbers]


def row_for_each_turn(numbers):
    rows = []
    for n in numbers:
        messages = []
        for turn in range(3):
            messages += [{"role": "user", "content": f"q{3 * n + turn}q"}, {"role": "assistant", "content": "up"}]
            rows.append({"messages": list(messages)})
    return rows


def file_tasks(file, *settings, **options):
    listing = QA(str(file), **options).list_tasks()
    return open_tasks(listing, None, compose(["eval.episodes=10000", *settings])), listing


def sides(file, *settings, **options):
    tasks, listing = file_tasks(file, *settings, **options)
    return {re.search(r"q\d+q", task.content)[0]: tasks.side_of(task) for task in listing.tasks}


def from_file(folder, numbers, *more, rows=questions):
    return "env=qa", f"env.tasks={jsonl(folder / 'tasks.jsonl', rows(numbers))}", *more


def with_test_file(folder, numbers):
    tests = [row | {"question": row["question"].upper().replace("Q", "q")} for row in questions(numbers[:8])]
    return from_file(folder, numbers, f"env.test_tasks={jsonl(folder / 'test.jsonl', tests)}")


def two_prompts(folder, numbers):
    file = jsonl(folder / "tasks.jsonl", questions(numbers))
    prompts = {"short": "Q: {question}", "long": "{passage}. Now {question}"}
    parts = (f'+env.parts.{name}={{tasks:"{file}",prompt:"{prompt}"}}' for name, prompt in prompts.items())
    return "env=mix", *parts


def also_demonstrated(prompt):
    return lambda folder, numbers: from_file(
        folder, numbers, f"env.prompt='{prompt}'", f"method.demonstrations={folder / 'tasks.jsonl'}"
    )


def program(folder, numbers):
    texts = [f"push q{n}q up" for n in numbers[:20]] * 3
    file = jsonl(folder / "tasks.jsonl", [{"idx": idx, "text": text} for idx, text in enumerate(texts)])
    (folder / "program.py").write_text(PROGRAM)
    return "env=agent", f"env.tasks={file}", f'env.command="{sys.executable} -S {folder / "program.py"}"'


def game(name, view):
    return lambda folder, numbers: (f"env={name}", f"env.view={view}", "env.max_turns=2", f"seed={numbers[0]}")


def asked(turn):
    return re.findall(r"q\d+q", " ".join(message["content"] for message in turn.messages))


def layout(turn):
    """Where the other things are, as seen from the player. A lake shows only the holes beside it."""
    cells = {(y, x): one for y, row in enumerate(turn.board.splitlines()) for x, one in enumerate(row.split())}
    ((top, left),) = (place for place, one in cells.items() if one in "PS")
    around = {(y - top, x - left): one for (y, x), one in cells.items() if one not in "#_"}
    is_lake = "G" in around.values()
    near = {place: one for place, one in around.items() if not is_lake or one == "G" or sum(map(abs, place)) == 1}
    return [frozenset(near.items())]


PLAYED, ALL = ["rl", "opd", "combine", "ppo"], ["sft", "rl", "opd", "combine", "ppo"]
SOURCES = {
    "file": (from_file, ALL, asked),
    "test file": (with_test_file, ALL, asked),
    "a row for each turn": (lambda *given: from_file(*given, rows=row_for_each_turn), ALL, asked),
    "two prompts": (two_prompts, ALL, asked),
    "demonstrations": (also_demonstrated("Solve: {question}"), ["sft"], asked),
    "demonstrations of a part": (also_demonstrated("{passage}: {question}"), ["sft"], asked),
    "program": (program, PLAYED, asked),
    **{f"sokoban {view}": (game("sokoban", view), ALL, layout) for view in ("relative", "grid", "picture")},
    "frozenlake grid": (game("frozenlake", "grid"), ALL, layout),
}


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    return f"model.path={seeing.make_seeing_model(tmp_path_factory.mktemp('seer'))}", "model.picture_side=32"


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCES)
@settings(max_examples=3, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_no_held_out_task_is_ever_trained_on(arguments, seer, monkeypatch, source, data):
    monkeypatch.setattr(readers, "PLAYED_EPISODES", 100)
    make, methods, shown = SOURCES[source]
    numbers = data.draw(st.lists(st.integers(0, 999), min_size=30, max_size=50, unique=True))
    method = data.draw(st.sampled_from(methods))
    with tempfile.TemporaryDirectory() as folder:
        own = [*make(Path(folder), numbers), *(seer if "picture" in source else ())]
        sizes = "eval.episodes=40", "train.tasks_per_step=20", "train.episodes_per_task=2", "sampling.max_tokens=2"
        with build(compose([*arguments, *sizes, *own, f"method={method}", f"run_dir={folder}/run"])) as loop:
            loop.publisher.publish(0)
            loop.publisher.serve(0)
            groups = [group for some in loop.evaluate(0, 0)[0].values() for group in some]
            trained = [turn for turn in turns_of(loop.collect(1)) if turn.skipped != "held_out"]
    if shown is layout and method == "sft":
        trained = boards_behind(trained, loop.config)
    held_out = {shown(group.episodes[0].turns[0])[-1] for group in groups}
    assert (len(held_out) >= 2, len(trained) >= 20) == (True, True)
    assert not held_out & {one for turn in trained for one in shown(turn)}


def boards_behind(turns, config):
    """A demonstration keeps no board, so the game is played again to find those that it can stand for."""
    env, boards = construct(locate(config.env._target_), config.env.options, "env"), {}
    for number in range(readers.PLAYED_EPISODES):
        seen = env.reset(readers.derive_seed("references", number))
        while reply := env.reference_reply():
            boards[seen.messages[-1]["content"]] = seen.board
            seen = env.step(reply).observation
    for turn in turns:
        turn.board = boards[turn.messages[-1]["content"]]
    return turns


def test_the_check_before_training_stops_a_held_out_task_that_a_source_lets_through(open_loop, monkeypatch):
    loop = open_loop("env.max_turns=1")
    monkeypatch.setattr(loop.source.tasks, "training", lambda *_: loop.source.tasks.evaluation)
    assert {turn.skipped for turn in turns_of(loop.collect(1))} == {"held_out"}


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(0, 9999), min_size=150, max_size=200, unique=True), st.randoms(use_true_random=False))
def test_a_task_keeps_its_side_whatever_the_other_rows_and_the_prompt(tmp_path, numbers, rng):
    before = sides(jsonl(tmp_path / "before.jsonl", questions(numbers)))
    edited = [*rng.sample(numbers, 100), *range(10_000, 10_100)]
    after = sides(jsonl(tmp_path / "after.jsonl", questions(edited)), prompt="{passage}. {question}?")
    assert {name: after[name] for name in before.keys() & after} == {
        name: before[name] for name in before.keys() & after
    }
    assert set(before.values()) == set(Split)


def test_the_shares_are_about_those_that_are_set(tmp_path):
    found = list(sides(jsonl(tmp_path / "tasks.jsonl", questions(range(3000))), "eval.held_out_share=0.2").values())
    shares = {side: found.count(side) / len(found) for side in Split}
    assert shares == pytest.approx({Split.test: 0.2, Split.validation: 0.1, Split.train: 0.7}, abs=0.02)


@pytest.mark.parametrize("first", range(0, 30, 3))
def test_three_tasks_fill_all_three_sides(tmp_path, first):
    assert sorted(sides(jsonl(tmp_path / "tasks.jsonl", questions(range(first, first + 3)))).values()) == sorted(Split)


def test_one_question_about_many_passages_is_many_tasks_and_many_personas_are_one(tmp_path):
    rows = [{"question": "Which?", "passage": f"q{n}q", "answer": "a"} for n in range(40)]
    tasks, _ = file_tasks(jsonl(tmp_path / "passages.jsonl", rows), prompt="{passage} {question}")
    assert len({task.identity for task in tasks.training(1)}) > 8

    def chat(system, question):
        return {"prompt": [{"role": "system", "content": system}, {"role": "user", "content": question}], "answer": 1}

    _, listing = file_tasks(jsonl(tmp_path / "a.jsonl", [chat(who, f"q{n}q") for who in "ab" for n in range(9)]))
    assert len({task.identity for task in listing.tasks}) == 9
    _, listing = file_tasks(jsonl(tmp_path / "b.jsonl", [chat(f"q{n}q", "Sum it up") for n in range(9)]))
    assert len({task.identity for task in listing.tasks}) == 9


def test_a_column_of_a_few_instructions_is_a_prompt(tmp_path):
    rows = [row | {"instruction": say} for row in questions(range(30)) for say in ("Solve", "Answer", "Try")]
    _, listing = file_tasks(jsonl(tmp_path / "tasks.jsonl", rows), prompt="{instruction}: {question}")
    assert len({task.identity for task in listing.tasks}) == 30


@pytest.mark.parametrize(
    "form",
    [
        lambda row: {"prompt": row["question"], "question": "bare " + row["answer"], "answer": 1},
        lambda row: {"prompt": [user("Box?"), assistant("1"), user(row["question"])], "answer": 1},
    ],
)
def test_a_test_question_in_another_form_is_not_trained_on(tmp_path, form):
    rows = questions(range(40))
    test = jsonl(tmp_path / "test.jsonl", map(form, rows[:20]))
    tasks, listing = file_tasks(jsonl(tmp_path / "tasks.jsonl", rows), "eval.validation_share=0", test_tasks=str(test))
    assert list(map(tasks.may_train_on, listing.tasks)) == [False] * 20 + [True] * 20


def test_the_evaluated_sample_is_the_same_under_any_prompt(tmp_path):
    file = jsonl(tmp_path / "tasks.jsonl", questions(range(500)))
    first, second = (file_tasks(file, "eval.episodes=20", prompt=one)[0] for one in (None, "Q: {question}"))
    assert [task.seed for task in first.evaluation] == [task.seed for task in second.evaluation]


def test_a_small_part_of_a_mix_does_not_hold_out_a_large_parts_tasks():
    config = compose(["train.tasks_per_step=100"])

    def part(count):
        def starts(seeds):
            return [Observation(f"{count} {seed % count}", key=f"{count} {seed % count}") for seed in seeds]

        return open_tasks(Listing(), starts, config)

    mix = MixedTasks({"large": part(10**6), "small": part(3)}, {"large": 1, "small": 0}, config)
    drawn = mix.training(1)
    assert not any(mix.holds_out([GENERATED + task.identity], task.env) for task in drawn)
    assert all(mix.holds_out([GENERATED + task.identity], "large") for task in mix.evaluation)


def test_a_sample_of_a_sorted_test_file_is_fair_and_fixed(tmp_path):
    rows = [{"question": f"q{n}q", "answer": n // 40} for n in range(3080)]
    train, test = jsonl(tmp_path / "train.jsonl", questions(range(9))), jsonl(tmp_path / "test.jsonl", rows)

    def classes(seed):
        tasks, _ = file_tasks(train, "eval.episodes=200", f"seed={seed}", test_tasks=str(test))
        return [rows[task.seed]["answer"] for task in tasks.evaluation]

    assert classes(0) == classes(1)
    assert (len(classes(0)), len(set(classes(0)))) == (200, 77)


@pytest.mark.parametrize(
    ("row", "different"),
    [
        (lambda n: {"idx": n, "question": f"Is {n % 8} odd?", "source": f"page {n}"}, 8),
        (lambda n: {"row": n, "text": f"Is {n % 8} odd?"}, 8),
        (lambda n: {"index": n, "a": n % 4, "b": n % 8}, 8),
        (lambda n: {"prompt": "Sort this message.", "message": f"I lost card {n}"}, 40),
        (lambda n: {"instruction": f"Say thing {n % 3} of it.", "city": f"City{n}"}, 40),
        (lambda n: {"query": f"Add {n % 8}", "solution": f"It takes {n} long steps"}, 8),
    ],
)
def test_a_programs_rows_are_one_task_if_they_ask_the_same(tmp_path, row, different):
    listing = TaskFiles(ProgramsConfig(), str(jsonl(tmp_path / "tasks.jsonl", map(row, range(40))))).listing()
    assert len({task.identity for task in listing.tasks}) == different


def test_rows_that_are_no_tasks_are_left_out_and_counted(tmp_path, monkeypatch, said):
    monkeypatch.setattr(QA, "why_left_out", lambda _, row: "is odd" if int(row.values["answer"]) % 2 else None)
    tasks, _ = file_tasks(jsonl(tmp_path / "tasks.jsonl", questions(range(60))))
    assert "30 of 60 tasks are left out, since each is odd. The first is" in said()
    assert {task.seed % 2 for task in (*tasks.evaluation, *tasks.validation, *tasks.training(1))} == {0}


def test_photos_are_listed_without_decoding_and_then_read_once_and_scaled_down(tmp_path, monkeypatch):
    Image.new("RGB", (6000, 4000), "red").save(tmp_path / "photo.jpg")
    rows = [{"question": f"q{n}q", "answer": "red", "image": "photo.jpg"} for n in range(5)]
    scale, scaled = images.scaled_down, []
    monkeypatch.setattr(images, "scaled_down", lambda data: scaled.append(len(data)) or scale(data))
    env = QA(str(jsonl(tmp_path / "tasks.jsonl", rows)), image="image")
    listed = env.list_tasks().tasks
    assert not scaled
    starts = [env.reset(seed) for seed in range(5)]
    assert len(scaled) == 1
    assert [start.content for start in starts] == [task.content for task in listed]
    width, height = starts[0].messages[0]["pictures"][0].size
    assert (width * height, width / height) == pytest.approx((2**21, 1.5), rel=0.01)


def test_a_picture_with_no_mark_opens_the_first_request():
    history = [{"role": "system", "content": "See."}, {"role": "user", "content": "a"}]
    history.append({"role": "assistant", "content": "b"})
    messages = Observation("c", history=history, images={"<image>": [seeing.png()]}).messages
    assert [len(message.get("pictures", ())) for message in messages] == [0, 1, 0, 0]


def test_tools_that_come_with_the_reset_stay(open_loop):
    (group, *_) = open_loop(*playing("Equipped"), "env.max_turns=3").collect(1)
    assert [[tool["function"]["name"] for tool in turn.tools] for turn in group.episodes[0].turns] == [["look"]] * 3


def evaluated(folder, kind="eval"):
    return {word for row in folder.episodes() if row["kind"] == kind for word in asked_in(row)}


def asked_in(row):
    return re.findall(r"q\d+q", row["turns"][0]["messages"][-1]["content"])


@pytest.mark.slow
def test_what_the_weights_were_trained_on_is_never_scored_as_held_out(claw, arguments, tmp_path, said):
    common = *arguments, "method=sft", "sampling.max_tokens=2", "eval.episodes=100", "train.tasks_per_step=20"
    everything = "eval.split=train", "eval.held_out_share=0"
    claw("run", *common, *from_file(tmp_path, range(40)), *everything, "run_dir=first")
    claw("run", *common, *from_file(tmp_path, range(80)), "model.path=first/adapter", "run_dir=second")
    assert "are not evaluated, since these weights were trained on them" in said()
    first, second = RunFolder(Path("first")), RunFolder(Path("second"))
    trained, scored = evaluated(first, "train") | evaluated(second, "train"), evaluated(second)
    assert (len(trained) > 50, len(scored) > 4) == (True, True)
    assert not trained & (scored | evaluated(second, "validation"))

    claw("run", *common, *from_file(tmp_path, range(80)), "model.path=first/adapter", "run_dir=second", "steps=3")
    assert evaluated(second) == scored
    from_file(tmp_path, range(20, 70))
    changes = {"same": "eval.temperature=0.1", "more": "eval.held_out_share=0.45", "test": "env.test_tasks=tasks.jsonl"}
    for name, change in changes.items():
        claw("eval", "second", change, f"to={name}")
        assert evaluated(RunFolder(Path(name))) >= scored & {f"q{n}q" for n in range(20, 70)}
        assert not evaluated(RunFolder(Path(name))) & (trained | evaluated(second, "train"))
    with pytest.raises(SystemExit):
        claw("eval", "first", f"env.test_tasks={jsonl(tmp_path / 'seen.jsonl', questions(range(5)))}")


@pytest.mark.slow
def test_a_test_file_is_scored_at_the_start_and_the_end_and_validation_chooses(claw, arguments, tmp_path):
    tasks = with_test_file(tmp_path, list(range(60)))
    claw("run", *arguments, *tasks, "method=sft", "sampling.max_tokens=2", "steps=3", "eval.every=1")
    folder = RunFolder(tmp_path / "run")
    rows = folder.metrics()
    assert ["eval/success" in row for row in rows] == [True, False, False, True]
    assert all("validation/success" in row for row in rows)
    assert not evaluated(folder, "validation") & (evaluated(folder) | evaluated(folder, "train"))

    kept = folder.checkpoints.steps()
    for row in rows:
        row["validation/success"] = float(row["step"] == kept[-2])
    rows[-1]["eval/success"] = 1.0
    jsonl(folder.metrics_file, rows)
    assert folder.find_checkpoint("best") == kept[-2]


def test_a_resume_on_other_demonstrations_is_refused(train, tmp_path):
    def resume(numbers, steps):
        file = jsonl(tmp_path / "shown.jsonl", questions(numbers))
        train("method=sft", f"method.demonstrations={file}", "env.max_turns=1", f"steps={steps}")

    resume(range(8), 1)
    resume(range(8), 2)
    with pytest.raises(ClawError, match="demonstrations have changed"):
        resume(range(4, 12), 3)


def test_demonstrations_that_do_not_fit_are_counted_and_one_must(open_loop, tmp_path, said):
    def open_with(*lengths):
        rows = [{"prompt": f"q{n}q" + " z" * length, "completion": "up"} for n, length in enumerate(lengths)]
        file = jsonl(tmp_path / "shown.jsonl", rows)
        return open_loop(
            "method=sft",
            f"method.demonstrations={file}",
            "model.context_tokens=64",
            f"run_dir={tmp_path / str(len(rows))}",
        )

    assert {turn.request for turn in turns_of(open_with(1, 200, 300).collect(1))} == {"q0q z"}
    assert "learns from 1 of 3 demonstrations. 2 are left out, since each is longer than the context." in said()
    with pytest.raises(ClawError, match=r"No demonstration can be learned.*model\.context_tokens"):
        open_with(200, 300)


def test_a_programs_rows_with_one_split_key_have_one_side(tmp_path):
    rows = [{"question": f"Mend bug {n}", "split_key": f"function {n // 2}"} for n in range(4)]
    listing = TaskFiles(ProgramsConfig(), str(jsonl(tmp_path / "tasks.jsonl", rows))).listing()
    first, second, third, _ = listing.tasks
    assert first.identity == second.identity != third.identity
