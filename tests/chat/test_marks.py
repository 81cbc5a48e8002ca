"""When one version's replies count as following a lesson as well as another's."""

import pytest

from claw.chat.lessons.marks import Marks
from claw.records import Completion, Prompt, Turn


def replies(strong, halfway, ignoring):
    ids = [(1, 2)] * strong + [(1,)] * halfway + [(3,)] * ignoring
    return [Turn([], Prompt(()), Completion(one, (0.0,) * len(one), 1.0, 0, "stop"), "") for one in ids]


@pytest.mark.parametrize(
    ("counts", "is_reached"),
    [((12, 12, 0), True), ((11, 13, 0), False), ((13, 10, 1), False), ((17, 6, 1), True), ((22, 0, 2), False)],
)
def test_only_a_clear_gain_makes_up_for_a_loss_and_only_for_one_reply(counts, is_reached):
    marks = Marks(weights=[(1, 1.0), (2, 1.0)], plain_score=0.0)
    marks.bar = marks.shares(replies(12, 12, 0))
    assert marks.bar == [1.0, 0.5]
    assert marks.reached_by(replies(*counts)) is is_reached
