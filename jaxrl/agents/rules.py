"""How a policy chooses an action, in network units, from its network's output."""

import jax.numpy as jnp

from jaxrl import exploration, spaces
from jaxrl.core.record import Record, static
from jaxrl.core.rollout import Rollout
from jaxrl.core.types import Array, Key, PyTree, Scalar
from jaxrl.distributions import Distribution
from jaxrl.interfaces.protocols import Decision
from jaxrl.spaces import Spec, masks

__all__ = ["Argmax", "Direct", "EpsilonGreedy", "Mode", "Noisy", "Rule", "Sample"]


class Rule(Record):
    """The base of all rules. One of your own defines `greedy`, and `choose` if it explores."""

    def init(self, spec: Spec, num_envs: int) -> PyTree:
        """What the rule carries from step to step."""
        return None

    def choose(self, key: Key, memory: PyTree, output: PyTree, first: Array | None) -> Decision:
        """The action of `policy.act`."""
        return Decision(action=self.greedy(output))

    def greedy(self, output: PyTree) -> PyTree:
        """The action of `policy(obs)`."""
        raise NotImplementedError


class Mode(Rule):
    """The output is a distribution; take its mode."""

    def greedy(self, output: Distribution) -> PyTree:
        return output.mode()


class Sample(Mode):
    """The output is a distribution; sample it. The extras are the `sample`, its `log_prob` and the `distribution`."""

    def choose(self, key: Key, memory: None, output: Distribution, first: Array | None) -> Decision:
        sample, log_prob = output.sample_and_log_prob(key)
        return Decision(action=sample, extras={"sample": sample, "log_prob": log_prob, "distribution": output})

    @staticmethod
    def read_extras(rollout: Rollout) -> tuple[PyTree, Array]:
        """The samples and log-probabilities that a rollout under this rule has kept."""
        if not isinstance(rollout.extras, dict) or not {"sample", "log_prob"} <= rollout.extras.keys():
            raise ValueError("rollout.extras must hold the extras of the exploring policy's decisions.")
        return rollout.extras["sample"], rollout.extras["log_prob"]


class Argmax(Rule):
    """The output is Q-values, -inf for actions that are not allowed; take the best action."""

    def greedy(self, output: Array) -> Array:
        return output.argmax(-1)


class EpsilonGreedy(Argmax):
    """With probability `epsilon`, a random action among those that are allowed."""

    epsilon: Scalar
    spec: Spec = static()

    def choose(self, key: Key, memory: None, output: Array, first: Array | None) -> Decision:
        mask = output != -jnp.inf if masks.present(self.spec) else None
        return Decision(action=exploration.epsilon_greedy(key, q_values=output, epsilon=self.epsilon, mask=mask))


class Direct(Rule):
    """The output is the action."""

    def greedy(self, output: Array) -> Array:
        return output


class Noisy(Direct):
    """The output plus action noise, as it is at this `progress`."""

    noise: exploration.Noise
    progress: Scalar

    def init(self, spec: Spec, num_envs: int) -> PyTree:
        return self.noise.init((num_envs, spaces.action_size(spec)))

    def choose(self, key: Key, memory: PyTree, output: Array, first: Array | None) -> Decision:
        memory, action = self.noise.perturb(key, memory, output, first=first, progress=self.progress)
        return Decision(action=action, memory=memory)
