"""The server as VAGEN's trainer uses it."""

import base64
import io
import re
from collections import Counter

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.optimize import linear_sum_assignment

import toys
from claw.compat.vagen import VagenFrozenLake, VagenSokoban, replies, states
from claw.compat.vagen.games import RenderMode

PARTS = {"observation": "seen", "reasoning": "why", "prediction": "next"}
TAGS = ["<think>", "</think>", "<answer>", "</answer>"]
SHARED = {
    "format_reward": 0.5,
    "image_placeholder": "<image>",
    "special_token_list": TAGS,
    "action_sep": ",",
    "render_mode": "vision",
    "max_actions_per_step": 3,
    "min_actions_to_succeed": 5,
    "use_state_reward": False,
    "prompt_format": "grounding_worldmodeling",
    "grounding_reward_weight": 0.5,
    "worldmodeling_reward_weight": 0.5,
}
OWN = {
    "sokoban": {"dim_room": [6, 6], "num_boxes": 1, "max_steps": 100},
    "frozenlake": {"size": 4, "p": 0.8, "is_slippery": False, "desc": None},
}


def reply(moves, format_name="grounding_worldmodeling"):
    return replies.written(format_name, answer=moves, **PARTS)


def lake(**options):
    env = VagenFrozenLake(render_mode=RenderMode.text, desc=["SFFF", "HFFG"], **options)
    return env, env.reset(0)


@pytest.mark.parametrize(("name", "pixels"), [("sokoban", 96), ("frozenlake", 256)])
def test_an_episode_in_the_shapes_that_the_trainer_reads(name, pixels):
    http = toys.toy_server().test_client()
    configs = {"bare": {"env_name": name, "seed": 1}, "spelt": {"env_name": name, "env_config": SHARED | OWN[name]}}
    assert http.post("/environments", json={"ids2configs": configs}).json == {"success": True}
    bare, spelt = http.post("/batch/reset", json={"ids2seeds": dict.fromkeys(configs, 5)}).json["results"].values()
    assert (bare, bare[1], bare[0]["obs_str"].count("<image>")) == (spelt, {}, 1)
    (picture,) = bare[0]["multi_modal_data"]["<image>"]
    assert Image.open(io.BytesIO(base64.b64decode(picture["__pil_image__"]))).size == (pixels, pixels)

    _, reward, done, info = http.post("/batch/step", json={"ids2actions": {"bare": reply("Up")}}).json["results"][
        "bare"
    ]
    assert (type(reward), type(done), info["llm_raw_response"], info["actions"]) == (float, bool, reply("Up"), ["Up"])
    assert {part: info[f"{part}_content"] for part in PARTS} == PARTS
    assert {"llm_response", "think_content", "action_content", "format_correct", "is_format_rewarded"} <= set(info)
    assert set(info["metrics"]["turn_metrics"]) == {"action_is_valid", "action_is_effective"}
    assert http.post("/batch/reward", json={"env_ids": ["bare"]}).json == {"rewards": {"bare": 0.0}}


@given(st.integers(0, 2**31 - 1))
def test_a_board_is_solved_in_five_moves_for_vagens_rewards(seed):
    env = VagenSokoban(dim_room=[6, 7], render_mode=RenderMode.text)
    assert [len(row.split()) for row in env.reset(seed).board.splitlines()] == [7] * 6
    moves = [move.title() for move in env._game.best_moves()]
    steps = [env.step(reply(",".join(moves[at : at + 3]))) for at in range(0, len(moves), 3)]
    assert (len(moves) <= 5, steps[-1].done, steps[-1].success) == (True, True, True)
    assert sum(step.reward for step in steps) == pytest.approx(11 - 0.1 * len(moves) + 0.5 * len(steps))


@pytest.mark.parametrize(
    ("text", "column", "reward", "valid"),
    [
        (reply("Right, Right,Right,Down"), 3, 0.5, True),  # the first three
        (reply("Right,right,Right"), 1, 0, False),
        (reply("Down,Right"), 0, 0.5, True),  # the hole ends it
        (f"Sure! {reply('Right')}", 1, 0, True),
        (reply("Right", "free_think"), 0, 0, False),
        (reply(""), 0, 0, False),
    ],
)
def test_moves_run_in_order_and_only_a_clean_reply_is_paid(text, column, reward, valid):
    env, start = lake()
    assert " P \t _ \t _ \t _ \t\n O \t _ \t _ \t G \t" in start.text
    step = env.step(text)
    assert (env._game.player()[1], step.reward, step.info["turn_metrics"]["action_is_valid"]) == (column, reward, valid)


def test_ragens_rules():
    rules = {"action_sep": "||", "max_actions_per_step": 5, "format_reward": 0, "format_penalty": 0.1, "goal_reward": 1}
    env, start = lake(**rules, prompt_format="free_think", cell_format="{}", max_steps=4)
    assert "P___\nO__G" in start.text
    assert env.step(f"Sure! {reply('Right', 'free_think')}").reward == -0.1
    assert env.step(reply("Right || Right || Right || Down", "free_think")).reward == 1
    env.reset(0)
    step = env.step(reply("Up || Right || Right || Right || Down", "free_think"))
    assert (step.done, step.success) == (True, False)


