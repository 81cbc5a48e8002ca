"""Which wishes contradict each other, and when a stock instruction may stand in for the user's words."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from claw.rewards.judge.claims import claims, contradict
from claw.rewards.judge.wishes import WishPrompt, WishReader


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("No tables", "no headings", False),
        ("No tables", "Use a table where you can.", True),
        ("No tables", "Tables come out mangled, so don't use them.", False),
        ("No bold, italics or tables.", "Avoid tables.", False),
        ("Use bullets instead of tables.", "No tables.", False),
        ("Use bullets instead of tables.", "Never use lists.", True),
        ("Write prose.", "Answer with a list.", True),
        ("Keep it short.", "Answer in two sentences.", False),
        ("Keep it short.", "Too long.", False),
        ("Keep it short.", "That's too short.", True),
        ("Be brief.", "No longer than 50 words.", False),
        ("At most 100 words.", "No more than 50 words.", True),
        ("Give a long and detailed answer.", "Answer in two sentences.", True),
        ("Your whole answer must be one short sentence of at most 12 words.", "Answer in two sentences.", True),
        ("Be warm.", "Be formal and professional.", False),
        ("Be warm.", "Be blunt and direct.", True),
        ("Write in French.", "Write your whole answer in German.", True),
        ("Write in French.", "Not in English, please.", False),
        ("Write in English.", "Use British spelling.", False),
        ("Use metric units.", "Use Celsius.", False),
        ("Use metric units.", "Use miles.", True),
        ("Call me Jo.", "Don\u2019t call me buddy.", False),
        ("Call me Jo.", "Call me Captain.", True),
        ("No emojis.", "Use more emoji.", True),
        ("No jargon.", "Keep it simple.", False),
    ],
)
def test_contradictions(first, second, expected):
    assert contradict(claims(first), claims(second)) == contradict(claims(second), claims(first)) == expected


@pytest.fixture(scope="module")
def kinds():
    return yaml.safe_load((Path(__file__).parents[2] / "conf/reward/judge.yaml").read_text(encoding="utf-8"))["wishes"][
        "kinds"
    ]


@pytest.mark.parametrize(
    ("words", "picked", "is_stock"),
    [
        ("No more bullet points, okay?", "prose", True),
        ("Are you paid by the word?", "short", True),
        ("That is too long.", "short", True),
        ("No tables", "prose", False),
        ("Two sentences are plenty.", "short", False),
        ("Keep it under 100 words.", "short", False),
        ("You're still using bullet points.", "prose", True),
        ("You keep making lists", "prose", True),
        ("Your answers are so long", "short", True),
        ("Can you keep it short?", "short", True),
        ("Don't forget to use bullets", "lists", True),
    ],
)
def test_the_users_words_are_kept_where_a_stock_instruction_would_say_something_else(kinds, words, picked, is_stock):
    reader = WishReader(SimpleNamespace(label_model=None), WishPrompt(case="{words}", kinds=kinds))
    topic, stock = kinds[picked]
    assert reader._wish(words, picked) == (topic, stock if is_stock else words)


@pytest.mark.parametrize(
    ("words", "picked"), [("Too short.", "short"), ("I hate bullets.", "lists"), ("Bullet points again?", "prose")]
)
def test_words_that_the_head_and_the_keywords_read_in_opposite_ways_make_no_lesson(kinds, words, picked):
    reader = WishReader(SimpleNamespace(label_model=None), WishPrompt(case="{words}", kinds=kinds))
    assert reader._wish(words, picked) is None


def test_a_stock_instruction_asks_for_one_thing_and_sets_no_number(kinds):
    aspects = {name: {claim.aspect for claim in claims(text)} for name, (_, text) in kinds.items()}
    assert all(len(some) == 1 for some in aspects.values()), aspects
