"""A stored config means what it meant, whatever the defaults become, and holds no value of a variable."""

from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from claw.commands.evaluation.subjects import find_subjects
from claw.commands.resume import with_stored_settings
from claw.commands.stages import first_stage
from claw.config.checks import flatten
from claw.config.commands import EvaluationConfig
from claw.config.compose import compose, to_plain
from claw.config.stored import differences, given_keys, read, resumed
from claw.errors import ClawError
from claw.results.folder import RunFolder

SECRET, REFERENCE = "sk-0123456789", "${oc.env:CLAW_TEST_KEY}"
AGENT = "env=agent", "env.tasks=a.jsonl", f"env.command='python agent.py --key {REFERENCE}'"


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("CLAW_TEST_KEY", SECRET)


def plain(*arguments):
    return to_plain(compose(["hardware=cpu", *arguments]))


def resume(stored, *arguments):
    """The config that the command goes on with, and what makes it another run."""
    arguments = ["hardware=cpu", *arguments]
    config = resumed(stored := read(stored), compose(arguments), given_keys(arguments))
    return config, " ".join(differences(stored, config))


def from_a_release(values):
    del values["eval"]["validation_share"], values["eval"]["split_by"]
    for env in (values["env"], *values["env"].get("parts", {}).values()):
        env.pop("hold_out", None)
    return values


def store(path, values):
    path.mkdir(exist_ok=True)
    folder = RunFolder(path)
    folder.write_summary({"status": "interrupted"})
    folder.write_config(values)
    folder.checkpoints.save(0, lambda _: None)
    return path


def evaluated(path, *arguments, trust=False):
    return find_subjects([path], EvaluationConfig(checkpoint="base", trust=trust), list(arguments))[0].config


def test_the_same_command_resumes_with_the_defaults_that_it_began_with():
    then = "train.lr=0.5", "steps=7", "eval.every=3", "method.entropy_weight=0.3", "hardware.dtype=bfloat16"
    config, different = resume(plain("method=grpo", "model.path=a/b", *then), "method=grpo", "env=sokoban")
    assert (config.train.lr, config.steps, config.eval.every, config.method.entropy_weight) == (0.5, 7, 3, 0.3)
    assert (config.hardware.dtype, config.model.path, different) == ("bfloat16", "a/b", "")


def test_the_machine_and_the_place_come_from_the_command():
    stored = plain("env=chat", "env.host=0.0.0.0", "hardware.threads=9", "wandb.entity=theirs", "steps=3", "train.lr=1")
    config, different = resume(stored, "env=chat", "method=rl")
    assert (config.env.host, config.hardware.threads, config.wandb.entity) == ("127.0.0.1", None, None)
    assert (config.steps, config.train.lr, config.method.opd_weight, different) == (None, 1, 0, "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "now", "key"),
    [
        ("method=rl", "method=grpo", "method.name"),
        ("env=frozenlake", "env=sokoban", "env.name"),
        ("seed=1", "seed=0", "seed"),
        ("", "model=smollm2_360m", "model.path"),
        ("method.loss=theirs.loss", "", "method.loss"),
        ("reward=function reward.function=theirs.f", "", "reward._target_"),
        (f"method.hint_label={REFERENCE}", "", "method.hint_label"),
        ("+first_stage.method=sft +first_stage.steps=1", "", "first_stage.method"),
        ("experiment=sokoban", "experiment=sokoban_grid", "env.view"),
        (
            "experiment=sokoban_methods",
            "experiment=sokoban_methods experiment.settings.combine.lr=1",
            "train.lr",
        ),
        (
            "experiment=sokoban_credit +recipe=credit_ppo",
            "experiment=sokoban_credit +recipe=credit_grpo",
            "name",
        ),
        ("env=mix +env.parts.a=sql +env.parts.b=b.csv", "env=mix +env.parts.a=sql", "env.parts.b"),
        ("env=mix +env.parts.a=a.csv", "env=mix +env.parts.a=b.csv", "env.parts.a.tasks"),
    ],
)
def test_another_command_is_another_run(before, now, key):
    assert key in resume(plain(*before.split()), *now.split())[1]


