"""Whether a call may go on with the run in a folder, and how its schedules go on."""

import shlex
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.agents.common.train_state import TrainState
from jaxrl.agents.settings import config_text
from jaxrl.interfaces.run_options import OPTIONS, Effect
from jaxrl.schedules import ByStep, Schedule
from jaxrl.storage.fingerprint import Table, differences, fields_of, is_custom
from jaxrl.storage.run_config import RunConfig
from jaxrl.storage.run_folder import SETTINGS, RunFolder

_SAMPLES = 65  # Of a schedule, to see whether it is 0 throughout.


def check_same(folder: RunFolder, saved: RunConfig, given: RunConfig, agent: object) -> None:
    """Refuse another agent, environment or data, and another value of an option that changes what is learned."""
    of_agent = saved.agent.differences(agent)
    of_env = saved.env.differences(given.env) if saved.env.can_make else saved.env.differences_outside(given.env)
    there, here = _learning_options(saved), _learning_options(given)
    if saved.options["curriculum"] and given.options["curriculum"]:  # It moves on at each row.
        there["log_every"], here["log_every"] = saved.options["log_every"], given.options["log_every"]
    if is_custom(there["curriculum"]) and is_custom(here["curriculum"]):  # Code, which may be mended: see `changes`.
        del there["curriculum"]
    of_options = {name: texts for name in there if (texts := list(differences(there[name], here[name], name)))}
    of_data = list(differences(saved.offline, given.offline, "the data less its validation share"))
    if found := [text for texts in (*of_agent.values(), of_env, *of_options.values(), of_data) for text in texts]:
        advice = "" if of_env or of_data else _how_to_go_on(saved, agent, list(of_agent), list(of_options))
        if list(of_options) == ["init"] and saved.init and saved.init["asked"]["path"] and not (of_agent or of_env):
            advice = f"To go on with it, give init as it was: {saved.init['asked']}"
        advice = advice or f"To go on with it, use those in its {SETTINGS}, which the command takes as --config"
        raise ValueError(
            f"{folder.path} holds a run with other settings: {'; '.join(found)}. {advice}; or choose another folder."
        )


def changes(folder: RunFolder, saved: RunConfig, given: RunConfig, *, is_member: bool, is_accepted: bool) -> list[str]:
    """Those that `accept_changes` allows: to the user's code, and to how the run is scored."""
    if not folder.checkpoint_steps() and not folder.has_best and not saved.diverged:
        return []
    found = saved.env.differences_inside(given.env) or saved.code.changes(given.code)
    found = found or list(differences(saved.options["curriculum"], given.options["curriculum"], "curriculum"))
    if not found and is_accepted and saved.code.python is None:
        return ["the code may have changed, of which the folder has no record"]
    if not found and folder.has_best and saved.evaluation and given.evaluation:
        found = saved.evaluation.changes(given.evaluation)
    if not found and folder.has_best and is_member:  # Its score goes into one table with the other members'.
        scoring = [name for name in saved.options if OPTIONS[name].effect is Effect.SCORES]
        found = [text for name in scoring for text in differences(saved.options[name], given.options[name], name)]
    return found


def refusal(folder: RunFolder, found: list[str]) -> ValueError:
    return ValueError(
        f"{folder.path} holds a run from before a change: {'; '.join(found)}. Choose another folder to train afresh. "
        "To go on from the checkpoint all the same, pass accept_changes=True (--accept-changes); the best score then "
        "starts afresh."
    )


def check_length(folder: RunFolder, saved: RunConfig, given: RunConfig, total: int) -> None:
    """A sweep's member must not have trained for longer than the others will."""
    step = max(folder.checkpoint_steps(), default=0)
    there, here = (config.options["stop_return"] for config in (saved, given))
    if step > total:
        reason = f"has trained for {step:,} steps, and steps is {given.steps:,}"
        advice = f"steps={max(saved.steps, step):_}"
    elif step and here is not None and (there is None or here < there):
        reason, advice = f"has trained with stop_return={there}, and it is now {here}", f"stop_return={there}"
    elif step and here is not None and (interval := saved.options["eval_every"]) != given.options["eval_every"]:
        reason, advice = f"could stop every {interval} steps, and eval_every is now another", f"eval_every={interval}"
    else:
        return
    raise ValueError(
        f"{folder.path} {reason}, so the table would mix runs of different lengths; "
        f"pass {advice}, or choose another folder."
    )


def horizon_for(agent: object, learner: object, *, step: int, horizon: int, steps: int) -> int:
    """Where schedules end once a run goes on to `steps`: where they did, unless a learning rate is 0 from there."""
    rates = {name: rate for name, rate in fields_of(agent).items() if name.endswith("learning_rate")}
    if steps <= horizon:
        return horizon
    annealed = {
        name: rate
        for name, rate in rates.items()
        if isinstance(rate, Schedule) and _is_zero(rate, 1) and not _is_zero(rate, 0)
    }
    spent = [name for name, rate in annealed.items() if _is_zero(rate, step / steps)]
    if taken := max(_gradient_steps(learner), default=0):
        later = jnp.int32([taken, taken + 1, min(2 * taken, 2**31 - 1)])
        spent += [name for name, x in rates.items() if isinstance(x, ByStep) and not any(map(x.schedule, later))]
    if spent:
        raise ValueError(
            f"the run's {spent[0]} has reached 0 and stays there, so more steps would train nothing; to train further, "
            "start a new run from this one with init= (--init)."
        )
    return steps if annealed else horizon


def _learning_options(config: RunConfig) -> Table:
    """A source of `init=` is known by what it gave, wherever it is kept. Any number of workers learn alike."""
    init = config.init and {name: config.init[name] for name in ("source", "checksum", "frozen", "replay_steps")}
    values = config.options | {"init": init, "prefill": config.prefill}
    values["workers"] = values["workers"] and "some"
    return {name: values[name] for name, declared in OPTIONS.items() if declared.effect is Effect.LEARNING}


def _how_to_go_on(saved: RunConfig, agent: object, settings: list[str], options: list[str]) -> str:
    """The keywords and the flags that give the stored values; nothing, unless all of those are plain data."""
    of_agent = saved.agent.stored_values(agent, settings)
    of_run = {
        name: saved.options[name] for name in options if name in saved.options and not is_custom(saved.options[name])
    }
    if len(of_agent) + len(of_run) < len(settings) + len(options) or isinstance(of_run.get("curriculum"), dict):
        return ""
    keywords = [
        f"{owner} " + ", ".join(f"{name}={config_text.expression(value)}" for name, value in values.items())
        for owner, values in (("the agent", of_agent), ("the call", of_run))
        if values
    ]
    flags = shlex.join(word for name, value in (of_agent | of_run).items() for word in _flag(name, value))
    return f"To go on with it, give {' and '.join(keywords)} (as flags: {flags})"


def _flag(name: str, value: object) -> list[str]:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{'' if value else 'no-'}{flag}"]
    return [f"--{flag}={config_text.write(value)}"]


def _is_zero(schedule: Schedule, start: float) -> bool:
    """From this progress to the end."""
    return not any(schedule(progress) for progress in np.linspace(start, 1, 1 if start == 1 else _SAMPLES))


def _gradient_steps(learner: object) -> Iterator[int]:
    for node in jax.tree.leaves(learner, is_leaf=lambda node: isinstance(node, TrainState)):
        if isinstance(node, TrainState) and node.steps is not None:
            yield int(node.steps)
