"""The matrix products that a workload cannot do without, and how fast this machine can do them."""

import itertools
import subprocess
import sys

_SPACES = {"CartPole-v1": (4, 2), "Pendulum-v1": (3, 1)}
_TIME_A_PRODUCT = """
import time, jax, jax.numpy as jnp
side = 1024 if jax.default_backend() == "cpu" else 8192
square, product, times = jnp.ones((side, side)), jax.jit(jnp.matmul), []
for _ in range(100):
    began = time.perf_counter()
    product(square, square).block_until_ready()
    times.append(time.perf_counter() - began)
print(2 * side**3 / min(times))
"""


def limit():
    """FLOP/s of one large product on all cores, at its best. It is timed in another process, which lets a TPU go."""
    return float(subprocess.check_output([sys.executable, "-c", _TIME_A_PRODUCT]))


def per_step(w):
    """FLOP for each environment step of a compiled workload, or `None`. A backward pass counts as two forward ones."""
    if w["algorithm"] == "replay" or "backend" in w or not w["hidden"] or "is_cold" in w:
        return None
    seen, actions = _SPACES[w["task"]]

    def forward(inputs, outputs):
        return sum(2 * a * b for a, b in itertools.pairwise((inputs, *w["hidden"], outputs)))

    if w["algorithm"] == "ppo":
        return (1 + 3 * w["epochs"]) * (forward(seen, actions) + forward(seen, 1))
    if w["algorithm"] == "dqn":  # Both networks on the successors, and a gradient.
        return (1 + 5 * w["batch_size"] / w["num_envs"]) * forward(seen, actions)
    # The actor on the successors and its gradient. Each critic: the target, its gradient, and one for the action.
    actor, critic = forward(seen, 2 * actions), forward(seen + actions, 1)
    return actor + w["batch_size"] / w["num_envs"] * (4 * actor + 2 * 6 * critic)
