"""A run that resumes keeps its length and its precision, unless the command line says otherwise."""

import json
import subprocess
import sys

import pytest

from claw.commands.resume import keep_stored_settings
from claw.config.compose import compose
from claw.results.folder import RunFolder


@pytest.fixture
def begun(train):
    """As if the defaults had been 70 steps and bf16."""
    folder = RunFolder(train("steps=1", "hardware.dtype=bfloat16"))
    folder.write_config(folder.config() | {"steps": 70})
    return folder


@pytest.mark.slow
def test_only_what_is_left_to_a_default_is_kept(begun):
    def resumed(*overrides):
        config = compose(["hardware=cpu", f"run_dir={begun.path}", *overrides])
        keep_stored_settings(config, overrides)
        return config.steps, config.hardware.dtype

    assert resumed() == (70, "bfloat16")
    assert resumed("steps=5", "hardware.dtype=float32") == (5, "float32")
    assert resumed("hardware.device=cuda") == (70, "float32")
    begun.write_config(begun.config() | {"steps": 1})
    assert resumed()[0] == compose(["hardware=cpu"]).steps


def test_a_teacher_from_before_plain_distillation_goes_on_teaching_only_with_hints(begun):
    stored = begun.config()
    stored["method"] = {key: value for key, value in stored["method"].items() if key != "hinted_only"}
    begun.write_config(stored | {"method": stored["method"] | {"teacher_path": "other"}})
    keep_stored_settings(config := compose([f"run_dir={begun.path}", "method.teacher_path=other"]), [])
    assert config.method.hinted_only


@pytest.mark.slow
def test_the_command_resumes_in_the_precision_that_it_began_with(begun, arguments):
    subprocess.run([sys.executable, "-m", "claw.run", *arguments], check=True)
    summary = json.loads(begun.summary_file.read_text())
    assert (summary["step"], summary["hardware"]["dtype"]) == (2, "bfloat16")


@pytest.mark.slow
def test_a_length_in_the_users_own_file_is_obeyed(begun, tmp_path):
    RunFolder(own := tmp_path / "own").path.mkdir()
    RunFolder(own).write_config(begun.config() | {"steps": 2})
    subprocess.run([sys.executable, "-m", "claw.run", f"--config-path={own}"], check=True)
    assert json.loads(begun.summary_file.read_text())["step"] == 2