@pytest.mark.parametrize(("split", "share"), [("test", 0), ("validation", 0.3)])
def test_a_run_of_a_release_keeps_its_split(split, share):
    command = f"eval.split={split}", "eval.held_out_share=0.3"
    config, different = resume(from_a_release(plain(*command, "wandb.transcripts=true")), *command)
    assert (config.eval.validation_share, config.eval.split_by) == (share, "survey")
    assert (config.env.option("hold_out"), config.wandb.transcripts, different) == ("shown", None, "")


@pytest.mark.slow
def test_the_games_in_a_mix_of_a_release_keep_theirs():
    command = "env=mix", "+env.parts.a=frozenlake", "+env.parts.b={name:sokoban,size:7}", "+env.parts.c=sql"
    config, different = resume(from_a_release(plain(*command)), *command)
    assert [part.get("hold_out") for part in config.env.parts.values()] == ["shown", "shown", None]
    assert (plain(*command)["env"]["parts"]["a"]["hold_out"], different) == ("layout", "")


def test_a_task_file_of_a_release_goes_on_showing_only_its_question(tmp_path):
    stored = from_a_release(plain("env=qa", "env.tasks=a.csv"))
    config, different = resume(stored, "env=qa", "env.tasks=a.csv")
    assert (config.env.option("prompt"), different) == ("{question}", "")
    assert evaluated(store(tmp_path, stored), "env.question=other").env.option("prompt") == "{other}"


def test_a_teacher_from_before_plain_distillation_goes_on_teaching_only_with_hints():
    del (stored := plain("method.teacher_path=other"))["method"]["hinted_only"]
    assert resume(stored, "method.teacher_path=other")[0].method.hinted_only


@pytest.mark.slow
def test_both_stages_keep_the_split_that_the_first_began_with(tmp_path):
    command = ["hardware=cpu", f"run_dir={tmp_path}", "+first_stage.method=sft", "+first_stage.steps=2"]
    store(tmp_path / "first_stage", from_a_release(to_plain(first_stage(compose(command)))))
    later = with_stored_settings(compose(command), given := given_keys(command))
    for stage in (later, first_stage(later, given)):
        assert (stage.eval.split_by, stage.env.option("hold_out")) == ("survey", "shown")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "change", "key", "value"),
    [
        ("env=terminal", "env.max_turns=8", "env.max_steps", 8),
        ("env=terminal env.max_steps=3", "env.max_turns=8", "env.max_steps", 3),
        ("env=sql", "env.max_turns=1", "env.tool", False),
        ("env=qa env.tasks=a.csv", "env.tools=[a.b]", "sampling.max_tokens", 256),
        ("env=mix +env.parts.a=terminal", "env.parts.a.max_turns=8", "env.parts.a.max_steps", 8),
    ],
)
def test_a_derived_value_follows_what_eval_changes(tmp_path, run, change, key, value):
    assert dict(flatten(to_plain(evaluated(store(tmp_path, plain(*run.split())), change))))[key] == value


def test_a_derived_value_follows_what_a_first_stage_changes():
    config = compose(["hardware=cpu", "+first_stage.steps=1", "+first_stage.env.choices=false"])
    assert (config.method.entropy_weight, first_stage(config).method.entropy_weight) == (0.3, 0)


