"""`method=auto`, the settings that follow from the data, and budgets."""

import json
import random
import sqlite3
from contextlib import closing
from itertools import count
from types import SimpleNamespace

import pytest
import torch
import transformers

import claw
from claw.commands.choice import choose, settings
from claw.commands.choice.method import _by_check
from claw.commands.evaluation.subjects import find_subjects
from claw.commands.stages import first_stage
from claw.config.commands import EvaluationConfig
from claw.config.compose import compose, to_plain
from claw.config.migrations import migrated
from claw.config.stored import given_keys, resumed
from claw.envs.qa import QA
from claw.envs.qa.answers import Answers, kind_of
from claw.errors import ClawError
from claw.model.loading.load import load_template
from claw.records import Episode
from claw.results.folder import RunFolder
from claw.trainers import schedule

NUMBERS = random.Random(0).sample(range(10, 999), 120)
WORDS = [first + second for first in ("ka", "lo", "mi", "nu", "pe", "ru") for second in "bcdfghjklmnpqrstvwxz"]
FILES = {
    Answers.labels: [(f"my {word} is gone", ("card_lost", "Refund")[at % 2]) for at, word in enumerate(WORDS)],
    Answers.closed: [(f"Is {n} over {n % 7} times 99?", ("yes", "no")[n % 2]) for n in NUMBERS],
    Answers.objects: [(f"a table for {n}", json.dumps({"people": n})) for n in NUMBERS],
    Answers.spans: [(f"Invoice 7 of 2020 comes to {n}.", str(n)) for n in NUMBERS],
    Answers.results: [(f"Al has {n} pens and gets 1000.", str(n + 1000)) for n in NUMBERS],
    Answers.numbers: [(f"When was {word} built?", str(n)) for word, n in zip(WORDS, NUMBERS, strict=True)],
    Answers.worked: [(f"{n} and 1?", f"We add one to {n}, and so we get {n + 1}.\n#### {n + 1}") for n in NUMBERS],
    Answers.phrases: [(f"Who rules {word}?", f"King {word[::-1]}") for word in WORDS],
    Answers.texts: [(f"Greet {word}.", f"Good morning, {word}! " * 30) for word in WORDS],
}


def tasks(folder, kind, pairs=None):
    pairs = pairs or FILES[kind]
    rows = (json.dumps({"question": question, "answer": answer}) + "\n" for question, answer in pairs)
    (folder / f"{kind.name}.jsonl").write_text("".join(rows))
    return "env=qa", f"env.tasks={folder / kind.name}.jsonl"


@pytest.fixture
def small(model_path, tmp_path):
    return "hardware=cpu", f"model.path={model_path}", f"run_dir={tmp_path / 'run'}", "wandb.mode=disabled"


@pytest.fixture
def chosen(small, monkeypatch):
    def call(*arguments, solved=0, solved_at_once=0):
        def trial(config):
            right = solved if config.env.option("system_prompt") == settings.REASONING_PROMPT else solved_at_once
            return [Episode(at, success=at < right) for at in range(24)]

        monkeypatch.setattr(settings, "trial", trial)
        return choose(compose([*small, *arguments]), given_keys([*small, *arguments]))

    return call


@pytest.mark.parametrize("kind", FILES)
def test_the_kind_of_answers_is_found(kind):
    assert kind_of(FILES[kind]) is kind


def test_numbered_classes_are_labels_and_repeated_results_are_not():
    assert kind_of([(f"my {word} is gone", str(at % 30)) for at, word in enumerate(WORDS)]) is Answers.labels
    assert kind_of([(f"What is {a} plus {b}?", str(a + b)) for a in range(20) for b in range(20)]) is Answers.results


@pytest.mark.parametrize(
    ("row", "kind"),
    [
        (lambda n: (f"2021-03-04 rent {n}.50 EUR", str(4000 + 10 * (n % 30))), Answers.closed),
        (lambda n: (f"What is the digit sum of {n * n}?", str(sum(map(int, str(n * n))))), Answers.closed),
        (lambda n: (f"Invoice 12 of 2020: total ${n * 77 + 1000:,}.00", str(n * 77 + 1000)), Answers.spans),
        (lambda n: (f"a table for {n}", json.dumps({"people": n % 6} if n % 2 else {})), Answers.objects),
    ],
)
def test_files_that_look_like_another_kind(row, kind):
    assert kind_of([row(n) for n in range(600)]) is kind


def test_answers_that_need_no_reasoning_are_imitated_though_the_model_knows_them(chosen, tmp_path):
    config = chosen(*tasks(tmp_path, Answers.closed), solved=22, solved_at_once=20)
    assert (config.method.name, config.env.option("choices")) == ("sft", "auto")


