"""claw, TRL and Unsloth in turn, on the same model, adapter, precision, threads and token counts."""

import argparse
import json
import subprocess
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from itertools import product
from statistics import median
from typing import Any

from bench.arithmetic import matmul_rate, step_flops
from bench.worker import SCRIPTS, measure
from bench.workloads import WORKLOADS
from claw.config.gpus import has_fast_bf16, has_gpu

TRAINING_ROWS = 640
# The fastest on two cores; --tune-trl searches anew.
TRL_MICRO_BATCH = {"group": 2, "multi_turn": 2, "unshared": 16, "long_replies": 2, "many_turns": 1}
UNSLOTH_MICRO_BATCH = TRL_MICRO_BATCH | {"group": 8}
CLEARLY_SLOWER = 1.5  # times a peer's best so far, after which its trial is dropped

Measured = dict[str, Any]


def timed(seconds: list[float]) -> float:
    """The first step is the warm-up, unless it is the only one."""
    return median(seconds[1:] or seconds)


def fastest(runs: Iterable[Measured]) -> Measured:
    return min(runs, key=lambda run: timed(run["seconds"]))


def compare(name: str, options: argparse.Namespace) -> Measured:
    """The main figures are in fp32 on a CPU, and in bf16 on a GPU. `best` lets each side choose its precision."""
    dtypes = ["bfloat16"] if has_gpu() else ["float32", "bfloat16"] if has_fast_bf16() else ["float32"]
    dtypes = dtypes[:1] if options.no_best else dtypes
    claws = [measure("claw_side.measure", name=name, steps=options.steps + 1, dtype=dtype) for dtype in dtypes]
    claw, best_claw = claws[0], fastest(claws)
    result = {
        "claw_s": timed(claw["seconds"]),
        "claw_peak_gb": claw["peak_gb"],
        "phases_s": {phase: timed(seconds) for phase, seconds in claw["phases"].items()},
        **against_limit(name, claw),
        "claw_steps_s": claw["seconds"],
    } | {key: claw[key] for key in ("tokens", "tokens_computed", "logprob_gap")}
    best = {
        "claw_s": timed(best_claw["seconds"]),
        "claw_dtype": best_claw["dtype"],
        "claw_peak_gb": best_claw["peak_gb"],
    }
    best |= {} if best_claw is claw else against_limit(name, best_claw)
    if not (options.no_unsloth or has_gpu()):
        unsloth = fastest(try_unsloth(name, dtypes, options))
        require_same_tokens(name, claw, [unsloth])
        unsloth_s = timed(unsloth["seconds"])
        result |= {"unsloth_s": unsloth_s, "against_unsloth": unsloth_s / best["claw_s"]}
        result |= {f"unsloth_{key}": unsloth[key] for key in ("dtype", "micro_batch", "peak_gb")}
    if options.no_trl:
        return result | ({} if options.no_best else {"best": best})

    trls = try_trl(name, dtypes, options)
    require_same_tokens(name, claw, trls)
    trl = fastest(one for one in trls if one["dtype"] == dtypes[0] and not one["continuous_batching"])
    trl_s, best_trl = timed(trl["seconds"]), fastest(trls)
    best |= {"trl_s": timed(best_trl["seconds"]), "ratio": timed(best_trl["seconds"]) / best["claw_s"]}
    best |= {f"trl_{key}": best_trl[key] for key in ("dtype", "continuous_batching", "peak_gb")}
    extra = {"trl_peak_gb": trl["peak_gb"], "trl_micro_batch": trl["micro_batch"], "trl_steps_s": trl["seconds"]}
    if not options.no_best:
        extra |= {"best": best, "trl_tried_s": {described(one): timed(one["seconds"]) for one in trls}}
    return {"claw_s": result["claw_s"], "trl_s": trl_s, "ratio": trl_s / result["claw_s"]} | extra | result


def require_same_tokens(name: str, claw: Measured, peers: list[Measured]) -> None:
    if odd := [peer["tokens"] for peer in peers if peer["tokens"] != claw["tokens"]]:
        raise SystemExit(f"{name}: claw's episodes hold {claw['tokens']} tokens and a peer's {odd[0]}.")


def try_trl(name: str, dtypes: list[str], options: argparse.Namespace) -> list[Measured]:
    """Each precision with `generate`, and then the fastest with continuous batching."""
    run, tried = partial(measure, "trl_side.measure", name=name, steps=options.steps + 1), list[Measured]()
    for dtype, size in product(dtypes, micro_batches(name, TRL_MICRO_BATCH, options)):
        try_unless_slower(tried, partial(run, dtype=dtype, continuous_batching=False, micro_batch=size))
    if not options.no_best:
        best = fastest(tried)
        try_unless_slower(
            tried, partial(run, dtype=best["dtype"], continuous_batching=True, micro_batch=best["micro_batch"])
        )
    return tried


