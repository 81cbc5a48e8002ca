"""Runs the GPU tests, then times a step of a random model of Qwen3-1.7B's shape against transformers and PEFT."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from statistics import median
from typing import Any

import torch

from bench.worker import measure

STEPS = 3  # the first warms up, and compiles
MAX_GAP = 0.05  # in log-prob between sampler and learner


def run_tests(device: str) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "-o", "addopts=", "-k", "not vllm", "tests/model/test_gpu.py"]
    return subprocess.run(command, env=os.environ | {"CLAW_TEST_DEVICE": device}, stdout=sys.stderr).returncode == 0


def time_steps(device: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        measure("random_model.save", path=folder, device=device)
        claw, plain = (
            measure(f"random_model.{side}", path=folder, device=device, steps=STEPS) for side in ("claw", "plain")
        )
    claw_s, plain_s = median(claw["seconds"][1:]), median(plain["seconds"][1:])
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else "cpu",
        "torch": torch.__version__,
        "claw_s": claw_s,
        "plain_s": plain_s,
        "ratio": plain_s / claw_s,
        "claw_first_step_s": claw["seconds"][0],
        "claw_peak_gb": claw["peak_gb"],
        "plain_peak_gb": plain["peak_gb"],
    } | {key: claw[key] for key in ("estimate_gb", "logprob_gap", "sparse_attention", "cache_tokens")}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/check-gpu", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="try the same on the CPU, with a tiny model")
    device = "cpu" if parser.parse_args().cpu else "cuda"
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA GPU here. For a small trial without one, add --cpu.")
    passed, figures = run_tests(device), time_steps(device)
    problems = {
        "A test failed.": not passed,
        "The step took more memory than claw estimated.": figures["claw_peak_gb"] > figures["estimate_gb"],
        "The sampler and the learner disagree.": not figures["logprob_gap"] < MAX_GAP,
    }
    print(json.dumps(figures | {"tests_passed": passed}, indent=2))
    sys.exit(" ".join(problem for problem, found in problems.items() if found) or None)


main()