def test_a_search_that_is_asked_for_may_reason_about_labels(chosen, tmp_path):
    config = chosen(*tasks(tmp_path, Answers.labels), "method=expert_iteration")
    assert (config.env.option("system_prompt"), config.env.option("choices")) == (settings.REASONING_PROMPT, [])
    assert config.sampling.max_tokens == 256


def test_problems_with_a_check_of_ones_own_are_searched_with_reasoning(small, monkeypatch, tmp_path):
    hinted = SimpleNamespace(success=False, outcome=0.0, turns=[SimpleNamespace(hint="The answer is 3.")])
    monkeypatch.setattr(settings, "trial", lambda _: [hinted])
    arguments = [*small, *tasks(tmp_path, Answers.results), "env.check=operator.eq"]
    config = choose(compose(arguments), given_keys(arguments))
    assert (config.method.name, config.env.option("system_prompt")) == ("expert_iteration", settings.REASONING_PROMPT)


def test_lists_of_tags_get_a_warning(chosen, tmp_path, said):
    chosen(*tasks(tmp_path, Answers.labels, [(word, ["bug", "ui"][: 1 + at % 2]) for at, word in enumerate(WORDS)]))
    assert "several labels in 60 rows" in said()


@pytest.mark.parametrize(("odd_rows", "method"), [(1, "sft"), (60, "expert_iteration")])
def test_one_mistyped_query_does_not_discard_the_others(chosen, tmp_path, odd_rows, method):
    with closing(sqlite3.connect(tmp_path / "d.sqlite")) as database:
        database.executescript("CREATE TABLE t (a); INSERT INTO t VALUES (1000)")
    pairs = [
        (f"over {n}?", "SELCT a" if at < odd_rows else f"SELECT a FROM t WHERE a > {n}") for at, n in enumerate(NUMBERS)
    ]
    _, file = tasks(tmp_path, Answers.texts, pairs)
    assert chosen("env=sql", f"env.database={tmp_path / 'd.sqlite'}", file).method.name == method


@pytest.mark.parametrize(
    ("more", "rate", "batch"),
    [
        (["+first_stage.max_minutes=5"], 1e-3, 16),
        (["+first_stage.steps=50"], 5e-4, 8),
        (["+first_stage.max_minutes=5", "train.lr=2e-5"], 2e-5, 16),
        (["+first_stage.max_minutes=5", "+first_stage.train.lr=2e-5"], 2e-5, 16),
    ],
)
def test_a_first_stage_of_sft_gets_sfts_recipe_and_both_stages_one_prompt(chosen, tmp_path, more, rate, batch):
    config = chosen(*tasks(tmp_path, Answers.objects), "method=grpo", "+first_stage.method=sft", *more)
    first = first_stage(config)
    assert (first.train.lr, first.train.tasks_per_step) == (rate, batch)
    assert first.env.option("system_prompt") == config.env.option("system_prompt") == ""
    assert config.train.lr <= 1e-4


def test_labels_are_imitated_and_the_users_keys_stay(chosen, tmp_path, said):
    config = chosen(*tasks(tmp_path, Answers.labels))
    assert said() == "Chose method=sft: the answers are labels, so they are imitated.\n"
    assert (config.method.name, config.method.sft_weight, config.method.rl_weight) == ("sft", 1, 0)
    assert (config.env.option("system_prompt"), config.env.option("choices")) == ("", "auto")
    assert (config.steps, config.train.passes, config.train.lr, config.train.decay_share) == (None, 1, 1e-3, 1)
    own = chosen(*tasks(tmp_path, Answers.labels), "train.lr=5e-4", "env.system_prompt=Sort.", "env.choices=[]")
    assert (own.train.lr, own.env.option("system_prompt"), own.env.option("choices")) == (5e-4, "Sort.", [])


@pytest.mark.parametrize(
    ("kind", "more", "rate"),
    [
        (Answers.results, ["method=rl"], 1e-4),
        (Answers.results, ["method=combine"], 1e-4),
        (Answers.results, ["method=grpo", "train.lr=5e-4"], 5e-4),
        (Answers.results, ["method=rl", "train.optimizer=muon"], 5e-4),
        (Answers.labels, ["method=rl"], 5e-4),
    ],
)
def test_rewards_move_free_replies_at_a_lower_rate(chosen, tmp_path, kind, more, rate):
    assert chosen(*tasks(tmp_path, kind), *more).train.lr == rate


