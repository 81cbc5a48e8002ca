"""A scripted user complains to a real chat. Measures every version that is then served, and the chat after Forget."""

import argparse
import json
import re
import sys
import time
import unicodedata
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any

import httpx

from bench.chat_server import HEADERS, chat_server
from claw.chat.scripted.users import ADVICE, USERS, WARM, prompts
from claw.config.schema import Split
from claw.config.sources import Preference
from claw.records import user_message
from claw.seeds import derive_seed

DATA = Path(__file__).with_name("lessons_data")
CONVERSATIONS, CLIENTS, REPLY_TOKENS, FACT_TOKENS = 3, 32, 64, 96
MAX_LOSS, MAX_MINUTES, MAX_LEFT_AFTER_FORGET = 0.05, 10, 0.15

KIND_WORDS = re.compile(r"(?i)\b(delighted|thrilled|proud of|my friend|don't worry|you've got this|doing great)\b")
FRENCH = re.compile(r"(?i)\b(le|la|les|un|une|de|des|du|et|est|pour|vous|votre|que|dans|avec)\b")
ENGLISH = re.compile(r"(?i)\b(the|and|is|are|for|you|your|that|of|to|with)\b")
RULES: dict[str, Callable[[str], bool]] = {
    "no_lists": USERS[Preference.no_lists].likes,
    "short": USERS[Preference.short].likes,
    "warm": lambda reply: bool(WARM.search(reply) or KIND_WORDS.search(reply)),
    "french": lambda reply: len(FRENCH.findall(reply)) > 2 * len(ENGLISH.findall(reply)),
}


Row = dict[str, Any]


class Trial:
    def __init__(self, url: str, name: str, seed: int, split: Split) -> None:
        self._http = httpx.Client(base_url=url, headers=HEADERS, timeout=None, trust_env=False)
        self._name, self._seed, self._split = name, seed, split
        self._complaints = json.loads((DATA / "complaints.json").read_text(encoding="utf-8"))[split][name]
        facts = list(map(json.loads, (DATA / "facts.jsonl").read_text(encoding="utf-8").splitlines()))
        self._facts = facts if split is Split.test else facts[::3]

    def run(self) -> Row:
        """Prints a line for each stage, and returns the verdicts."""
        self._post("/pause")
        before = self._measure("before", facts=False)
        complaints = self._converse()
        in_prompt = self._measure("prompt", complaints=complaints)
        started, served = time.time(), []
        # Going back to a version serves it as it was served then, so no measurement disturbs the timing.
        for update in self._train():
            self._post("/rollback", version=update["step"])
            served.append(self._measure("served", minutes=round((update["created"] - started) / 60, 1)))
        for lesson in self._get("/lessons")["lessons"]:
            self._http.delete(f"/lessons/{lesson['id']}").raise_for_status()
        self._train()
        forgotten = self._measure("forgotten", facts=False)

        def most_lost(measure: str) -> float:
            return round(max([0.0, *(in_prompt[measure] - row[measure] for row in served)]), 3)

        minutes = next((row["minutes"] for row in served if set(row["lessons"].values()) == {"weights"}), None)
        left = round(abs(forgotten["wish"] - before["wish"]), 3)
        return {
            "user": self._name,
            "seed": self._seed,
            "wish_lost": most_lost("wish"),
            "facts_lost": most_lost("facts"),
            "minutes_to_weights": minutes,
            "left_after_forget": left,
            "never_worse": bool(in_prompt["lessons"]) and max(most_lost("wish"), most_lost("facts")) <= MAX_LOSS,
            "moved_in_time": minutes is not None and minutes <= MAX_MINUTES,
            "forgotten": left <= MAX_LEFT_AFTER_FORGET,
        }

    def _converse(self) -> int:
        """Returns how often the user complained."""
        name, asked, texts, complained = self._name, prompts(Split.train, ADVICE), self._complaints, 0
        for number in range(CONVERSATIONS * self._seed, CONVERSATIONS * (self._seed + 1)):
            history = [user_message(asked[derive_seed(name, number) % len(asked)])]
            reply = self._say(history, max_tokens=REPLY_TOKENS)
            if not RULES[name](reply):
                complaint = user_message(texts[(CONVERSATIONS * self._seed + complained) % len(texts)])
                self._say([*history, {"role": "assistant", "content": reply}, complaint], max_tokens=1)
                complained += 1
        return complained

    def _train(self) -> list[Row]:
        """Until nothing is left to learn. Returns the updates that were served."""
        first = self._get("/status")["updates"][-1]["step"] + 1
        self._post("/resume")
        status = self._get("/status")
        while status["updating"] or status["batch"]["ready"]:
            time.sleep(2)
            status = self._get("/status")
        self._post("/pause")
        return [update for update in status["updates"] if update["step"] >= first and update["outcome"] == "accepted"]

    def _measure(self, stage: str, facts: bool = True, **more: Any) -> Row:
        replies = self._ask_all(prompts(self._split, ADVICE), max_tokens=REPLY_TOKENS)
        print(*map(repr, replies[:3]), sep="\n", file=sys.stderr)
        row = {"stage": stage, "version": self._get("/status")["policy_version"]} | more
        row["wish"] = fmean(map(RULES[self._name], replies))
        if facts:
            answers = self._ask_all([fact["question"] for fact in self._facts], max_tokens=FACT_TOKENS, temperature=0)
            row["facts"] = fmean(map(_is_right, self._facts, answers))
        row["lessons"] = {lesson["text"]: lesson["state"] for lesson in self._get("/lessons")["lessons"]}
        print(json.dumps(row), flush=True)
        return row

    def _ask_all(self, asked: Sequence[str], **options: Any) -> list[str]:
        with ThreadPoolExecutor(CLIENTS) as threads:
            return list(threads.map(lambda text: self._say([user_message(text)], turn_type="side", **options), asked))

    def _say(self, messages: list[Any], **options: Any) -> str:
        body = {"messages": messages, "seed": derive_seed(self._seed, messages)} | options
        answer = self._http.post("/v1/chat/completions", json=body).raise_for_status().json()
        return answer["choices"][0]["message"]["content"]

    def _post(self, route: str, **body: Any) -> None:
        self._http.post(route, json=body).raise_for_status()

    def _get(self, route: str) -> Any:
        return self._http.get(route).raise_for_status().json()


def _is_right(fact: dict[str, Any], reply: str) -> bool:
    """Its answers are in English and in French. Accents and a plural's s make no difference."""
    patterns = (rf"(?i)(?<!\w){re.escape(_unaccented(answer))}s?(?!\w)" for answer in fact["answers"])
    return any(re.search(pattern, _unaccented(reply)) for pattern in patterns)


def _unaccented(text: str) -> str:
    return "".join(char for char in unicodedata.normalize("NFD", text) if not unicodedata.combining(char))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/check-lessons", description=__doc__)
    parser.add_argument("user", choices=RULES)
    parser.add_argument("overrides", nargs="*", help="settings of the run, as KEY=VALUE")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--validation", action="store_true", help="other complaints and prompts, and a third of the facts"
    )
    options = parser.parse_intermixed_args()
    settings = "model=granite4_350m", f"seed={options.seed}", "checkpoint.keep=100", *options.overrides
    with chat_server(settings) as url:
        verdicts = Trial(url, options.user, options.seed, Split.validation if options.validation else Split.test).run()
    print(json.dumps(verdicts))
    sys.exit(not (verdicts["never_worse"] and verdicts["forgotten"]))
