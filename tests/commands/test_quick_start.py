"""Help and a mistyped file name wait for none of the libraries that take seconds to import."""

import subprocess
import sys

import pytest
from hydra.core.config_store import ConfigNode

from claw.commands.inputs import refuse_missing_files
from claw.config.compose import compose
from claw.errors import ClawError

HEAVY = {"torch", "transformers", "peft", "wandb", "datasets", "pyarrow", "pandas", "matplotlib", "sympy", "ray"}
HEAVY |= {"numpy", "scipy", "optuna", "flask"}


@pytest.mark.parametrize(
    ("given", "answer"), [(["--help"], "max_tokens"), (["env=qa", "env.tasks=typo.csv"], "There is no file typo.csv")]
)
def test_no_heavy_library_is_imported(tmp_path, given, answer):
    command = [sys.executable, "-X", "importtime", "-m", "claw", "run", *given]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert answer in done.stdout + done.stderr
    assert "hydra" in imported
    assert not imported & HEAVY
    assert not list(tmp_path.iterdir())


def test_help_does_not_copy_every_config_for_each_group(claw, monkeypatch, capsys):
    copied = []
    monkeypatch.setattr(ConfigNode, "__deepcopy__", lambda node, _: copied.append(node.name) or node, raising=False)
    with pytest.raises(SystemExit):
        claw("run", "--help")
    assert "sokoban_methods" in capsys.readouterr().out
    assert copied == []


@pytest.mark.parametrize(
    "given",
    [
        ["env=terminal", "env.test_tasks=typo.csv"],
        ["env=agent", "env.command=true", "env.tasks=typo.csv"],
        ["env=mix", "+env.parts.sums=typo.csv"],
        ["env=none", "method=sft", "method.demonstrations=typo.csv"],
    ],
)
def test_each_setting_that_names_a_task_file_is_checked(given):
    with pytest.raises(ClawError, match=r"There is no file typo\.csv"):
        refuse_missing_files(compose(given))


@pytest.mark.parametrize("tasks", ["reasoning_gym:chain_sum", "owner/name", "hf:name"])
def test_a_name_that_is_no_path_is_left_to_its_reader(monkeypatch, tasks):
    read = []
    monkeypatch.setattr("claw.commands.inputs.read_tasks", read.append)
    refuse_missing_files(compose(["env=qa", f"env.tasks={tasks}"]))
    assert read == []