def try_unsloth(name: str, dtypes: list[str], options: argparse.Namespace) -> list[Measured]:
    python = subprocess.run([SCRIPTS / "unsloth-env"], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    run, tried = partial(measure, "unsloth_side.measure", python, name=name, steps=options.steps + 1), list[Measured]()
    for dtype, size in product(reversed(dtypes), micro_batches(name, UNSLOTH_MICRO_BATCH, options)):
        try_unless_slower(tried, partial(run, dtype=dtype, micro_batch=size))
    return tried


def micro_batches(name: str, usual: dict[str, int], options: argparse.Namespace) -> list[int]:
    """The usual one comes first, since it sets the time that the others get."""
    episodes = WORKLOADS[name].tasks * WORKLOADS[name].group_size
    others = [size for size in (1, 2, 4, 8, 16) if size <= episodes and size != usual[name]]
    return [usual[name], *others] if options.tune_trl else [usual[name]]


def try_unless_slower(tried: list[Measured], run: Callable[..., Measured]) -> None:
    limit_s = CLEARLY_SLOWER * fastest(tried)["wall_s"] if tried else None
    with suppress(subprocess.TimeoutExpired):
        tried.append(run(limit_s=limit_s))


def described(trl: Measured) -> str:
    return f"{trl['dtype']}/{'continuous' if trl['continuous_batching'] else 'generate'}/{trl['micro_batch']}"


def against_limit(name: str, claw: Measured) -> Measured:
    """The limit is the best kernel's rate in training. Decoding has fewer rows, and no kernel reaches it there."""
    workload = WORKLOADS[name]
    rates, decoding = (rates_on(rows, claw["dtype"]) for rows in (TRAINING_ROWS, workload.tasks * workload.group_size))
    return {
        "matmul_gflops": max(rates.values()) / 1e9,
        "matmul_share": step_flops(workload) / timed(claw["seconds"]) / max(rates.values()),
        "kernel_gflops": {kernel: rate / 1e9 for kernel, rate in rates.items()},
        "decoding_gflops": max(decoding.values()) / 1e9,
    }


@cache
def rates_on(rows: int, dtype: str) -> dict[str, float]:
    return matmul_rate(rows, dtype)


def long_episodes(options: argparse.Namespace) -> Measured:
    """The tokens that the sampler computes for 5 turns and for 50, and for 50 in a cache that cannot hold them."""
    sizes = (5, None), (50, None), (50, 16384)
    few, many, cramped = (measure("claw_side.count_sampler_tokens", turns=n, cache_tokens=size) for n, size in sizes)
    counts = {"few_tokens": few["computed"], "many_tokens": many["computed"], "distinct_tokens": many["distinct"]}
    small = {"small_cache_tokens": cramped["computed"], "small_cache_s": cramped["seconds"]}
    peaks = {"claw_peak_gb": many["peak_gb"], "small_cache_peak_gb": cramped["peak_gb"]}
    return (
        {"claw_s": many["seconds"], "trl_s": None, "ratio": many["computed"] / few["computed"]} | counts | small | peaks
    )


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
    own = {"long_prefix": long_prefix, "scaling": scaling, "long_episodes": long_episodes}
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join([*TRL_MICRO_BATCH, *own])}; all by default")
    parser.add_argument("--steps", type=int, default=3, help="timed steps after the warm-up (default 3); 0 times that")
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--no-trl", action="store_true", help="leave TRL out")
    parser.add_argument("--no-unsloth", action="store_true", help="leave Unsloth out")
    parser.add_argument("--no-best", action="store_true", help="skip other precisions and continuous batching")
    parser.add_argument(
        "--tune-trl", action="store_true", help="try each micro-batch size for the peers (needs much memory)"
    )
    options = parser.parse_args()
    if options.steps < 0 or set(options.workloads) - {*TRL_MICRO_BATCH, *own}:
        parser.error(f"give --steps of at least 0, and workloads from {', '.join([*TRL_MICRO_BATCH, *own])}")

    results = {}
    for name in options.workloads or [*TRL_MICRO_BATCH, *own]:
        results[name] = own[name](options) if name in own else compare(name, options)
        if not options.json:
            print(name, *(f"  {key:20}{shown(v)}" for key, v in results[name].items() if v is not None), sep="\n")
    if options.json:
        print(json.dumps(results, indent=2))


main()