@pytest.mark.parametrize("name", replies.FORMATS)
def test_each_formats_own_example_is_well_formed(name):
    env, _ = lake(prompt_format=name)
    assert env.step(env.system_prompt.partition("For example:\n")[2]).info["is_format_rewarded"]


@given(
    st.lists(st.sampled_from([*TAGS, *(f"<{end}{p}>" for p in PARTS for end in ("", "/")), "Up", ",", " "])).map(
        "".join
    )
)
@example("<answer>Up,Up,Up,Up</answer>")
def test_any_reply_can_be_read(text):
    for name in replies.THOUGHTS:
        info = replies.read(text, name, ",", 3, TAGS)
        assert len(info["actions"]) <= 3
        assert not info["format_correct"] or text.strip().endswith("</answer>")


@pytest.mark.parametrize("name", replies.THOUGHTS)
@settings(max_examples=200)
@given(st.data())
def test_doubled_and_stray_tags_are_read_as_a_backtracking_pattern_reads_them(name, data):
    """VAGEN asks whether the whole reply fits its format, and takes the moves from the first part that does."""
    pieces = re.findall("<[^>]+>|[^<]+", reply("Up", name))
    for _ in range(data.draw(st.integers(0, 3))):
        start, size, place = (data.draw(st.integers(0, len(pieces))) for _ in range(3))
        pieces[place:place] = data.draw(st.sampled_from([pieces[start : start + size], [" "], ["x"]]))
    text = "".join(pieces)
    pattern = re.sub("Up|seen|why|next", "(.*?)", reply("Up", name)).replace("><", r">\s*<")
    correct, found = re.fullmatch(pattern, text.strip(), re.S), re.search(pattern, text, re.S)
    moves = found.groups()[-1] if correct or (found and replies.THOUGHTS[name]) else ""
    info = replies.read(text, name, ",", 3, ())
    assert (info["format_correct"], info["action_content"]) == (bool(correct), moves.strip())


@pytest.mark.parametrize(
    ("style", "seen", "foreseen", "parts"),
    [
        (
            "",
            "The goal is below and to the right of me, and a hole is just below me.",
            "The goal is to my right and down. I am above and right of a hole.",
            (1, 1),
        ),
        ("", "The goal is below me.", "The goal is above me to the left.", (0.35, 0)),
        ("", "The goal is down right. A hole is below. A hole is above. A hole is left.", "Who knows?", (0.85, 0)),
        ("_symbolic", "P___\nO__G", "P _ _ _\nO _ _ G", (1, 0.85)),
        ("_structured", "{player: (0, 0), goal: (1, 3), holes: [(1, 0)]}", "{goal: (1, 3)}", (1, 0)),
    ],
)
def test_what_a_reply_sees_and_foresees_is_checked_against_the_board(style, seen, foreseen, parts):
    name = f"grounding_worldmodeling{style}"
    env, _ = lake(prompt_format=name, use_state_reward=True, worldmodeling_reward_weight=2.0)
    text = replies.written(name, observation=seen, reasoning="", prediction=foreseen, answer="Right")
    step = env.step(text)
    metrics = step.info["turn_metrics"]
    assert (metrics["grounding_reward"], metrics["worldmodeling_reward"]) == pytest.approx((parts[0] / 2, parts[1] * 2))
    assert step.reward == pytest.approx(0.5 + parts[0] / 2 + parts[1] * 2)
    assert env.step(f"Well, {text}").reward == 0  # not in the format


@given(st.integers(0, 1000), st.sampled_from(list(replies.STYLES)), st.text("PXO_# \n(),:01") | st.text())
def test_the_true_board_earns_the_whole_state_reward_and_no_text_earns_more(seed, style, text):
    env = VagenSokoban(num_boxes=2, render_mode=RenderMode.text)
    board = env.reset(seed).board
    cells = board.replace(" ", "").splitlines()
    assert (
        0
        <= states.state_score(text, style, cells, env.legend)
        <= states.state_score(board, "_symbolic", cells, env.legend)
        == 1
    )


@given(*[st.lists(st.tuples(st.integers(-1, 1), st.integers(-1, 1)), min_size=1, max_size=7)] * 2)
def test_half_credit_is_the_best_matching(said, true):
    credit = [[((a == c) + (b == d)) / 2 for c, d in true] for a, b in said]
    best = sum(credit[row][column] for row, column in zip(*linear_sum_assignment(credit, maximize=True), strict=True))
    assert states._f1(Counter(said), Counter(true), True) == pytest.approx(2 * best / (len(said) + len(true)))


@pytest.mark.parametrize(
    "text",
    [
        "The player is above the box and to the right of the target.",
        "Box is below me, target is left of me.",
        "I'm above the box. I'm right of the target.",
        "The box is right below me while the target is to my left.",
    ],
)
def test_true_statements_in_other_words_get_the_whole_score(text):
    assert states.state_score(text, "", ["OP", "_X"], VagenSokoban.legend) == 1


def test_two_things_may_share_a_verb():
    for text in ("The box and the target are left of me.", "The box is right next to me on the left. Target: left."):
        assert states.state_score(text, "", ["OXP"], VagenSokoban.legend) == 1
