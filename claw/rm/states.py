"""What a reward model is shown of an episode."""

from claw.records import Message


def state_of(conversation: list[Message], turns: int) -> list[Message]:
    """What follows a lone reply is its grade, such as "Right.", and a model that saw it would learn nothing else."""
    return conversation[:-1] if turns == 1 and conversation[-1]["role"] != "assistant" else conversation
