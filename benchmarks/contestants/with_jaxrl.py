"""jaxrl, through its public interface, with its usual checks and metrics."""

import flax.linen as nn
import jax
import numpy as np

import jaxrl
from contestants import pick, rounds


class OwnMLP(nn.Module):
    """As a user would write it."""

    hidden: tuple[int, ...]

    @nn.compact
    def __call__(self, x):
        for size in self.hidden:
            x = nn.tanh(nn.Dense(size)(x))
        return x


def prepare(library, w):
    if w["algorithm"] == "replay":
        return prepare_replay(w)
    processes = pick(w, "processes") if "processes" in w else {}
    agent, env = agent_for(w), jaxrl.make(w["task"], num_envs=w["num_envs"], backend=w.get("backend"), **processes)

    def run(seed):
        if "seeds" in w:
            seeds = range(seed * w["seeds"], (seed + 1) * w["seeds"])
            return jaxrl.sweep(agent, env, steps=w["steps"], seeds=seeds, progress=False)
        return jax.block_until_ready(jaxrl.train(agent, env, steps=w["steps"], seed=seed, progress=False).policy)

    def score(trained):
        return np.median(trained.returns) if "seeds" in w else jaxrl.evaluate(trained, env, episodes=16).mean_return

    return run, score


def agent_for(w):
    """The peers have neither normalisers nor n-step returns here, and nor do these, unless they have `settings`."""
    if "settings" in w:
        return getattr(jaxrl, w["algorithm"])(**w["settings"])
    shared = pick(w, "learning_rate", "gamma", "hidden", "activation")
    shared |= {"normalize_observations": False, "normalize_rewards": False}
    if w["algorithm"] == "ppo":
        own = pick(w, "rollout_length", "epochs", "minibatches", "gae_lambda", "clip", "entropy_coef", "value_coef")
        own["shared_network"] = w["task"].startswith("ALE/")
        own["critic_rate_factor"] = 1.0
        shared |= {"network": OwnMLP(w["hidden"]), "hidden": ()} if w.get("is_own_network") else {}
        return jaxrl.PPO(**shared, **own, value_clip=w["clip"], max_grad_norm=w["max_grad_norm"])
    shared |= pick(w, "batch_size", "buffer_size", "warmup_steps") | {"rollout_length": 1, "updates": 1, "n_step": 1}
    if w["algorithm"] == "sac":
        return jaxrl.SAC(**shared, tau=w["tau"], critics=2, alpha=1.0)
    epsilon = jaxrl.schedules.Linear(start=1.0, end=w["final_epsilon"], until=w["exploration_share"])
    double = "sb3" not in w["peers"]  # Its DQN has no such option.
    shared["layer_norm"] = False
    return jaxrl.DQN(**shared, **pick(w, "target_period", "max_grad_norm"), epsilon=epsilon, double=double, tau=1.0)


def prepare_replay(w):
    buffer = jaxrl.replay.Buffer(capacity=w["capacity"], sampler=jaxrl.replay.Prioritized(alpha=w["alpha"]))

    def sample(key, state):
        drawn = buffer.sample(key, state, w["batch_size"])
        return drawn.data, drawn.ids

    return rounds.prepare(w, init=buffer.init, add=buffer.add, sample=sample, set_priorities=buffer.update_priorities)
