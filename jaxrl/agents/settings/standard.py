"""The standard hyperparameters, which mean the same in every agent that has them."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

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


@dataclasses.dataclass(frozen=True)
class Setting:
    """`check(name, value)` gives the canonical value, and `read(name, data)` the value from a flag or a file."""

    check: Check
    help: str
    static: bool = False
    read: Callable[[str, PyTree], PyTree] = config_text.read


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
    expected = f"{', '.join(map(repr, CELLS))}, or an instance of a linen cell, such as nn.GRUCell(64)"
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
    "memory": _static(optional(_cell), f"The memory of each network: one of {', '.join(CELLS)}."),
    "memory_size": _static(
        count, "The width of a memory that is given by its name alone, or of what MemoryDDPG writes."
    ),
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
    "resets": _static(
        size(minimum=0), "How often in a run, at even intervals, the networks start afresh while replay is kept (BRO)."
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
    "dropout": _static(
        number(low=0.0, high=0.99),
        "The critics' rate of dropout, in their targets too. The actor then uses their mean (DroQ).",
    ),
    "critic_hidden": _static(checks.sizes(), "The critics' hidden layers; hidden is the actor's."),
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
    "target_entropy": Setting(
        optional(number()),
        "None is -(action size), or half that in XQC; for discrete actions, 0.5 log(number of actions).",
    ),
}
