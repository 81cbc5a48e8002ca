"""The Hydra entry point: `python -m claw.run method=combine env=sokoban`."""

import os
import sys
import time

import hydra
from omegaconf import DictConfig

from claw.config.compose import CONF, checked, register
from claw.config.mistakes import explained
from claw.exits import INTERRUPTED, as_command
from claw.interrupts import polite_interrupts


@hydra.main(str(CONF), "config", version_base="1.3")
def run(composed: DictConfig) -> None:
    started, config = time.monotonic(), checked(composed)
    from claw.build import build  # torch takes seconds to import, so a mistake is reported first

    with build(config, started=started) as loop, polite_interrupts() as stop_requested:
        loop.run(stop_requested)
        if stop_requested():
            sys.exit(INTERRUPTED)


def main() -> None:
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves its errors to claw
    register()
    with as_command(), explained():
        run()


if __name__ == "__main__":
    main()
