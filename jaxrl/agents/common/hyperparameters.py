"""Every setting's meaning and range, stated once: a name means the same in each agent that has it."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import jax
import numpy as np
import optax

from jaxrl import schedules
from jaxrl.core import checks, names
from jaxrl.networks.cells import CELLS
from jaxrl.networks.torsos import ACTIVATIONS, Module
from jaxrl.replay import samplers

# An agent, to the shared functions that read its settings by these names.
Settings: TypeAlias = Any
Optimizer: TypeAlias = Callable[[Any], optax.GradientTransformation]
Cell: TypeAlias = str | Module
Check: TypeAlias = Callable[[str, Any], Any]

# These are sizes only while another setting is on, and otherwise unused.
_SIZES_IF = {
    "memory_size": "memory",
    "sequence_length": "memory",
    "burn_in": "memory",
    "other_skills": "continuous_skills",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setting:
    """`check(name, value)` returns the value in its canonical form, or raises."""

    check: Check
    help: str


def check(agent: Settings) -> None:
    """Check an agent's settings, and store them in canonical form so that equal agents share a compilation."""
    for field in dataclasses.fields(agent):
        if field.name in SETTINGS:
            object.__setattr__(agent, field.name, SETTINGS[field.name].check(field.name, getattr(agent, field.name)))
    for name, switch in _SIZES_IF.items():
        if hasattr(agent, name) and getattr(agent, switch, True):
            checks.size(name, getattr(agent, name), minimum=0)
    if getattr(agent, "shared_network", False) and agent.critic_only:
        raise ValueError("critic_only needs separate networks; turn shared_network off.")
    if getattr(agent, "memory", "") is None and any(
        getattr(agent, name, False) for name in ("feed_action", "feed_reward")
    ):
        raise ValueError("feed_action and feed_reward are inputs of the memory; set memory, such as 'gru'.")
    if getattr(agent, "memory", None) is not None and getattr(agent, "n_step", 1) > getattr(
        agent, "sequence_length", 1
    ):
        raise ValueError(f"n_step is {agent.n_step}, but returns stop at sequence_length, {agent.sequence_length}.")


def optional(inner: Check) -> Check:
    return lambda name, value: None if value is None else inner(name, value)


def _such_that(test: Callable[[Any], bool], expected: str) -> Check:
    def checked(name: str, value: Any) -> Any:
        if not test(value):
            raise TypeError(f"{name} must be {expected}, but is {value!r}.")
        return value

    return checked


def _hidden(name: str, value: Any) -> tuple[int, ...]:
    _such_that(lambda x: isinstance(x, Sequence) and not isinstance(x, str), "sizes such as (64, 64)")(name, value)
    return tuple(checks.size(f"each size in {name}", size) for size in value)


def _indices(name: str, value: Any) -> tuple[int, ...]:
    _such_that(lambda x: isinstance(x, Sequence) and not isinstance(x, str), "indices such as (0, 1)")(name, value)
    return tuple(checks.size(f"each index in {name}", index, minimum=0) for index in value)


def _keys(name: str, value: Any) -> tuple[str, ...]:
    keys = (value,) if isinstance(value, str) else value
    _such_that(lambda x: isinstance(x, Sequence) and all(isinstance(key, str) for key in x), "names")(name, keys)
    return tuple(keys)


def _activation(name: str, value: Any) -> Any:
    if not callable(value):
        names.look_up(name, value, ACTIVATIONS)
    return value


def _cell(name: str, value: Any) -> Any:
    if isinstance(value, str):
        names.look_up(name, value, CELLS)
        return value
    expected = "'gru', 'lstm', or an instance of a linen cell, such as nn.GRUCell(64)"
    return _such_that(lambda x: isinstance(x, Module) and hasattr(x, "initialize_carry"), expected)(name, value)


def _one_of(*choices: str) -> Check:
    return lambda name, value: names.look_up(name, value, {choice: choice for choice in choices})


def _validation_share(name: str, value: Any) -> float:
    return float(checks.number(name, value, low=0.0, high=0.9))


def _period(name: str, value: Any) -> Any:
    """A count that is a leaf, so it may be an array."""
    if isinstance(value, jax.Array | np.ndarray):
        return checks.number(name, checks.integers(name, value), low=1)
    return checks.size(name, value)


