"""The settings of the commands other than `claw run`."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from omegaconf import MISSING

from claw.config.schema import number
from claw.config.serving import Serving


@dataclass
class ServerConfig(Serving):
    """`claw serve-env`"""

    port: int = number(5000, at_least=0, at_most=65535)
    timeout_s: float = number(60.0, above=0)
    envs: dict[str, str] = field(default_factory=dict)  # name -> class, beside the built-in ones
    options: dict[str, Any] = field(default_factory=dict)  # name -> the options that its environments start from
    workers: int = number(64, at_least=1)
    idle_s: float = number(3600.0, above=0)
    max_envs: int = number(20_000, at_least=1)


@dataclass
class ModelPath:
    path: str = MISSING


@dataclass
class RewardServerConfig(Serving):
    """`claw serve-rm`"""

    model: ModelPath = field(default_factory=ModelPath)
    port: int = number(28080, at_least=0, at_most=65535)
    device: str | None = None
    batch_tokens: int = number(4096, at_least=1)
    max_states: int = number(1024, at_least=1)


@dataclass
class FittingConfig:
    """`claw train-rm`"""

    model: ModelPath = field(default_factory=lambda: ModelPath("sentence-transformers/all-MiniLM-L6-v2"))
    to: Path | None = None
    device: str | None = None
    epochs: int = number(4, at_least=1)
    lr: float = number(1e-4, above=0)
    batch_size: int = number(16, at_least=1)
    max_length: int = number(8192, at_least=2)
    held_out_share: float = number(0.2, above=0, at_most=0.5)
    seed: int = number(0, at_least=0)


@dataclass
class EvaluationConfig:
    """`claw eval`"""

    checkpoint: str = "final"
    best_of: int = number(1, at_least=1)
    trust: bool = False  # run the code that the run's config names


class ExportDtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


@dataclass
class ExportConfig:
    """`claw export`"""

    checkpoint: str = "final"
    to: Path | None = None
    dtype: ExportDtype = ExportDtype.float32  # in 16 bits, a small update may round away


@dataclass
class RemoteConfig:
    """`claw chat`"""

    url: str = "http://127.0.0.1:30000"
    version: int | None = None
    session_id: str | None = None
