"""Observations and steps as JSON, in the shapes of VAGEN's batch server."""

from typing import Any

from claw.envs.base import Observation, Transition

EXTRAS = ("choices", "prefill", "key", "board")


def pack_observation(observation: Observation) -> dict[str, Any]:
    extras = {name: getattr(observation, name) for name in EXTRAS}
    if not all(isinstance(text, str) for text in (observation.text, observation.prefill, *observation.choices)):
        raise TypeError("An observation's text, prefill and choices must be strings.")
    return {"obs_str": observation.text} | {name: value for name, value in extras.items() if value}


def unpack_observation(packed: dict[str, Any]) -> Observation:
    extras = {name: packed[name] for name in EXTRAS if name in packed}
    extras["choices"] = tuple(packed.get("choices", ()))
    return Observation(packed["obs_str"], **extras)


def pack_step(step: Transition, reply: str) -> list[Any]:
    metrics = {"turn_metrics": step.info.get("turn_metrics", {}), "traj_metrics": {"success": bool(step.success)}}
    info = {name: value for name, value in step.info.items() if name != "turn_metrics"}
    info |= {"llm_raw_response": reply, "metrics": metrics}
    return [pack_observation(step.observation), float(step.reward), bool(step.done), info]


def unpack_step(packed: list[Any]) -> Transition:
    observation, reward, done, info = packed
    success = info.get("metrics", {}).get("traj_metrics", {}).get("success", False)
    return Transition(unpack_observation(observation), reward, done, bool(success), info)