def test_eval_takes_a_long_override(claw, tmp_path, monkeypatch):
    monkeypatch.setattr("claw.commands.evaluation.evaluate.evaluate", lambda *given: got.extend(given))
    got, long = [], f"env.system_prompt={'x' * 300}"
    claw("eval", str(store(tmp_path, plain("env=sql"))), long)
    assert evaluated(got[0][0], *got[2]).env.option("system_prompt") == "x" * 300


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "weight"),
    [
        *((f"method={name} env=sokoban", 0.3) for name in ("combine", "rl", "opd")),
        ("env=frozenlake", 0.05),
        *((change, 0) for change in ("env.choices=false", "env.grounding=true", "method=grpo", "method=sft")),
        ("env=frozenlake method=ppo", 0),
    ],
)
def test_the_entropy_bonus_is_only_for_choices_under_claws_own_methods(command, weight):
    assert plain(*command.split())["method"]["entropy_weight"] == weight


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        AGENT,
        ["engine=vllm", f"engine.extra_args=[--api-key,{REFERENCE}]"],
        [f"+env.options.token={REFERENCE}", "+method.options.copy=${env.options.token}"],
        ["env=mix", f"+env.parts.a={REFERENCE}"],
        [f"+env.token='${{oc.decode:{REFERENCE}}}'"],
        [f"+env.token='${{oc.env:CLAW_UNSET,{REFERENCE}}}'"],
    ],
)
def test_a_variable_is_used_and_never_stored(command, monkeypatch):
    config = compose(["hardware=cpu", *command])
    stored = to_plain(replace(config))
    assert SECRET in repr(config)
    assert SECRET not in str(stored)
    monkeypatch.delenv("CLAW_TEST_KEY")
    assert read(stored) == stored
    monkeypatch.setenv("CLAW_TEST_KEY", "another-key")
    config, different = resume(stored, *command)
    assert ("another-key" in repr(config), different) == (True, "")


def test_a_first_stage_stores_no_variable():
    first = first_stage(
        compose([*AGENT, "+first_stage.steps=1", f"+first_stage.method={{name:rl,hint_label:{REFERENCE}}}"])
    )
    assert (first.method.hint_label, SECRET in str(to_plain(first))) == (SECRET, False)


def test_a_number_from_a_variable_is_stored_by_its_value(monkeypatch):
    monkeypatch.setenv("CLAW_TEST_KEY", "3")
    assert plain(f"seed={REFERENCE}")["seed"] == 3


def test_a_value_that_a_release_stored_is_the_same_run_and_is_not_shown(monkeypatch):
    stored = yaml.safe_load(yaml.safe_dump(plain(*AGENT), width=999).replace(REFERENCE, SECRET))
    assert resume(stored, *AGENT)[1] == ""
    monkeypatch.setenv("CLAW_TEST_KEY", "another-key")
    assert resume(stored, *AGENT)[1] == f"env.command (another value there, python agent.py --key {REFERENCE} here)"


def test_a_stored_config_reads_variables_only_with_trust(tmp_path):
    store(tmp_path, plain("env=sql", f"env.system_prompt={REFERENCE}"))
    with pytest.raises(ClawError, match=r"env\.system_prompt=\$\{oc.*trust=true"):
        evaluated(tmp_path)
    assert evaluated(tmp_path, trust=True).env.option("system_prompt") == SECRET
    assert evaluated(tmp_path, "env.system_prompt=mine").env.option("system_prompt") == "mine"
    store(tmp_path, plain() | {"seed": REFERENCE})
    with pytest.raises(ClawError, match="Bad value for seed") as raised:
        evaluated(tmp_path)
    assert SECRET not in str(raised.value)


@pytest.mark.parametrize("setting", ["model.path=/{}", "seed={}"])
def test_an_error_shows_the_reference(claw, arguments, setting):
    with pytest.raises(SystemExit, match=r"CLAW_TEST_KEY|Bad value for seed") as raised:
        claw("run", *arguments, setting.format(REFERENCE))
    assert SECRET not in str(raised.value)


@pytest.mark.slow
def test_no_file_of_a_run_or_its_evaluation_holds_the_value(claw, arguments, env_url, monkeypatch):
    command = "run", *arguments, f"env.url={env_url}", f"+method.options.key={REFERENCE}"
    claw(*command, "steps=0")
    monkeypatch.setenv("CLAW_TEST_KEY", f"{SECRET}-2")
    claw(*command, "steps=1")
    claw("eval", "run", f"env.url={env_url}", "trust=true")
    files = {file.name: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()}
    assert [name for name, content in files.items() if SECRET.encode() in content] == []
    assert REFERENCE.encode() in files["config.yaml"] and REFERENCE.encode() in files["settings.yaml"]
