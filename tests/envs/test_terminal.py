import json
import socket
import time
from contextlib import closing

import psutil
import pytest

from chatting import eventually
from claw.config.checks import construct
from claw.config.lent import lend
from claw.envs.terminal import Terminal, sandbox
from claw.envs.terminal.archives import pack_files
from claw.envs.terminal.chores import draw_chore
from claw.envs.terminal.sandbox import Folder, SandboxLimits
from claw.errors import ClawError
from claw.markup import COMMON
from claw.results.folder import RunFolder


def folder_of(**limits):
    return closing(Folder(pack_files({"in/a.txt": "text"}), SandboxLimits(**limits)))


def run(command, **limits):
    with folder_of(**limits) as folder:
        return folder.run(command)


def bash(command):
    return COMMON.write([{"name": "bash", "arguments": {"command": command}}])


def test_a_command_sees_its_folder_and_no_file_or_variable_of_the_user(tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", "my-secret")
    for path in (tmp_path.parent.parent, tmp_path.parent, tmp_path):
        path.chmod(0o755)
    (outside := tmp_path / "outside.txt").write_text("my-secret")
    status, output = run(f"cat in/a.txt; env; cat /proc/*/environ; ln -s {outside} link; cat link {outside} {__file__}")
    assert (status, output[:4], "my-secret" in output, output.count("No such file")) == (1, "text", False, 3)
    assert run("touch /usr/bin/x /x /dev/x").output.count("Read-only") == 3


def test_a_command_cannot_reach_a_server_on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        status, output = run(f"echo hi > /dev/tcp/127.0.0.1/{server.getsockname()[1]}")
        assert (status, "refused" in output) == (1, True)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("ending", ["true", "sleep 99", "kill -STOP $PPID 1; sleep 99"])
def test_nothing_outlives_a_command(ending):
    seconds = f"98.{time.time_ns()}"
    with folder_of(seconds=0.5) as folder:
        status, output = folder.run(f"touch made; setsid nohup sleep {seconds} >/dev/null 2>&1 & {ending}")
        eventually(lambda: all(seconds not in (p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])), 5)
        assert folder.run("ls").output == "in\nmade\n"
    assert (status, "may take 0.5 s" in output) == ((0, False) if ending == "true" else (137, True))


def test_memory_processes_disk_and_output_are_limited():
    assert "memory exhausted" in run("head -c 99M /dev/zero | tail -n 1", memory_mb=32).output
    assert "fork: retry" in run("for n in $(seq 20); do sleep 9 & done", processes=8, seconds=0.5).output
    assert "No space left" in run("for n in 1 2 3; do head -c 500K /dev/zero > $n; done", disk_mb=1).output
    assert run("stat -f -c %c .", disk_mb=1).output == "65792\n"  # the files that it may hold
    assert run("seq 100000", output_bytes=13).output == "[cut] 99999\n100000\n"
    assert run("echo a > /dev/stderr; touch /dev/shm/b; exit 3")[:2] == (3, "a\n")
    assert run("echo a\0b").status == 2


@pytest.mark.parametrize(
    "command", ["chmod 000 in/a.txt in; kill -KILL -1 1", "chmod 644 .", "chmod 0 .", "umount /work"]
)
def test_a_command_cannot_lose_the_folder_by_killing_or_locking_things(command):
    with folder_of() as folder:
        folder.run(command)
        assert folder.run("cat in/a.txt").output == "text"


def test_the_folder_stays_in_place_between_commands_and_goes_with_the_episode():
    env = Terminal()
    before = set(psutil.Process().children())
    env.reset(0)
    changed = env.step(bash("touch a /tmp/b; stat -c %z a")).observation.text
    assert env.step(bash("test ! -e /tmp/b && stat -c %z a")).observation.text == changed
    assert set(psutil.Process().children()) - before
    env.step("Done.")
    assert not set(psutil.Process().children()) - before


def test_without_a_sandbox_it_refuses_to_start(monkeypatch, tmp_path):
    monkeypatch.setattr("claw.envs.terminal.env.require_sandbox", sandbox.require_sandbox.__wrapped__)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ClawError, match="no bwrap"):
        Terminal()
    monkeypatch.setattr("shutil.which", lambda _: "/bin/false")
    with pytest.raises(ClawError, match="only in a sandbox, and it fails"):
        Terminal()


