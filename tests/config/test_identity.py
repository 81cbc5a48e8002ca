"""What a resume may change."""

import pytest

from claw.config.compose import compose, to_plain
from claw.config.identity import identity


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "change", "allowed"),
    [
        ("env=sokoban", "steps=3 eval.every=1 checkpoint.keep=9 wandb.mode=offline env.retries=0", True),
        ("engine=vllm", "engine.timeout_s=1 engine.replicas=2 hardware.learners=2 engine.extra_args=[a]", True),
        ("reward=judge", "reward.timeout_s=1 reward.url=http://127.0.0.1:9", True),
        ("env=agent", "env.limits.requests=1 env.group_wait_steps=9 env.port=1", True),
        ("env=chat", "train.lr=1 method.kl_weight=0 env.gate.prompts=[] reward.max_chars=99", True),
        ("env=scripted_user", "train.lr=1", False),
        ("env=sokoban", "+env.host=mine", False),
        ("env=sokoban", "hardware.dtype=bfloat16", False),
        ("reward=judge", "reward.votes.count=1", False),
        ("env=agent", "env.success_at=0", False),
    ],
)
def test_only_adjustable_keys_leave_it_the_same_run(run, change, allowed):
    before, after = (identity(to_plain(compose([run, *more])), resuming=True) for more in ([], change.split()))
    assert (before == after) == allowed