def test_bare_results_are_never_imitated(chosen, tmp_path):
    config = chosen(*tasks(tmp_path, Answers.results), "max_minutes=3", solved=0)
    assert (config.method.name, config.method.imitation_weight, config.train.optimizer) == (
        "expert_iteration",
        1,
        "muon",
    )
    assert "step by step" in config.env.option("system_prompt")
    assert (config.sampling.max_tokens, config.steps, config.train.decay_share) == (256, None, 0.33)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "more", "solved", "method"),
    [
        (Answers.closed, (), 13, "sft"),
        (Answers.closed, (), 22, "expert_iteration"),
        (Answers.numbers, (), 0, "sft"),
        (Answers.objects, ("method=grpo",), 0, "grpo"),
        (Answers.labels, ("method.kl_weight=0.1",), 0, "combine"),
        (Answers.labels, ("reward=function", "reward.function=a.b"), 0, "combine"),
        (Answers.results, ("train.max_lag=1",), 0, "combine"),
    ],
)
def test_the_trial_and_the_users_settings_decide(chosen, tmp_path, kind, more, solved, method):
    assert chosen(*tasks(tmp_path, kind), *more, solved=solved).method.name == method


def test_a_long_reference_fits_the_reply(chosen, tmp_path):
    config = chosen(*tasks(tmp_path, Answers.texts), "method=rl")
    template = load_template(config.model)
    assert all(64 < len(template.encode_text(text)) < config.sampling.max_tokens for _, text in FILES[Answers.texts])


def test_a_game_gets_combine_as_if_it_were_named(chosen, small):
    named = to_plain(compose([*small, "method=combine"]))
    assert to_plain(chosen("method=combine")) == named
    assert to_plain(chosen()) | {"choice": named["choice"]} == named


def test_partial_rewards_are_not_thrown_away():
    assert _by_check([Episode(0, outcome=0.0), Episode(1, success=True, outcome=1.0)]).method == "expert_iteration"
    assert _by_check([Episode(0, outcome=0.4)]).method == "combine"
    assert _by_check([Episode(0, outcome=-3.0), Episode(1, outcome=-1.0)]).method == "combine"


def test_rare_answers_are_not_offered_since_they_may_be_held_out(chosen, tmp_path):
    arguments = tasks(tmp_path, Answers.labels)
    with (tmp_path / "labels.jsonl").open("a") as file:
        file.write(json.dumps({"question": "my cat is gone", "answer": "pets"}))
    config = chosen(*arguments)
    assert (config.method.name, config.env.option("choices")) == ("sft", [])


def test_a_scored_files_own_answers_are_not_its_choices(small, tmp_path):
    arguments = *small, *tasks(tmp_path, Answers.labels)
    run = claw.train(*arguments, "steps=0", "eval.episodes=2", "env.parallel=2")
    (tmp_path / "one.csv").write_text("question,answer\nwhere is my money,Refund\n")
    (subject,) = find_subjects([run.folder], EvaluationConfig(), [f"env.tasks={tmp_path / 'one.csv'}"])
    (plain,) = find_subjects([], EvaluationConfig(), list(arguments))
    assert (subject.config.env.option("choices"), plain.config.env.option("choices")) == (["card_lost", "Refund"], [])


@pytest.mark.parametrize(
    ("steps", "ends", "kept"), [(10, [4] + [10] * 19, [4]), (None, [4] + [10] * 19, [4] + [10] * 18 + [50])]
)
def test_more_steps_use_the_budget_that_is_left(steps, ends, kept):
    budget = "method=rl", "max_minutes=30"
    stored = to_plain(compose([*budget, f"steps={steps or 'null'}", f"train.schedule={ends}"]))
    assert resumed(stored, compose([*budget, "steps=50"]), {"steps"}).train.schedule == kept


def test_choices_come_from_the_answer_column(tmp_path):
    (file := tmp_path / "a.csv").write_text("question,answer\na,card_lost\nb,Refund\nc,refund\nd,Refund\n")
    env = QA(str(file), choices="auto")
    start = env.reset(2)
    assert (start.choices, start.label) == (("card_lost", "Refund"), "Refund")
    assert env.reference_reply() == "Refund"
    assert env.step("Answer: Card lost").info["predicted"] == "card_lost"
    assert "predicted" not in env.step("theft").info
    with pytest.raises(ValueError, match="or auto"):
        QA(str(file), choices="yes")


def test_the_default_prompt_holds_no_answer():
    assert not any(map(str.isdigit, compose(["env=qa", "env.tasks=a.csv"]).env.option("system_prompt")))


@pytest.mark.parametrize("seconds", [[1.0] * 99, [0.5] * 40 + [4.0] * 99, [25.0] * 9, [1.0] * 5 + [30.0] + [1.0] * 99])
def test_the_schedule_ends_within_the_budget_at_any_speed(monkeypatch, seconds):
    clock, config = SimpleNamespace(now=0.0), compose(["max_minutes=1", "steps=null"])
    monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=lambda: clock.now))
    fitted = schedule.Schedule(config, lambda: None, lambda: None)
    for step in count(1):
        clock.now += seconds[step - 1]
        fitted.advance(step)
        with fitted.paused():
            clock.now += 100
        if step == config.steps:
            break
    assert sum(seconds[:step]) <= 60 < sum(seconds[: step + 1])


