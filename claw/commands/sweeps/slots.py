"""Divides a machine's cores and GPUs among the sweep jobs that run on it in parallel."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock
from omegaconf import DictConfig


@dataclass(frozen=True)
class Share:
    """The threads and the GPU that one job may use. None means no limit."""

    threads: int | None = None
    gpu: str | None = None


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel_jobs(launcher: DictConfig) -> int:
    """Returns how many jobs the launcher runs at once on this machine. A cluster's scheduler divides by itself."""
    if launcher._target_.endswith("JoblibLauncher"):
        return launcher.n_jobs if launcher.n_jobs > 0 else max(1, usable_cores() + 1 + launcher.n_jobs)
    ray = launcher._target_.endswith(".RayLauncher") and launcher.ray
    here = ray and not ray.init.address and not ray.remote.get("num_gpus")
    return usable_cores() if here or launcher._target_.endswith("LocalLauncher") else 1


@contextmanager
def take_share(folder: Path, jobs: int, gpus: list[str]) -> Iterator[Share]:
    """Waits for a free slot, and yields its share. With GPUs, there is at most one slot per GPU."""
    if jobs == 1:
        yield Share()
        return
    slots = min(jobs, len(gpus)) if gpus else jobs
    while True:
        for slot in range(slots):
            lock = filelock.FileLock(folder / f".slot-{slot}", timeout=0)
            with suppress(filelock.Timeout):
                lock.acquire()
            if lock.is_locked:
                try:
                    yield Share(max(1, usable_cores() // slots), gpus[slot] if gpus else None)
                finally:
                    lock.release()
                return
        time.sleep(0.5)
