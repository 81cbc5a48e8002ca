"""Makes repair tasks in swe_repair/, under the current folder, by putting one-line bugs into real libraries.

It gets their source packages with pip, and runs their tests in claw's sandbox. README.md, beside it, has the method.
"""

import argparse
import difflib
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from claw.envs.swe.env import LIMITS
from claw.envs.swe.task import RepairTask
from claw.envs.swe.testbed import Testbed, find_python


class Library(NamedTuple):
    version: str
    package: str  # its folder in the source package
    tests: str
    sha256: str


LIBRARIES = {
    "toolz": Library(
        "1.2.0", "toolz", "toolz/tests", "9667a038e9d6ecba37995e26cb2f59ec6420b6ad8dd9677de59db9b956b08490"
    ),
    "funcy": Library("2.1", "funcy", "tests", "8979feb3de7120afd1d00e5a8eae810c1942e4bfbc91697151e9ee1e49f79284"),
    "cachetools": Library(
        "8.0.0", "src/cachetools", "tests", "5ed01bd676800d51f0025605e4fd8ad0891550513e7b0a4c3da478463764e5c3"
    ),
    "sqlparse": Library(
        "0.6.1", "sqlparse", "tests", "ca722573f848ff2d30e40ea30f53a104b7dea7635ea9285891263eb2c58fb6e7"
    ),
    "boltons": Library(
        "26.2.0", "boltons", "tests", "d39cfd15c1a1c3bd4d705c82252fa9edb8e4f5e8cc039f8e39afac7b1b47e92c"
    ),
    "more-itertools": Library(
        "11.2.1", "more_itertools", "tests", "cbf08fd0af284dc69718b9b76a8e6203df624d70209ea511e4219d350c856f63"
    ),
}
UNSEEN = "funcy"  # is never trained on
TEST_NEEDS = "pytest==9.2.0", "whatever==0.7"
TEST_SHARE = 0.12  # of the functions
FOLDER = Path("swe_repair")
AUTHOR = "prepare <prepare> 0 +0000"  # fixed, so that the commits are the same everywhere


def git(repo: Path, *words: str, given: bytes = b"") -> str:
    plain = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
    ran = subprocess.run(["git", "-C", repo, *words], input=given, stdout=subprocess.PIPE, check=True, env=plain)
    return ran.stdout.decode()


def unpack(name: str, library: Library, sources: Path) -> Path:
    """Returns a repository whose index holds the library as it was published."""
    archive = sources / f"{name.replace('-', '_')}-{library.version}.tar.gz"
    if not archive.exists():
        wanted = FOLDER / "wanted.txt"
        wanted.write_text(f"{name}=={library.version} --hash=sha256:{library.sha256}")
        pip = [FOLDER / "venv/bin/python", "-m", "pip", "download", "-q", "--no-deps", "--no-binary", name]
        subprocess.run([*pip, "-d", sources, "-r", wanted], check=True)
    if hashlib.sha256(archive.read_bytes()).hexdigest() != library.sha256:
        sys.exit(f"Error: {archive} is not the pinned file, by its SHA-256. Delete it, and try again.")
    repo = FOLDER / name
    shutil.rmtree(repo, ignore_errors=True)
    with tarfile.open(archive) as files:
        files.extractall(FOLDER, filter="data")
    (FOLDER / archive.name.removesuffix(".tar.gz")).rename(repo)
    git(repo, "init", "-q")
    git(repo, "add", "-Af")
    return repo


def find_bugs(repo: Path, tree: str, library: Library, testbed: Testbed) -> list[dict[str, Any]]:
    copy = testbed.copy(RepairTask(repo.name, repo, tree, (), (), "", ""), with_tests=False)
    plugin = Path(__file__).with_name("find_bugs.py").read_text()
    pytest = f"PACKAGE={library.package} python -m pytest -p find_bugs -qq --tb=line --rootdir=. {library.tests}"
    _, output = copy.run(f"cat > find_bugs.py <<'END_OF_FILE'\n{plugin}END_OF_FILE\n{pytest}")
    found = copy.read("cat bugs.json", 2**26)
    copy.close()
    if found is None:
        sys.exit(f"Error: the tests of {repo.name} did not run.\n{output}")
    return json.loads(found)


def tasks_of(repo: Path, library: Library, testbed: Testbed) -> Iterator[dict[str, Any]]:
    """Commits each bug on top of the published library, and yields its row."""
    tree = git(repo, "write-tree").strip()
    bugs = find_bugs(repo, tree, library, testbed)
    stream = []
    for number, bug in enumerate(bugs, 1):
        right = [line + "\n" for line in (repo / bug["file"]).read_text().removesuffix("\n").split("\n")]
        wrong = right.copy()
        wrong[bug["index"]] = bug["line"] + "\n"
        bug["patch"] = "".join(difflib.unified_diff(wrong, right, f"a/{bug['file']}", f"b/{bug['file']}"))
        data = "".join(wrong).encode()
        head = f'commit refs/heads/bug-{number}\nmark :{number}\ncommitter {AUTHOR}\ndata 0\nM 040000 {tree} ""\n'
        stream += [f"{head}M 644 inline {bug['file']}\ndata {len(data)}\n".encode(), data]
        stream.append(f"\n\nget-mark :{number}\n".encode())
    commits = git(repo, "fast-import", "--quiet", given=b"".join(stream)).split()

    for commit, bug in zip(commits, bugs, strict=True):
        failing = [test for test, error in bug["errors"].items() if error]
        yield {
            "repo": repo.name,
            "base_commit": commit,
            "problem_statement": f"A test fails with: {bug['errors'][failing[0]]}",
            "patch": bug["patch"],
            "test_patch": "",
            "FAIL_TO_PASS": failing,
            "PASS_TO_PASS": [test for test in bug["errors"] if test not in failing],
            "split_key": hashlib.sha256(bug["code"].encode()).hexdigest()[:16],
        }


def file_of(row: dict[str, Any]) -> str:
    if row["repo"] == UNSEEN:
        return "unseen"
    position = hashlib.sha256(row["split_key"].encode()).digest()[0] / 256
    return "test" if position < TEST_SHARE else "train"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, default=FOLDER / "sources", metavar="DIR", help="for the packages")
    sources = parser.parse_args().source
    if not (FOLDER / "venv/bin/pytest").exists():
        subprocess.run([sys.executable, "-m", "venv", FOLDER / "venv"], check=True)
        subprocess.run([FOLDER / "venv/bin/python", "-m", "pip", "install", "-q", *TEST_NEEDS], check=True)
    testbed = Testbed(find_python(str(FOLDER / "venv")), (".", "src"), replace(LIMITS, seconds=3600, memory_mb=1024))

    rows = []
    for name, library in LIBRARIES.items():
        found = list(tasks_of(unpack(name, library, sources), library, testbed))
        print(f"{name}: {len(found)} bugs in {len({row['split_key'] for row in found})} functions", flush=True)
        rows += found
    unseen = {row["split_key"] for row in rows if row["repo"] == UNSEEN}
    rows = [row for row in rows if row["repo"] == UNSEEN or row["split_key"] not in unseen]
    for file in ("train", "test", "unseen"):
        lines = [json.dumps(row) + "\n" for row in rows if file_of(row) == file]
        (FOLDER / f"{file}.jsonl").write_text("".join(lines))
        print(f"{FOLDER / file}.jsonl: {len(lines)} tasks")


if __name__ == "__main__":
    main()
