"""Every setting, with its type, default and bounds. The files in conf/ change a few of them each."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from omegaconf import MISSING

USUAL_EVAL_EPISODES = 64


def number(default: Any, **bounds: float) -> Any:
    """A field that must be `at_least`, `above`, `at_most` or `below` something."""
    return field(default=default, metadata=bounds)


class Credit(StrEnum):
    token = "token"  # every turn gets the episode's return
    step = "step"  # every turn gets the discounted return from there on
    stepwise = "stepwise"  # the episode's return and the turn's verdict, standardised among turns of the same number


class Distillation(StrEnum):
    top_k = "top_k"
    sampled_token = "sampled_token"
    forward_kl = "forward_kl"


class Optimizer(StrEnum):
    adamw = "adamw"
    muon = "muon"


class Tuning(StrEnum):
    lora = "lora"
    full = "full"


class Split(StrEnum):
    test = "test"
    validation = "validation"
    train = "train"


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


class WandbMode(StrEnum):
    auto = "auto"
    offline = "offline"
    disabled = "disabled"


@dataclass
class MethodConfig:
    name: str = MISSING
    rl_weight: float = number(1.0, at_least=0)
    opd_weight: float = number(1.0, at_least=0)
    group_weight: float = number(1.0, at_least=0)
    verdict_weight: float = number(1.0, at_least=0)
    verdict_centring: float = number(0.0, at_least=0, below=1)  # at 1, verdicts that all agree would teach nothing
    credit: Credit = Credit.token
    discount: float = number(0.9, at_least=0, at_most=1)
    divide_by_deviation: bool = False
    keep_groups_share: float = number(1.0, above=0, at_most=1)
    clip_low: float = number(0.2, at_least=0, at_most=1)
    clip_high: float = number(0.28, at_least=0)
    entropy_weight: float = number(0.0, at_least=0)
    kl_weight: float = number(0.0, at_least=0)
    distillation: Distillation = Distillation.top_k
    top_k: int = number(50, at_least=1)
    max_pull_nats: float = number(2.0, above=0)
    hint_label: str = "Hint: "
    teacher_path: str | None = None
    advantages: str = "claw.learn.advantages.assign_advantages"
    loss: str = "claw.learn.loss.token_losses"
    options: dict[str, Any] = field(default_factory=dict)  # for functions of your own in those two places

    @property
    def other_teacher(self) -> str | None:
        return self.teacher_path if self.opd_weight else None

    @property
    def reads_base(self) -> bool:
        return bool(self.kl_weight or (self.opd_weight and not self.teacher_path))

    def learns_from(self, unequal: bool, judged: bool, hinted: bool) -> bool:
        """Whether a group teaches anything, by what it has: unequal outcomes, a verdict, a hint."""
        rewarded = (self.group_weight and unequal) or (self.verdict_weight and judged)
        return bool((self.rl_weight and rewarded) or (self.opd_weight and hinted))


@dataclass
class EnvConfig:
    """How episodes are played. Any other key under `env` is an option of the environment's class."""

    _target_: str = MISSING
    name: str = MISSING
    max_turns: int = number(1, at_least=1)
    history_turns: int | None = number(None, at_least=0)
    agent: str | None = None  # a class that turns observations into messages, and replies into actions
    agent_args: dict[str, Any] = field(default_factory=dict)
    max_prompt_tokens: int | None = number(None, at_least=1)
    max_response_tokens: int | None = number(None, at_least=1)  # all the replies of an episode
    max_seconds: float | None = number(None, above=0)
    parallel: int = number(256, at_least=1)  # episodes under way
    lockstep: bool = True  # all wait for the slowest at each turn, so that a run repeats exactly
    servers: int = number(1, at_least=1)  # that the run starts
    url: str | None = None
    port: int = number(0, at_least=0, at_most=65535)
    timeout_s: float = number(60.0, above=0)
    retries: int = number(2, at_least=0)
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class HardwareConfig:
    name: str = MISSING
    device: str = "cpu"
    dtype: Dtype = Dtype.float32
    threads: int | None = number(None, at_least=1)
    micro_batch_tokens: int = number(640, at_least=1)
    memory_gb: float | None = number(None, above=0)  # of each device. None is all of it
    learners: int | None = number(0, at_least=0)  # FSDP2 ranks. 0 learns in the run's process; None is half the GPUs
    cluster: str | None = None  # Ray's: local, auto or an address

    @property
    def spare_device(self) -> str:
        """For a judge or a reward model. Ranks and replicas take whole GPUs, and leave none for it."""
        return self.device if self.learners == 0 else "cpu"

    @property
    def on_this_machine(self) -> bool:
        return self.cluster in (None, "local")


