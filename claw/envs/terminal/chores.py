"""Small generated tasks about files. Each can be done with one command."""

import random
from typing import NamedTuple

WORDS = ["apple", "bridge", "candle", "desert", "engine", "forest", "garden", "harbor", "island", "jacket", "kettle"]
WORDS += ["ladder", "meadow", "needle", "orange", "pencil", "river", "silver", "temple", "valley", "window", "yellow"]


class Chore(NamedTuple):
    instruction: str
    files: dict[str, str]
    check: str
    solution: str


def draw_chore(seed: int) -> Chore:
    rng = random.Random(seed)
    first, second, new, word, other = rng.sample(WORDS, 5)
    source, extra, target = f"{first}.txt", f"{second}.txt", f"{new}.txt"
    lines = [*rng.choices(WORDS, k=rng.randint(4, 8)), word]
    rng.shuffle(lines)
    more = rng.sample(WORDS, 3)
    files = {source: "\n".join(lines) + "\n", extra: "\n".join(more) + "\n", f"{other}.log": "started\n"}

    def holds(name: str, expected: list[str]) -> str:
        return f'[ "$(cat {name})" = "$(printf \'%s\\n\' {" ".join(expected)})" ]'

    count, replaced = rng.randint(2, 4), [other if line == word else line for line in lines]
    chores = [
        (f"Rename {source} to {target}.", f"{holds(target, lines)} && [ ! -e {source} ]", f"mv {source} {target}"),
        (
            f"Move {source} into a new folder named {new}.",
            f"{holds(f'{new}/{source}', lines)} && [ ! -e {source} ]",
            f"mkdir {new} && mv {source} {new}",
        ),
        (
            f"Delete the .log files, and keep {source} and {extra}.",
            f"[ ! -e {other}.log ] && {holds(source, lines)} && {holds(extra, more)}",
            "rm *.log",
        ),
        (
            f"Write the lines of {source} to {target}, sorted.",
            holds(target, sorted(lines)),
            f"sort {source} > {target}",
        ),
        (
            f"Write the first {count} lines of {source} to {target}.",
            holds(target, lines[:count]),
            f"head -n {count} {source} > {target}",
        ),
        (
            f"Write the number of lines in {source} to {target}, and nothing else.",
            holds(target, [str(len(lines))]),
            f"wc -l < {source} > {target}",
        ),
        (
            f"Write the lines of {source} that contain {word} to {target}.",
            holds(target, [word] * lines.count(word)),
            f"grep {word} {source} > {target}",
        ),
        (f"Replace {word} with {other} in {source}.", holds(source, replaced), f"sed -i s/{word}/{other}/g {source}"),
        (f"Add the lines of {extra} to the end of {source}.", holds(source, lines + more), f"cat {extra} >> {source}"),
    ]
    instruction, check, solution = rng.choice(chores)
    return Chore(instruction, files, check, solution)
