"""Declaring an agent's hyperparameters, and the standard ones, which mean the same in every agent that has them."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar, cast

from jaxrl.agents import checks
from jaxrl.agents.checks import Check, flag, number, optional, scheduled, size, such_that
from jaxrl.agents.settings import config_text
from jaxrl.core.types import PyTree
from jaxrl.core.validate import count
from jaxrl.messages import names
from jaxrl.networks.bridges import bridge_for
from jaxrl.networks.cells import CELLS
from jaxrl.networks.torsos import ACTIVATIONS, Module
from jaxrl.replay import Hindsight, samplers

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Setting:
    """`check(name, value)` gives the canonical value, and `read(name, data)` the value from a flag or a file."""

    check: Check
    help: str
    static: bool = False
    read: Callable[[str, PyTree], PyTree] = config_text.read


@dataclasses.dataclass(frozen=True)
class Standard:
    """Stands in a class body until `BaseAgent` learns the field's name."""

    default: object


def setting(default: T, *, check: Check | None = None, help: str = "", static: bool = False) -> T:
    """Declare a hyperparameter of an agent's own. It gets a flag and a key in config files, if the agent is registered.

    Args:
        check: One of `agents.checks`, or a function like them. Without one, a float or a bool must stay one.
        help: What `--help` says of it.
        static: It sets a shape or the structure of the program, so a new value compiles again.
    """
    if isinstance(default, str) and not static:
        raise TypeError(f"a setting that is text, such as {default!r}, needs static=True.")
    return cast(T, as_field(default, _own(default, check, help, static)))


def standard(default: T) -> T:
    """Declare a field of a `BaseAgent` as the library's hyperparameter of that name, with its check and help."""
    return cast(T, Standard(default))


def fixed(value: T) -> T:
    """Take an inherited setting away from a subclass that has no use for it. It keeps this value."""
    return dataclasses.field(default=value, init=False, repr=False, metadata={"static": True})


def as_field(default: object, declared: Setting) -> object:
    return dataclasses.field(default=default, metadata={"static": declared.static, "setting": declared})


def _settings_of(cls: type) -> dict[str, Setting]:
    """For each field, its nearest declaration: a subclass may give a field another default and keep the rest."""
    fields = [vars(base).get("__dataclass_fields__", {}) for base in cls.__mro__]

    def declared(name: str) -> Setting:
        found = (each[name].metadata.get("setting") for each in fields if name in each)
        return next(filter(None, found), None) or _own(fields[0][name].default, _anything, "", False)

    return {field.name: declared(field.name) for field in dataclasses.fields(cls) if field.init}


settings_of: Callable[[type], dict[str, Setting]] = functools.cache(_settings_of)


def documented(cls: type) -> str:
    """The class's docstring with a section on its hyperparameters, for `help` and the API reference."""
    text, heading, references = inspect.cleandoc(cls.__doc__ or "").partition("\n\nReferences:")
    lines = [f"\n    {name}: {declared.help}" for name, declared in settings_of(cls).items() if declared.help]
    return "".join([text, "\n\nArgs:" if lines else "", *lines, heading, references])


def _own(default: object, check: Check | None, help: str, static: bool) -> Setting:
    implied = flag() if isinstance(default, bool) else number() if isinstance(default, float) else _anything
    return Setting(check or implied, help, static, partial(config_text.read_like, default))


def _anything(name: str, value: T) -> T:
    return value


def _keys(name: str, value: PyTree) -> tuple[str, ...]:
    keys = (value,) if isinstance(value, str) else value
    such_that(lambda x: isinstance(x, Sequence) and all(isinstance(key, str) for key in x), "names")(name, keys)
    return tuple(keys)


def _activation(name: str, value: object) -> object:
    return value if callable(value) else checks.one_of(*ACTIVATIONS)(name, value)


def _network(name: str, value: object) -> object:
    if call := bridge_for(value):
        raise TypeError(f"{name} is not a linen module; pass jaxrl.networks.{call}.")
    return optional(such_that(lambda x: isinstance(x, Module), "an instance of a flax.linen module"))(name, value)


def _cell(name: str, value: object) -> object:
    if isinstance(value, str):
        names.look_up(name, value, CELLS)
        return value
    expected = "'gru', 'lstm', or an instance of a linen cell, such as nn.GRUCell(64)"
    return such_that(lambda x: isinstance(x, Module) and hasattr(x, "initialize_carry"), expected)(name, value)


_share, _positive, _not_negative = number(low=0.0, high=1.0), checks.positive(), checks.non_negative()
_optimizer = such_that(callable, "a function of the learning rate, such as optax.adam (not optax.adam(1e-3))")
_noise = such_that(
    lambda x: hasattr(x, "perturb") and not isinstance(x, type), "exploration.Gaussian(...), or noise like it"
)
_static = partial(Setting, static=True)