def test_passes_need_a_file():
    with pytest.raises(ClawError, match="needs a file"):
        schedule.Schedule(compose(["train.passes=1"]), lambda: None, lambda: None)


def learned(folder):
    return [(row.get("train/lr"), row.get("train/loss")) for row in RunFolder(folder).metrics()]


@pytest.mark.slow
def test_a_run_by_the_clock_finishes_and_repeats_exactly(small, tmp_path, claw):
    command = "run", *small, *tasks(tmp_path, Answers.labels), "max_minutes=0.02", "eval.episodes=2", "env.parallel=2"
    claw(*command)
    run = RunFolder(tmp_path / "run")
    first, last = learned(run.path), run.metrics()[-1]
    assert (run.summary()["status"], run.config()["method"]["name"]) == ("finished", "sft")
    assert "eval/success" in last and last["step"] == run.config()["train"]["schedule"][-1]
    claw(*command, "method=auto")
    assert learned(run.path) == first
    claw("run", f"--config-path={run.path}", "run_dir=again", "max_minutes=99")
    assert learned(tmp_path / "again") == first
    claw(*command, f"steps={last['step'] + 2}")
    assert len(learned(run.path)) == len(first) + 2


@pytest.mark.slow
def test_the_real_trial_leads_to_a_search(small, tmp_path):
    quick = "sampling.max_tokens=2", "eval.episodes=2", "env.parallel=8", "train.episodes_per_task=2"
    run = claw.train(*small, *tasks(tmp_path, Answers.results), *quick, "train.passes=0.25")
    assert "0 of 2 in a trial" in RunFolder(run.folder).config()["choice"]["why"]
    assert (run.summary["status"], run.summary["step"]) == ("finished", 2)


def test_sft_sees_the_whole_file_and_measures_transformers_loss_on_the_rest(small, tmp_path, model_path):
    quick = "method=sft", "env=none", "train.min_steps=0", "eval.demonstrations=5"
    run = claw.train(*small, *quick, f"method.demonstrations={tasks(tmp_path, Answers.phrases)[1].partition('=')[2]}")
    seen = {row["turns"][0]["messages"][-1]["content"] for row in RunFolder(run.folder).episodes()}
    unseen = [pair for pair in FILES[Answers.phrases] if pair[0] not in seen]
    assert (len(unseen), run.summary["step"]) == (5, 8)
    model, template = transformers.AutoModelForCausalLM.from_pretrained(model_path), load_template(compose(small).model)
    losses = []
    for question, answer in unseen:
        chat = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        prompt, ids = template.demonstration(chat)
        logits = model(torch.tensor([prompt.ids + ids])).logits[0, len(prompt.ids) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, torch.tensor(ids), reduction="none").tolist()
    assert run.metrics[0]["validation/loss"] == pytest.approx(sum(losses) / len(losses), rel=0.01)
    assert run.metrics[-1]["validation/loss"] < run.metrics[0]["validation/loss"]


def test_an_earlier_sft_run_sets_nothing_aside():
    assert migrated({"method": {}, "env": {"name": "none"}})["eval"]["demonstrations"] == 0


@pytest.mark.slow
def test_a_sweeps_job_is_chosen_for_and_keeps_a_given_default(small, tmp_path, claw, said):
    quick = "max_minutes=0.01", "eval.episodes=2", "env.parallel=2"
    command = "run", "-m", *small, *tasks(tmp_path, Answers.labels), *quick, "train.tasks_per_step=8", "seed=0"
    claw(*command)
    (stored,) = (RunFolder(file.parent).config() for file in (tmp_path / "run").glob("*/config.yaml"))
    assert (stored["method"]["name"], stored["env"]["choices"], stored["steps"]) == ("sft", "auto", None)
    assert (stored["train"]["tasks_per_step"], stored["train"]["lr"], stored["choice"]["given"]) == (8, 1e-3, [])
    claw(*command)
    assert "finished already" in said()


@pytest.mark.parametrize(
    ("has_bf16", "width", "arguments", "dtype"),
    [
        (True, 576, [], "bfloat16"),
        (True, 576, ["method=rl"], "bfloat16"),
        (True, 576, ["hardware.dtype=float32"], "float32"),
        (True, 576, ["model.quantization=nf4"], "float32"),
        (True, 64, [], "float32"),
        (False, 576, [], "float32"),
    ],
)
def test_a_processor_that_has_bf16_uses_it(chosen, monkeypatch, tmp_path, has_bf16, width, arguments, dtype):
    monkeypatch.setattr(settings, "has_fast_bf16", lambda: has_bf16)
    transformers.LlamaConfig(hidden_size=width, num_attention_heads=2).save_pretrained(tmp_path / "model")
    assert chosen(f"model.path={tmp_path / 'model'}", *arguments).hardware.dtype == dtype