@pytest.mark.parametrize(
    "denial", ["setting up uid map: Permission denied", "loopback: Failed RTM_NEWADDR: Operation not permitted"]
)
def test_apparmors_denial_is_named_with_its_remedy(monkeypatch, denial):
    monkeypatch.setattr(sandbox, "SUPERVISOR", f"echo 'bwrap: {denial}' >&2; exit 1")
    with pytest.raises(ClawError, match=rf"(?s){denial}.*AppArmor.*userns.*apparmor_parser"):
        sandbox.require_sandbox.__wrapped__()


@pytest.mark.slow
def test_every_kind_of_chore_fails_undone_and_passes_after_its_solution():
    env, seeds = Terminal(), {draw_chore(seed).solution.split()[0]: seed for seed in range(99)}
    assert len(seeds) == 9
    for seed in seeds.values():
        env.reset(seed)
        assert env.step("Done.").reward == 0
        env.reset(seed)
        assert env.step(env.reference_reply()).observation.text == "Exit code 0"
        assert env.step("Done.").success


def test_claw_check_tries_a_solution_to_its_end(tmp_path):
    task = {"instruction": "Make the file a.", "check": "test -e a"}
    rows = [task | {"solution": "touch a"}, task | {"solution": "true"}]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with closing(Terminal(str(tmp_path / "tasks.jsonl"))) as env:
        right, wrong = (fault for _, fault in env.try_references())
    assert right is None
    assert wrong.endswith("gets 0")


def test_an_error_is_the_next_state_and_the_last_reply_is_checked(tmp_path, said):
    row = {"Instruction": "Make b.", "Files": json.dumps({"run.sh": "#!/bin/sh\ntouch b"}), "Check": "test -e b"}
    (tmp_path / "tasks.json").write_text(json.dumps([row]))
    env = construct(Terminal, {"tasks": str(tmp_path / "tasks.json"), "max_steps": 2}, "env")
    assert "test -e" not in json.dumps(env.reset(0).messages)
    assert "not shown" not in said()
    failed = env.step(bash("cat b"))
    assert (failed.observation.text, failed.info) == ("Exit code 1\ncat: b: No such file or directory", {"verdict": -1})
    last = env.step(bash("./run.sh"))
    assert (last.done, last.reward, last.success) == (True, 1, True)


@pytest.mark.parametrize("files", [{"../a": ""}, {"/a": ""}, {"a": "", "a/b": ""}, {"a": 1}, ["a"]])
def test_files_that_do_not_fit_a_folder_are_refused_with_their_row(tmp_path, files):
    (tmp_path / "tasks.jsonl").write_text(json.dumps({"instruction": "Go.", "check": "true", "files": files}))
    with pytest.raises(ClawError, match=r"tasks\.jsonl"):
        Terminal(str(tmp_path / "tasks.jsonl"))


def test_a_run_starts_sandboxes_only_for_commands_and_checks(train, monkeypatch):
    started, run_command = [], Folder.run
    monkeypatch.setattr(Folder, "run", lambda *given: started.append(1) or run_command(*given))
    with lend(Terminal) as name:  # so that it is served in this process
        folder = RunFolder(
            train(
                "env=terminal",
                "env.url=null",
                f"env._target_='{name}'",
                "steps=1",
                "sampling.max_tokens=2",
                "train.episodes_per_task=1",
            )
        )
    episodes = len(list(folder.episodes()))
    assert 0 < episodes <= len(started) <= episodes + 1  # one more tries the sandbox itself


def test_a_file_of_test_tasks_is_used_beside_generated_chores(tmp_path):
    (tmp_path / "test.csv").write_text("instruction,check\nMake a file.,test -e a\n")
    env = Terminal(test_tasks=str(tmp_path / "test.csv"))
    assert [env.reset(seed).text for seed in env.test_seeds()] == ["Make a file."]
    assert env.reset(0).text != "Make a file."