@dataclass
class EngineConfig:
    _target_: str = MISSING
    name: str = MISSING
    max_parallel_replies: int = number(64, at_least=1)


@dataclass
class EmbeddedConfig(EngineConfig):
    cache_tokens: int = number(16384, at_least=1)


@dataclass
class VllmConfig(EngineConfig):
    url: str | None = None
    port: int = number(0, at_least=0, at_most=65535)
    executable: str = "vllm"
    replicas: int | None = number(None, at_least=1)  # None is as many as the learners leave GPUs for
    tensor_parallel: int = number(1, at_least=1)
    gpu_memory_share: float | None = number(None, above=0, at_most=1)  # None is worked out from the model
    start_timeout_s: float = number(900.0, above=0)
    timeout_s: float = number(600.0, above=0)
    extra_args: list[str] = field(default_factory=list)


@dataclass
class ModelConfig:
    path: str = MISSING
    context_tokens: int = number(8192, at_least=32)
    template_args: dict[str, Any] = field(default_factory=dict)
    tuning: Tuning = Tuning.lora
    lora_rank: int = number(16, at_least=1)
    lora_alpha: int = number(32, at_least=1)
    lora_layers: list[str] = field(default_factory=list)


@dataclass
class SamplingConfig:
    temperature: float = number(1.0, at_least=0)
    max_tokens: int = number(64, at_least=1)
    ignore_eos: bool = False


@dataclass
class TrainConfig:
    optimizer: Optimizer = Optimizer.adamw
    lr: float = number(5e-4, at_least=0)
    warmup_steps: int = number(0, at_least=0)
    decay_steps: int | None = number(None, at_least=1)
    beta1: float = number(0.9, at_least=0, below=1)
    beta2: float = number(0.99, at_least=0, below=1)
    weight_decay: float = number(0.0, at_least=0)
    max_grad_norm: float = number(1.0, above=0)
    tasks_per_step: int = number(8, at_least=1)
    episodes_per_task: int = number(4, at_least=1)
    max_lag: int = number(0, at_least=0)  # updates between a reply and the one that learns from it


@dataclass
class EvalConfig:
    every: int = number(10, at_least=1)
    episodes: int | None = number(None, at_least=1)  # None is all of a test file, and else USUAL_EVAL_EPISODES
    episodes_per_task: int = number(1, at_least=1)
    temperature: float = number(0.0, at_least=0)
    split: Split = Split.test
    held_out_share: float = number(0.2, at_least=0, below=0.5)


@dataclass
class CheckpointConfig:
    every: int = number(10, at_least=1)
    keep: int = number(2, at_least=1)


@dataclass
class WandbConfig:
    mode: WandbMode = WandbMode.auto
    project: str = "claw"
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    transcripts: bool = True


@dataclass
class ExperimentConfig:
    name: str | None = None
    claim: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # for its other keys to refer to
    then: list[str] = field(default_factory=list)  # claw commands for the finished run, which is {run_dir} in them


@dataclass
class Config:
    method: MethodConfig = MISSING
    env: Any = MISSING  # becomes an EnvConfig once its options are set apart, or a source's own settings
    reward: Any = MISSING  # a `_target_`, and that scorer's options
    hardware: HardwareConfig = MISSING
    engine: EngineConfig = MISSING
    model: ModelConfig = MISSING
    seed: int = number(0, at_least=0)
    steps: int | None = number(100, at_least=0)  # None goes on until it is stopped
    run_dir: str = MISSING
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    experiment: ExperimentConfig = field(default_factory=ExperimentConfig)
