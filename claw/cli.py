"""The `claw` command. Each subcommand imports what it needs, so that --help is quick."""

import os
import sys
from collections.abc import Callable

from claw.errors import ClawError
from claw.exits import as_command


def run(arguments: list[str]) -> None:
    """run [KEY=VALUE...]
    Train, as python -m claw.run does. `claw run --help` lists the settings."""
    from claw.run import main

    sys.argv[1:] = arguments
    main()


def serve_env(arguments: list[str]) -> None:
    """serve-env [port=5000] [host=127.0.0.1] [timeout_s=60] [envs.NAME=module.Class]
    Start the batch environment server alone."""
    from claw.config.checks import from_arguments
    from claw.config.schema import ServerConfig
    from claw.envs.server import serve

    serve(from_arguments(ServerConfig, arguments))


COMMANDS: dict[str, Callable[[list[str]], None]] = {"run": run, "serve-env": serve_env}


def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    sys.path.insert(0, os.getcwd())  # as with python -m, the user's own modules are found
    with as_command():
        if name in ("-h", "--help"):
            print("claw trains language-model agents from what happened next.\n")
            print("\n\n".join(f"claw {command.__doc__}" for command in COMMANDS.values()))
        elif name not in COMMANDS:
            raise ClawError(f"There is no command '{name}'. Choose from: {', '.join(COMMANDS)}.")
        elif name != "run" and {"-h", "--help"} & set(arguments):
            print(f"claw {COMMANDS[name].__doc__}")
        else:
            COMMANDS[name](arguments)
