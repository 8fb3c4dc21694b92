"""A family of tasks, as an agent with its own iteration meets it."""

import jax

from jaxrl.core.record import Record
from jaxrl.core.rollout import Rollout
from jaxrl.core.types import Key, Metrics, PyTree
from jaxrl.envs.collecting import Collector, collect, with_gaps
from jaxrl.envs.vector import JaxEnv, sample_task
from jaxrl.interfaces.protocols import Policy


class Family(Record):
    """The `TaskFamily` of a JAX environment. They are its leaves, so `vmap` runs several at once."""

    env: JaxEnv

    @property
    def num_envs(self) -> int:
        return self.env.num_envs

    def draw(self, key: Key) -> PyTree:
        return sample_task(self.env.task, key)

    def collect(self, key: Key, task: PyTree, policy: Policy, *, num_envs: int, length: int) -> tuple[Rollout, Metrics]:
        env = self.env.replace(task=task).resized(num_envs)
        reset_key, memory_key, key = jax.random.split(key, 3)
        begin = Collector(episodes=env.reset(reset_key), memory=policy.init_memory(memory_key, num_envs))
        _, rollout, metrics = collect(key, env, policy, begin, length)
        return rollout, metrics if jax.debug_nans.value else with_gaps(metrics)
