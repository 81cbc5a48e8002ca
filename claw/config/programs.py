"""The settings of `env=agent`."""

from dataclasses import dataclass, field

from omegaconf import MISSING

from claw.config.schema import number
from claw.config.serving import EndpointLimits


@dataclass
class ProgramsConfig:
    _target_: str = MISSING
    name: str = MISSING
    command: str | None = None  # None waits for programs that you start yourself
    tasks: str | None = None  # None leaves the choice of tasks to them
    test_tasks: str | None = None
    split: str | None = None
    test_split: str | None = None  # of test_tasks, or else of tasks
    question: str | None = None  # the column that makes two rows one task
    encoding: str | None = None
    host: str = "127.0.0.1"
    port: int | None = number(None, at_least=0, at_most=65535)  # None is any with a command, and else AgentJet's
    parallel: int = number(16, at_least=1)
    timeout_s: float = number(600.0, above=0)
    retries: int = number(2, at_least=0)
    success_at: float = 1.0
    group_wait_steps: int = number(2, at_least=0)
    limits: EndpointLimits = field(default_factory=EndpointLimits)
