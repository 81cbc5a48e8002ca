"""The settings that all of claw's servers have."""

from dataclasses import dataclass, field

from claw.config.schema import number


@dataclass
class Limits:
    body_bytes: int = number(64 * 2**20, at_least=1)  # a larger request body gets 413
    requests: int = number(64, at_least=1)  # requests under way at once; one more gets 429
    requests_per_s: int = number(2000, at_least=1)  # one more in a second gets 429


@dataclass
class EndpointLimits(Limits):
    body_bytes: int = number(8 * 2**20, at_least=1)  # a larger request body gets 413
    keep_alive_s: float = number(5.0, above=0)  # a silent stream gets an empty chunk this often


@dataclass
class ServingConfig:
    host: str = "127.0.0.1"  # address to bind; any but loopback needs `CLAW_API_KEY`
    port: int = number(0, at_least=0, at_most=65535)
    limits: Limits = field(default_factory=Limits)