STANDARD = {
    # All agents.
    "learning_rate": Setting(checks.learning_rate(), "The optimiser's step size, or a schedule of it."),
    "gamma": Setting(_share, "The discount per step."),
    "rollout_length": _static(size(), "Steps of each environment per iteration."),
    "hidden": _static(checks.sizes(), "The sizes of the hidden layers."),
    "activation": _static(_activation, f"One of {', '.join(ACTIVATIONS)}."),
    "network": _static(_network, "Your own linen module from observations to features."),
    "scale_bytes": _static(flag(), "Within your own network, networks.CNN and networks.MLP divide bytes by 255."),
    "sets": _static(_keys, "Keys of a Dict observation whose rows have no order; KEY_mask marks the rows that exist."),
    "choose_from": _static(
        optional(such_that(lambda x: isinstance(x, str), "one of the keys in sets")),
        "The one of the sets whose rows a Discrete action chooses among.",
    ),
    "optimizer": _static(_optimizer, "A function from a learning rate to an optax transformation."),
    "max_grad_norm": Setting(optional(_positive), "Scale gradients down to this norm."),
    "normalize_observations": _static(flag(), "Standardise observations by their running moments."),
    "normalize_integers": _static(flag(), "With normalize_observations, standardise integer boxes too, but for bytes."),
    "normalize_rewards": _static(flag(), "Divide rewards by the running standard deviation of the discounted return."),
    "scale_free": _static(
        flag(),
        "Normalise alike in any units. Off, as in SB3: 1e-8 is added to variances, rewards are clipped, and values and "
        "thresholds are in normalised units.",
    ),
    "extra_loss": _static(optional(such_that(callable, "a function")), "Your own term to add to the loss."),
    # Memory.
    "memory": _static(optional(_cell), f"A recurrent cell for each network: {' or '.join(CELLS)}."),
    "memory_size": _static(count, "The size of a built-in cell's hidden state, or of what MemoryDDPG writes."),
    "feed_action": _static(flag(), "Give the memory the previous action."),
    "feed_reward": _static(flag(), "Give the memory the previous reward."),
    "sequence_length": _static(count, "With memory, the truncated BPTT length."),
    "burn_in": _static(
        partial(count, minimum=0), "With memory, steps replayed before a sequence to renew its stored hidden state."
    ),
    # All with an actor.
    "critic_only": _static(_keys, "Keys of a Dict observation that the actor does not see; a.b is the key b within a."),
    "actor_network": _static(_network, "The actor's own module, in place of network."),
    "critic_network": _static(_network, "The critic's own module; for continuous Q-values it takes (obs, actions)."),
    # On-policy agents.
    "epochs": _static(size(), "Passes over each rollout."),
    "minibatches": _static(optional(size()), "Gradient steps per epoch; none is up to 16, of at least 128 steps each."),
    "gae_lambda": Setting(_share, "GAE's trace decay: 0 is one-step TD, and 1 is Monte Carlo."),
    "clip": Setting(optional(scheduled()), "How far the probability ratio may move from 1, or a schedule of it."),
    "kl_coef": Setting(optional(_not_negative), "The first weight of a penalty on the exact KL."),
    "kl_penalty_target": Setting(optional(_positive), "The KL that the penalty's weight adapts to; none fixes it."),
    "entropy_coef": Setting(scheduled(), "The weight of the entropy bonus, or a schedule of it."),
    "critic_rate_factor": Setting(
        _positive, "The critic's learning rate over the actor's, if the networks are separate."
    ),
    "value_coef": Setting(_not_negative, "The weight of the value loss."),
    "normalize_advantages": _static(
        flag(), "Standardise the advantages within each minibatch, or each of MAML's inner steps."
    ),
    "shared_network": _static(flag(), "Put the policy and value heads on one torso."),
    # Off-policy agents.
    "buffer_size": _static(count, "Rows of replay: one per step, and per episode one more for each stacked frame."),
    "batch_size": _static(size(), "Transitions per gradient step; with memory, rounded up to whole sequences."),
    "warmup_steps": _static(partial(count, minimum=0), "Environment steps of random actions before learning."),
    "updates": _static(size(), "Gradient steps per iteration."),
    "n_step": _static(
        optional(size()), "Rewards summed before bootstrapping; none is 3, or 1 offline or with hindsight."
    ),
    "sampler": Setting(samplers.check, "How replay is drawn: uniform, without_replacement or prioritized."),
    "hindsight": Setting(
        optional(such_that(lambda x: isinstance(x, Hindsight), "replay.Hindsight(...)")),
        "Hindsight experience replay, for observations with goals.",
    ),
    "recorded_share": _static(
        optional(number(low=0.0, high=1.0, above=True)), "The share of each batch that stays data from prefill."
    ),
    "tau": Setting(number(low=0.0, high=1.0, above=True), "How far the targets move to the online weights at a sync."),
    "target_period": Setting(checks.period(), "Gradient steps from one target sync to the next."),
    "huber_delta": Setting(optional(_positive), "The TD error beyond which the loss grows linearly."),
    "parameter_noise": Setting(
        optional(_positive),
        "The first scale of noise on the weights. It replaces epsilon or noise, which then set how far it reaches.",
    ),
    # Q-learning.
    "epsilon": Setting(scheduled(high=1.0), "The probability of a random action, or a schedule of it."),
    "layer_norm": _static(flag(), "LayerNorm before each activation in the hidden layers of a Q-network."),
    # Off-policy agents with an actor.
    "critics": _static(size(), "How many critics; targets use the minimum over them (clipped double Q)."),
    "actor_learning_rate": Setting(
        optional(checks.learning_rate()), "The actor's own step size, or a schedule of it; none is learning_rate."
    ),
    "shared_encoder": _static(flag(), "One image encoder or network for actor and critics, trained by the critics."),
    "squash": _static(
        checks.one_of("tanh", "clip"), "What bounds the actor's mean action: tanh, or clip. With init, the source's."
    ),
    "unsaturate": _static(
        flag(), "Pass the actor's gradient through its tanh in full when it leads away from a bound."
    ),
    "noise": Setting(_noise, "Exploration noise, in units where actions run from -1 to 1."),
    "l2_coef": Setting(optional(_not_negative), "Adds half this times the squared weight matrices to both losses."),
    "alpha": Setting(_positive, "The temperature; or, if it is learned, its first value, beside normalised rewards."),
    "learn_alpha": _static(flag(), "Adapt the temperature to meet the target entropy."),
    "target_entropy": Setting(optional(number()), "None is -(action size), or half the most for discrete actions."),
}
