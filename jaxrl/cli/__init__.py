"""The `jaxrl` command. A command's module, and with it JAX, is imported only once that command is chosen."""

import contextlib
import importlib
import io
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Sequence

from jaxrl import __version__
from jaxrl.cli import caching
from jaxrl.cli.parsing import UsageError
from jaxrl.messages import names

_COMMANDS = {
    "train": "Train an agent on a task: jaxrl train ppo CartPole-v1",
    "train-offline": "Train on recorded episodes: jaxrl train-offline bc episodes.npz",
    "sweep": "Train seeds x settings: jaxrl sweep ppo CartPole-v1 --grid gamma=0.9,0.99",
    "tune": "Search for better settings: jaxrl tune ppo CartPole-v1 --max-seconds 60 --out runs/tuned",
    "compare": "Train agents x tasks x seeds: jaxrl compare ppo dqn --tasks CartPole-v1 --steps 1e5",
    "eval": "Evaluate or record a saved run's policy: jaxrl eval runs/a",
    "plot": "Draw the learning curves of saved runs: jaxrl plot runs",
    "export": "Write a saved run's policy as ONNX or for JAX: jaxrl export runs/a --out policy.onnx",
    "list": "Show the algorithms, the tasks and the presets.",
    "info": "Show the versions, the devices, and the kernels in use.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 0, or 1 if it failed, 2 for bad input, and 130 after Ctrl-C."""
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if command in ("-h", "--help"):
            print("usage: jaxrl COMMAND ...\n\nFunctional reinforcement learning in JAX.\n")
            print(*(f"  {name:<15}{summary}" for name, summary in _COMMANDS.items()), sep="\n")
            print("\nEach command has its own --help.")
        elif command == "--version":
            print(f"jaxrl {__version__}")
        elif command in _COMMANDS:
            if arguments is None:  # A program that calls this keeps its own settings of JAX, and its output.
                caching.turn_on()
                if isinstance(sys.stdout, io.TextIOWrapper):
                    sys.stdout.reconfigure(errors="backslashreplace")  # Or a name could fail a run's last line.
            return _run(command, rest)
        else:
            raise UsageError(names.unknown("command", command, [*_COMMANDS, "--help", "--version"]))
    except UsageError as error:
        _say(error)
        return 2
    except KeyboardInterrupt:
        with contextlib.suppress(OSError):
            print("jaxrl: interrupted.", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader has what it wanted. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + 13  # As if by SIGPIPE.
    return 0


def _run(command: str, arguments: Sequence[str]) -> int:
    module = importlib.import_module(f"jaxrl.cli.{command.replace('-', '_')}_command")
    from jax.errors import JaxRuntimeError

    from jaxrl.envs.host.episodes import FROM_ENVIRONMENT
    from jaxrl.training import TrainingError

    logger, notices = logging.getLogger("jaxrl"), _Notices()
    logger.addHandler(notices)
    level, propagates, logger.propagate = logger.level, logger.propagate, False
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: logger.warning("%s", message)
            return module.main(arguments)
    except (TypeError, ValueError, ModuleNotFoundError, TrainingError, OSError) as error:
        if FROM_ENVIRONMENT in getattr(error, "__notes__", ()):
            traceback.print_exception(error)
        elif isinstance(error, BrokenPipeError):
            raise
        elif isinstance(error, TrainingError | OSError):
            _say(error)
        else:  # Settings that do not fit each other are found while the loop is traced, so they come from anywhere.
            raise UsageError(error) from None
        return 1
    except (MemoryError, JaxRuntimeError) as error:
        if isinstance(error, JaxRuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        print(f"jaxrl: out of memory; lower --buffer-size, --batch-size or --num-envs. {error}", file=sys.stderr)
        return 1
    finally:
        logger.removeHandler(notices)
        logger.setLevel(level)
        logger.propagate = propagates


def _say(message: object) -> None:
    """Names from files and flags may hold what a terminal would obey."""
    print("jaxrl:", "\n".join(map(names.printable, str(message).split("\n"))), file=sys.stderr)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            _say(record.getMessage())
