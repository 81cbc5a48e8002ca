"""What a run says when it goes nowhere, or has been better."""

import json

import pytest

from claw.results.health import checkpoint_advice, diagnose

PLAYED = {"rollout/episodes": 8, "rollout/success": 0.0, "rollout/outcome": 0.0, "signal/hint_only": 8}


@pytest.mark.parametrize(
    ("row", "steps", "words"),
    [
        (PLAYED, 5, "method=sft"),
        (PLAYED, 4, None),
        (PLAYED | {"rollout/success": 0.125}, 5, None),
        (PLAYED | {"rollout/truncated_share": 0.9}, 5, "sampling.max_tokens"),
        (PLAYED | {"memory/solved": 3}, 5, None),
        ({"validation/success": 0.0}, 10, None),
        ({"validation/success": 0.0}, 20, "train for longer"),
    ],
)
def test_solving_nothing_for_a_while_gets_its_remedy(row, steps, words):
    finding = diagnose([{"eval/success": 0.0}, *[row] * steps], steps, "float32", False).get("unsolved")
    assert words in finding if words else finding is None


def test_a_rising_outcome_and_a_chat_are_not_stuck():
    rising = [{"eval/success": 0.0}, *(PLAYED | {"rollout/outcome": step / 10} for step in range(5))]
    assert diagnose(rising, 5, "float32", False) == diagnose([{}, *[PLAYED] * 5], 5, "float32", False) == {}


@pytest.mark.parametrize(
    ("scores", "tasks", "words"),
    [
        ((0.1, 0.8, 0.6), 100, "was 0.80 at step 1, and ended at 0.60. Use that checkpoint"),
        ((0.1, 0.8, 0.7), 10, None),
        ((0.1, 0.8, 0.78), 10_000, None),
        ((0.5, 0.2, 0.1), 100, "Training did harm"),
        ((0.1, 0.5, 0.8), 100, None),
    ],
)
def test_only_a_clear_fall_gets_advice(scores, tasks, words):
    rows = [{"step": at, "validation/success": one, "validation/episodes": tasks} for at, one in enumerate(scores)]
    advice = checkpoint_advice(rows)
    assert words in advice if words else advice is None


def test_where_nothing_is_ever_right_the_loss_chooses_the_checkpoint():
    rows = [{"step": at, "validation/success": 0.0, "validation/loss": one} for at, one in enumerate((3.0, 1.2, 1.5))]
    assert "Validation loss was 1.20 at step 1, and ended at 1.50. Use that" in checkpoint_advice(rows)


@pytest.mark.slow
def test_a_run_shows_its_replies_and_says_once_that_it_solves_nothing(train, said, tmp_path):
    rows = ({"question": f"Name animal {number}.", "answer": "okapi"} for number in range(30))
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    train(
        "method=combine", "env=qa", f"env.tasks={tmp_path}/a.jsonl", "env.url=null", "sampling.max_tokens=2", "steps=6"
    )
    lines = said().splitlines()
    (warning,) = (line for line in lines if "Nothing has been solved" in line)
    assert 'Asked: "Name animal' in warning
    assert sum(line.startswith('  Asked: "Name animal') and "Reply:" in line for line in lines) == 2
