import pytest

from claw.config.compose import compose
from claw.errors import ClawError

CONFLICTS = {
    "method=opd method.dual_clip=3": "does nothing with method.rl_weight=0",
    "method=sft method.ratio=sequence": "does nothing with method.rl_weight=0",
    "method=sft method.opd_weight=1": "first_stage.method=sft",
    "method=sft train.max_lag=1": "SFT samples no replies",
    "method=sft env=chat": "does not serve a chat",
    "method=dapo env=agent": "Set env.tasks",
    "method=sft method.entropy_weight=0.3": "add env=none",
    "method=sft env=none method.kl_weight=1 method.kl_estimator=k3": "needs sampled tokens",
    "method=rl method.demonstrations=chats.jsonl": "needs method=sft",
    "env=none": "needs method=sft",
    "train.updates_per_batch=33": "has 32 episodes",
    "method=grpo train.episodes_per_task=1": "train.episodes_per_task is 1",
    "method=gspo env=chat": "env.candidates is 1",
    "method=rloo method.credit=stepwise": "its own baseline",
    "method=dapo env=chat env.candidates=2": "method.dynamic_sampling=0",
    "method=cispo method.dual_clip=9": "no dual clip",
    "method=cispo method.ratio=product": "token or sequence",
    "method=dapo method.dual_clip=1.1": "which is 1.28",
}


@pytest.mark.slow
@pytest.mark.parametrize("arguments", CONFLICTS, ids=range(len(CONFLICTS)))
def test_settings_that_make_no_sense_together_are_refused_as_they_are_read(arguments):
    with pytest.raises(ClawError, match=CONFLICTS[arguments]):
        compose(arguments.split())
