"""claw and TRL in turn, on the same model, adapter, precision, threads and token counts."""

import argparse
import json
from statistics import median
from typing import Any

from bench.arithmetic import matmul_rate, step_flops
from bench.worker import measure
from bench.workloads import WORKLOADS

TRL_MICRO_BATCH = {"group": 2, "multi_turn": 2, "unshared": 16}  # the fastest on two cores; --tune-trl searches anew


def timed(seconds: list[float]) -> float:
    """The first step is the warm-up."""
    return median(seconds[1:])


def compare(name: str, options: argparse.Namespace) -> dict[str, Any]:
    workload, rate = WORKLOADS[name], matmul_rate()
    claw = measure("claw_side.measure", name=name, steps=options.steps + 1)
    result = {
        "claw_s": timed(claw["seconds"]),
        "claw_peak_gb": claw["peak_gb"],
        "phases_s": {phase: timed(seconds) for phase, seconds in claw["phases"].items()},
        "matmul_gflops": rate / 1e9,
        "matmul_share": step_flops(workload) / timed(claw["seconds"]) / rate,
        "claw_steps_s": claw["seconds"],
    } | {key: claw[key] for key in ("tokens", "tokens_computed", "logprob_gap")}
    if options.no_trl:
        return result
    sizes = [2**power for power in range(5) if 2**power <= workload.tasks * workload.group_size]
    tried = {
        size: measure("trl_side.measure", name=name, steps=options.steps + 1, micro_batch=size)
        for size in (sizes if options.tune_trl else [TRL_MICRO_BATCH[name]])
    }
    size, trl = min(tried.items(), key=lambda item: timed(item[1]["seconds"]))
    if trl["tokens"] != claw["tokens"]:
        raise SystemExit(f"{name}: claw's episodes hold {claw['tokens']} tokens and TRL's {trl['tokens']}.")
    trl_s = timed(trl["seconds"])
    extra = {"trl_peak_gb": trl["peak_gb"], "trl_micro_batch": size, "trl_steps_s": trl["seconds"]}
    return {"claw_s": result["claw_s"], "trl_s": trl_s, "ratio": trl_s / result["claw_s"]} | extra | result


def long_prefix(options: argparse.Namespace) -> dict[str, Any]:
    one, many = (measure("claw_side.measure_long_prefix", steps=options.steps, turns=turns) for turns in (1, 16))
    one_s, many_s = timed(one["seconds"]), timed(many["seconds"])
    return {
        "claw_s": many_s,
        "trl_s": None,
        "one_turn_s": one_s,
        "ratio": many_s / one_s,
        "claw_peak_gb": many["peak_gb"],
    }


def scaling(options: argparse.Namespace) -> dict[str, Any]:
    """`group`, with ten times the episodes a step."""
    one, ten = (measure("claw_side.measure", name="group", steps=options.steps + 1, scale=scale) for scale in (1, 10))
    one_s, ten_s = timed(one["seconds"]), timed(ten["seconds"])
    peaks = {"claw_peak_gb": ten["peak_gb"], "base_peak_gb": one["peak_gb"]}
    return {"claw_s": ten_s, "trl_s": None, "base_s": one_s, "ratio": ten_s / one_s} | peaks


def shown(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {shown(part)}" for key, part in value.items())
    if isinstance(value, list):
        return ", ".join(map(shown, value))
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    own = {"long_prefix": long_prefix, "scaling": scaling}
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join([*WORKLOADS, *own])}; all by default")
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one to warm up (default 3)")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--no-trl", action="store_true", help="time claw alone")
    parser.add_argument("--tune-trl", action="store_true", help="try each micro-batch size for TRL (needs much memory)")
    options = parser.parse_args()
    if options.steps < 1 or set(options.workloads) - {*WORKLOADS, *own}:
        parser.error(f"give --steps of at least 1, and workloads from {', '.join([*WORKLOADS, *own])}")

    results = {}
    for name in options.workloads or [*WORKLOADS, *own]:
        results[name] = own[name](options) if name in own else compare(name, options)
        if not options.json:
            print(name, *(f"  {key:18}{shown(v)}" for key, v in results[name].items() if v is not None), sep="\n")
    if options.json:
        print(json.dumps(results, indent=2))


main()
