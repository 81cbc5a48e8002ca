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
from claw.config.device import GPU, HOST, is_host
from claw.config.gpus import card, is_present

STEPS = 3  # the first warms up, and compiles
MAX_GAP = 0.05  # in log-prob between sampler and learner


def run_tests(device: str) -> bool:
    options = "-q", "--noconftest", "-o", "addopts=", "-k", "not vllm"  # conftest.py needs all the test tools
    command = [sys.executable, "-m", "pytest", *options, "tests/model/test_gpu.py"]
    return subprocess.run(command, env=os.environ | {"CLAW_TEST_DEVICE": device}, stdout=sys.stderr).returncode == 0


def time_steps(device: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        measure("random_model.save", path=folder, device=device)
        claw, plain = (
            measure(f"random_model.{side}", path=folder, device=device, steps=STEPS) for side in ("claw", "plain")
        )
    claw_s, plain_s = median(claw["seconds"][1:]), median(plain["seconds"][1:])
    return {
        "device": device if is_host(device) else card(device).name,
        "torch": torch.__version__,
        "claw_s": claw_s,
        "plain_s": plain_s,
        "ratio": plain_s / claw_s,
        "claw_first_step_s": claw["seconds"][0],
        "claw_peak_gb": claw["peak_gb"],
        "plain_peak_gb": plain["peak_gb"],
        "plain_micro_batch": plain["micro_batch"],
    } | {key: claw[key] for key in ("estimate_gb", "logprob_gap", "sparse_attention", "cache_tokens")}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/check-gpu", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="try the same on the CPU, with a tiny model")
    device = HOST if parser.parse_args().cpu else GPU
    if not is_present(device):
        sys.exit("torch finds no CUDA GPU here. For a small trial without one, add --cpu.")
    passed, figures = run_tests(device), time_steps(device)
    problems = {
        "A test failed.": not passed,
        "The sampler and the learner disagree.": not figures["logprob_gap"] < MAX_GAP,
    }
    print(json.dumps(figures | {"tests_passed": passed}, indent=2))
    sys.exit(" ".join(problem for problem, found in problems.items() if found) or None)


main()
