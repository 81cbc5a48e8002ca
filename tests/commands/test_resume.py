"""A run that resumes keeps its settings, unless the command line says otherwise."""

import json
import subprocess
import sys

import pytest

from claw.results.folder import RunFolder


@pytest.fixture
def begun(train):
    """As if the defaults had been 70 steps and bf16."""
    folder = RunFolder(train("steps=1", "hardware.dtype=bfloat16"))
    folder.write_config(folder.config() | {"steps": 70})
    return folder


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
