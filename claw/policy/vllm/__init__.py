"""The vLLM engine: stock `vllm serve` processes, started by the run or attached by URL."""

from claw.policy.vllm.engine import VllmEngine

__all__ = ["VllmEngine"]
