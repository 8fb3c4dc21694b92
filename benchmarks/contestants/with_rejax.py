"""rejax, with its evaluation off."""

import flax.linen as nn
import jax
import numpy as np
import rejax
from rejax import networks

from contestants import pick


class MinAtarTorso(nn.Module):
    """The network that jaxrl gives such images. rejax has only MLPs."""

    @nn.compact
    def __call__(self, obs):
        x = nn.relu(nn.Conv(16, (3, 3), padding="VALID")(obs.reshape(-1, *obs.shape[-3:])))
        return nn.relu(nn.Dense(128)(x.reshape(len(x), -1)))


class MinAtarActor(networks.DiscretePolicy):
    def setup(self):
        self.features, self.action_logits = MinAtarTorso(), nn.Dense(self.action_dim)


class MinAtarCritic(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(1)(MinAtarTorso()(obs)).squeeze(1)


def prepare(library, w):
    algorithm = algorithm_for(w)
    if w["task"].endswith("MinAtar"):
        algorithm = algorithm.replace(actor=MinAtarActor(algorithm.actor.action_dim, (), None), critic=MinAtarCritic())
    train = algorithm.replace(eval_callback=lambda *_: ()).train
    compiled = jax.jit(jax.vmap(train) if "seeds" in w else train)

    def run(seed):
        key = jax.random.PRNGKey(seed)
        return jax.block_until_ready(compiled(jax.random.split(key, w["seeds"]) if "seeds" in w else key)[0])

    def mean_return(state):
        return algorithm.eval_callback(algorithm, state, jax.random.PRNGKey(0))[1].mean()

    scores = jax.jit(jax.vmap(mean_return) if "seeds" in w else mean_return)
    return run, lambda state: np.median(scores(state))


def algorithm_for(w):
    shared = pick(w, "num_envs", "learning_rate", "gamma") | {"env": w["task"], "total_timesteps": w["steps"]}
    shared |= {"eval_freq": w["steps"], "skip_initial_evaluation": True}
    if w["algorithm"] == "ppo":
        return rejax.PPO.create(
            **shared,
            gae_lambda=w["gae_lambda"],
            max_grad_norm=w["max_grad_norm"] or np.inf,
            agent_kwargs={"activation": w["activation"], "hidden_layer_sizes": w["hidden"]},
            num_steps=w["rollout_length"],
            num_epochs=w["epochs"],
            num_minibatches=w["minibatches"],
            clip_eps=w["clip"],
            ent_coef=w["entropy_coef"],
            vf_coef=w["value_coef"],
        )
    return rejax.SAC.create(
        **shared,
        **pick(w, "batch_size", "buffer_size"),
        fill_buffer=w["warmup_steps"],
        num_epochs=1,
        agent_kwargs=pick(w, "activation"),
        hidden_layer_sizes=w["hidden"],
        polyak=1 - w["tau"],  # The share of the old target.
        target_update_freq=1,
    )