_count = checks.size
_flag = _such_that(lambda x: isinstance(x, bool), "True or False")
_share = partial(checks.number, low=0.0, high=1.0)
_positive = partial(checks.number, low=0.0, above=True)
_not_negative = partial(checks.number, low=0.0)
_scheduled = partial(schedules.check, low=0.0)
_optimizer = _such_that(callable, "a function of the learning rate, such as optax.adam (not optax.adam(1e-3))")
_network = _such_that(lambda x: isinstance(x, Module), "an instance of a flax.linen module")
_noise = _such_that(
    lambda x: hasattr(x, "perturb") and not isinstance(x, type), "exploration.Gaussian(...), or noise like it"
)

_TABLE: dict[str, tuple[Check, str]] = {
    # All agents.
    "learning_rate": (_scheduled, "The optimiser's step size, or a schedule of it."),
    "gamma": (_share, "The discount per step."),
    "rollout_length": (_count, "Steps of each environment per iteration."),
    "hidden": (_hidden, "The sizes of the hidden layers."),
    "activation": (_activation, f"One of {', '.join(ACTIVATIONS)}."),
    "network": (optional(_network), "Your own linen module from observations to features."),
    "optimizer": (_optimizer, "A function from a learning rate to an optax transformation."),
    "max_grad_norm": (optional(_positive), "Scale gradients down to this norm."),
    "normalize_observations": (_flag, "Standardise floating-point observations by their running moments."),
    "normalize_rewards": (_flag, "Divide rewards by the running deviation of the discounted return."),
    "extra_loss": (optional(_such_that(callable, "a function")), "Your own term to add to the loss."),
    # Memory.
    "memory": (optional(_cell), f"A recurrent cell for each network: {' or '.join(CELLS)}."),
    "memory_size": (checks.count, "The units of a built-in cell, or of what MemoryDDPG writes."),
    "feed_action": (_flag, "Give the memory the previous action."),
    "feed_reward": (_flag, "Give the memory the previous reward."),
    "sequence_length": (checks.count, "With memory, the steps that a gradient goes back through."),
    "burn_in": (
        partial(checks.count, minimum=0),
        "With memory, steps replayed before a sequence to renew its stored state.",
    ),
    # All with an actor.
    "critic_only": (_keys, "Keys of a Dict observation that the actor does not see; a.b is the key b within a."),
    # PPO.
    "epochs": (_count, "Passes over each rollout."),
    "minibatches": (_count, "Gradient steps per epoch."),
    "gae_lambda": (_share, "GAE's trace decay: 0 is one-step TD, and 1 is Monte Carlo."),
    "clip": (optional(_scheduled), "How far the probability ratio may move from 1, or a schedule of it."),
    "value_clip": (optional(_scheduled), "How far values may move in one iteration, or a schedule of it."),
    "target_kl": (optional(_positive), "Stop an iteration's updates once the KL exceeds 1.5 times this."),
    "kl_coef": (optional(_not_negative), "The first weight of a penalty on the exact KL."),
    "kl_penalty_target": (optional(_positive), "The KL that the penalty's weight adapts to; none fixes it."),
    "entropy_coef": (_scheduled, "The weight of the entropy bonus, or a schedule of it."),
    "value_coef": (_not_negative, "The weight of the value loss."),
    "normalize_advantages": (_flag, "Standardise the advantages within each minibatch, or each of MAML's inner steps."),
    "shared_network": (_flag, "Put the policy and value heads on one torso."),
    # APPO.
    "max_ratio": (
        _positive,
        "The bound on an importance ratio: APPO's behaviour / target, or DADS's policy / behaviour.",
    ),
    "max_rho": (_positive, "The bound on target / behaviour in V-trace's errors."),
    # Off-policy agents.
    "buffer_size": (checks.count, "Rows of replay: one per step, and per episode one more for each stacked frame."),
    "batch_size": (_count, "Transitions per gradient step; with memory, rounded up to whole sequences."),
    "warmup_steps": (partial(checks.count, minimum=0), "Environment steps of random actions before learning."),
    "updates": (_count, "Gradient steps per iteration."),
    "n_step": (_count, "Rewards summed before bootstrapping."),
    "sampler": (samplers.check, "Uniform or prioritised replay."),
    "tau": (partial(_share, above=True), "How far the targets move to the online weights at each sync."),
    "target_period": (_period, "Gradient steps from one target sync to the next."),
    "huber_delta": (optional(_positive), "The TD error beyond which the loss grows linearly."),
    "parameter_noise": (
        optional(_positive),
        "The first scale of noise on the weights. It replaces epsilon or noise, which then set how far it reaches.",
    ),
    # DQN.
    "double": (_flag, "Let the online network choose the next action."),
    "dueling": (_flag, "Split Q into a value and advantages."),
    "epsilon": (partial(_scheduled, high=1.0), "The chance of a random action, or a schedule of it."),
    # DDPG, TD3 and SAC.
    "critics": (_count, "How many critics; targets use the least of their values."),
    "actor_learning_rate": (
        optional(_scheduled),
        "The actor's own step size, or a schedule of it; none is learning_rate.",
    ),
    "noise": (_noise, "Exploration noise, in units where actions run from -1 to 1."),
    "policy_delay": (_period, "Gradient steps of the critics for each one of the actor."),
    "target_noise": (optional(_not_negative), "The scale of the noise on target actions, in the same units."),
    "target_noise_clip": (_not_negative, "The bound on each element of that noise."),
    "l2_coef": (optional(_not_negative), "Adds half this times the squared kernels to both losses."),
    "alpha": (_positive, "The temperature, or its first value if it is learned."),
    "learn_alpha": (_flag, "Adapt the temperature to meet the target entropy."),
    "target_entropy": (optional(checks.number), "None is -(action size), or half the most for discrete actions."),
    # MADDPG.
    "logit_l2_coef": (_not_negative, "The weight of the mean squared logits of discrete actors."),
    "gumbel_temperature": (_positive, "Of the softmax that discrete actions take their gradient from."),
    # DADS.
    "skills": (_count, "How many skills; or with continuous_skills, how many numbers a skill has."),
    "continuous_skills": (_flag, "Skills are uniform from -1 to 1, and not one-hot."),
    "skill_features": (_indices, "Which numbers of the observation's boxes the skills should change; by default all."),
    "relative_skills": (_flag, "Predict a change from the skill alone, so that a skill must do the same everywhere."),
    "other_skills": (
        checks.count,
        "How many other continuous skills a reward compares with; discrete ones use all others.",
    ),
    "components": (_count, "The normal distributions in the skill-dynamics model's mixture."),
    # MAML.
    "tasks": (_count, "Tasks per iteration. They share the environments out."),
    "inner_steps": (partial(_count, minimum=0), "Policy-gradient steps on each task; 0 trains on all tasks at once."),
    "inner_learning_rate": (_not_negative, "The size of those steps."),
    # MARWIL.
    "beta": (_scheduled, "How much advantages count, or a schedule of it; 0 is behaviour cloning."),
    "max_weight": (_positive, "The most that one action counts."),
    "scale_rate": (partial(_share, above=True), "How far the advantages' mean square moves to each batch's."),
    # MemoryDDPG.
    "writer_learning_rate": (_scheduled, "The writer's step size, or a schedule of it."),
    "writer_l2_coef": (optional(_not_negative), "As l2_coef, for the writer."),
    "shared_optimizer": (_flag, "Train the writer with the action head's optimiser, rate and l2_coef."),
    "write_noise": (_scheduled, "The scale of the noise on writes, which run from -1 to 1, or a schedule of it."),
    "actor_loss": (_one_of("policy", "both"), "What the action head minimises: policy is -Q; both adds the writer's."),
    "writer_loss": (
        _one_of("policy", "bellman", "both"),
        "What the writer minimises: policy is -Q; bellman is the Bellman error and the saved gradient; or both.",
    ),
    "bellman_coef": (_not_negative, "The weight of that Bellman error."),
    "write_back": (_flag, "Store the unrolled policy's writes in place of the old ones."),
    "saved_gradients": (_flag, "Store the gradient at each memory, and go on from it at the end of a window."),
    "last_step_only": (_flag, "In -Q, let the gradient through the critic's memory at a window's last step only."),
    "stored_first_memory": (_flag, "Unroll from a window's stored memory, and not from zeros."),
    "refresh_period": (optional(_count), "Iterations in which all stored memories are written anew."),
    "validation_share": (_validation_share, "The share of episodes that are held out, for the validation losses."),
}
SETTINGS = {name: Setting(check=check, help=help) for name, (check, help) in _TABLE.items()}
