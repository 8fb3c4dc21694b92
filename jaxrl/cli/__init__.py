"""The `jaxrl` command. A command's module, and with it JAX, is imported only once that command is chosen."""

import importlib
import os
import sys
from collections.abc import Sequence

from jaxrl import __version__
from jaxrl.cli.parsing import UsageError
from jaxrl.core import names

_COMMANDS = {
    "train": "Train an agent on a task: jaxrl train ppo CartPole-v1",
    "list": "Show the algorithms, the tasks and the presets.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 0, or 1 if training failed, 2 for bad input, and 130 after Ctrl-C."""
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if command in ("-h", "--help"):
            print("usage: jaxrl COMMAND ...\n\nFunctional reinforcement learning in JAX.\n")
            print(*(f"  {name:<7}{summary}" for name, summary in _COMMANDS.items()), sep="\n")
            print("\nEach command has its own --help.")
        elif command == "--version":
            print(f"jaxrl {__version__}")
        elif command in _COMMANDS:
            return importlib.import_module(f"jaxrl.cli.{command}_command").main(rest)
        else:
            raise UsageError(names.unknown("command", command, [*_COMMANDS, "--help", "--version"]))
    except UsageError as error:
        print(f"jaxrl: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("jaxrl: interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader has what it wanted. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
