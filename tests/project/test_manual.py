"""The manual's examples work. Each guide's opening one runs on a tiny model, and every other run is composed."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing
from itertools import takewhile
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from chatting import BY_WORDS, Running
from claw import train
from claw.config.compose import compose
from claw.results.folder import RunFolder

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PAGES = sorted(path for path in (ROOT / "docs").glob("*.md") if path.name != "reference.md")
GUIDES = [path for path in PAGES if path.name not in ("architecture.md", "tested.md")]
RUN = re.compile(r"(?:claw run|claw check|scripts/run|python -m claw\.run) (.+)")
SMALL = "steps=1", "train.tasks_per_step=2", "eval.episodes=2", "sampling.max_tokens=4", "wandb.mode=disabled"


def tokens_of(page):
    return MarkdownIt("js-default").parse(page.read_text("utf-8"))


def lines_of(block):
    return block.content.replace("\\\n", "").splitlines()


def save_if_named(block):
    """A block that opens with a file's name is for the reader to save."""
    named = re.match(r"# (\S+\.\w+)\n", block.content)
    if named:
        Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
        Path(named[1]).write_text(block.content, "utf-8")
    return bool(named)


def is_in_examples(block):
    """The page then only shows a file that its commands use."""
    return any(block.content in path.read_text("utf-8") for path in (ROOT / "examples").rglob("*.py"))


class Reader:
    """Follows a page. Every run is made small, and is in this process, which has already imported torch."""

    def __init__(self, claw, model_path, stack):
        self.claw, self.stack, self.chat = claw, stack, None
        self.small = "hardware=cpu", "hardware.threads=1", f"model.path={model_path}", *SMALL

    def follow(self, block):
        if block.info == "bash":
            for line in lines_of(block):
                self.type(line)
        elif block.info == "python" and not save_if_named(block) and not is_in_examples(block):
            code = block.content.replace("http://127.0.0.1:30000", self.chat.url) if self.chat else block.content
            exec(code, {"__name__": "__main__"})

    def type(self, line):
        program, *words = shlex.split(line.replace("scripts/run", "claw run"), comments=True)
        if program != "claw":
            subprocess.run(line, shell=True, check=True)
        elif "env=chat" in words:  # it serves until it is stopped
            arguments = [*words[1:], *self.small, *BY_WORDS, "env.port=0"]
            self.chat = self.stack.enter_context(closing(Running(arguments)))
        elif words[0] == "run":
            self.claw(*words, *self.small, "train.episodes_per_task=2")
        else:
            self.claw(*words)


@pytest.fixture
def reader(claw, model_path, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    with ExitStack() as stack:
        reader = Reader(claw, model_path, stack)
        monkeypatch.setattr("claw.train", lambda *arguments, **named: train(*arguments, *reader.small, **named))
        yield reader


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_guides_opening_example_runs(reader, page):
    for token in takewhile(lambda token: token.tag != "h2", tokens_of(page)):
        if token.type == "fence":
            reader.follow(token)
    if reader.chat:
        assert reader.chat.turns()[0]["verdict"] == -1
        return
    runs = [RunFolder(path.parent) for path in Path("runs").glob("*/summary.json")]
    assert runs
    for run in runs:
        last = run.metrics()[-1]
        assert run.summary()["status"] == "finished"
        assert last["turns/received"] > 0
        assert not [key for key in last if "/failed/" in key]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "README.md"], ids=lambda page: page.stem)
def test_every_run_that_a_page_shows_has_valid_settings(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = []
    for token in tokens_of(page):
        if token.type == "fence" and not save_if_named(token):
            lines += lines_of(token)
        lines += [child.content for child in token.children or [] if child.type == "code_inline"]
    commands = list(filter(None, map(RUN.fullmatch, lines)))
    assert commands or page.stem in ("architecture", "tested")
    for command in commands:
        words = shlex.split(command[1], comments=True)
        if "-m" in words:  # a sweep's first job
            words = [word.partition(",")[0] for word in words if word != "-m"]
        compose(words)


def test_the_manual_stays_short():
    assert len(PAGES) <= 18
    assert sum(len(page.read_text("utf-8").split()) for page in PAGES) <= 20_000
