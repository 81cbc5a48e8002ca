"""The settings of live chat. The texts among them are in conf/env/chat.yaml."""

from dataclasses import dataclass, field
from enum import StrEnum

from omegaconf import MISSING

from claw.config.schema import number
from claw.config.serving import EndpointLimits


@dataclass
class RulesConfig:
    machine_text: list[str] = field(default_factory=list)
    side_turns: dict[str, str] = field(default_factory=dict)
    unseen: list[str] = field(default_factory=list)
    side_systems: dict[str, str] = field(default_factory=dict)


@dataclass
class GateConfig:
    prompts: list[str] = field(default_factory=list)
    reply_tokens: int = number(32, at_least=1)
    max_drift_nats: float = number(0.5, at_least=0)
    max_degenerate_share: float = number(0.25, at_least=0, at_most=1)


@dataclass
class ChatConfig:
    _target_: str = MISSING
    name: str = MISSING
    host: str = "127.0.0.1"
    port: int = number(30000, at_least=0, at_most=65535)
    candidates: int = number(1, at_least=1, at_most=16)
    max_scoring_s: float = number(120.0, above=0)  # for one answer's candidates
    max_wait_s: float = number(300.0, at_least=0)
    idle_s: float = number(86400.0, above=0)
    limits: EndpointLimits = field(default_factory=EndpointLimits)
    rules: RulesConfig = field(default_factory=RulesConfig)
    gate: GateConfig = field(default_factory=GateConfig)


class Preference(StrEnum):
    no_lists = "no_lists"
    short = "short"
    warm = "warm"
    outgoing = "outgoing"


@dataclass
class ScriptedUserConfig(ChatConfig):
    preference: Preference = Preference.no_lists
    relevance_model: str | None = "sentence-transformers/all-MiniLM-L6-v2"
    fluency_model: str | None = "openai-community/gpt2"
    trait_model: str = "facebook/bart-large-mnli"
    traits: list[str] = field(default_factory=list)  # two statements about a reply, for and against
