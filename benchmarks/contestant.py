"""One library on one workload: reads a seed per line, trains, and answers with a line of JSON.

`speed.py` starts this, in the library's own virtual environment.
"""

import json
import sys
import time

import jax
from workloads import WORKLOADS


def pick(workload, *names):
    return {name: workload[name] for name in names}


def jaxrl_functions(w):
    import jaxrl

    shared = pick(w, "learning_rate", "gamma", "max_grad_norm", "activation") | {"hidden": (64, 64)}
    if w["algorithm"] == "ppo":
        own = pick(w, "rollout_length", "epochs", "minibatches", "gae_lambda", "clip", "entropy_coef", "value_coef")
        agent = jaxrl.PPO(**shared, **own, value_clip=w["clip"])
    else:
        epsilon = jaxrl.schedules.Linear(start=1.0, end=w["final_epsilon"], until=w["exploration_share"])
        own = pick(w, "batch_size", "buffer_size", "warmup_steps", "target_period")
        agent = jaxrl.DQN(**shared, **own, epsilon=epsilon, double=True, rollout_length=1, updates=1, tau=1.0)
    env = jaxrl.make("CartPole-v1", num_envs=w["num_envs"])

    def train(seed):
        return jaxrl.train(agent, env, steps=w["steps"], seed=seed, progress=False).policy

    return train, lambda policy: jaxrl.evaluate(policy, env, episodes=100).mean_return


def rejax_functions(w):
    import rejax
    import rejax.evaluate

    shared = pick(w, "num_envs", "learning_rate", "gamma", "max_grad_norm")
    shared |= {"env": "CartPole-v1", "total_timesteps": w["steps"], "agent_kwargs": pick(w, "activation")}
    shared |= {"eval_freq": w["steps"], "skip_initial_evaluation": True}
    if w["algorithm"] == "ppo":
        algorithm = rejax.PPO.create(
            **shared,
            num_steps=w["rollout_length"],
            num_epochs=w["epochs"],
            num_minibatches=w["minibatches"],
            gae_lambda=w["gae_lambda"],
            clip_eps=w["clip"],
            ent_coef=w["entropy_coef"],
            vf_coef=w["value_coef"],
        )
    else:
        algorithm = rejax.DQN.create(
            **shared,
            **pick(w, "batch_size", "buffer_size"),
            fill_buffer=w["warmup_steps"],
            num_epochs=1,
            ddqn=True,
            eps_start=1.0,
            eps_end=w["final_epsilon"],
            exploration_fraction=w["exploration_share"],
            # rejax counts this period in environment steps, and its polyak is the share of the old target.
            target_update_freq=w["target_period"] * w["num_envs"],
            polyak=0.0,
        )
    evaluate = algorithm.eval_callback
    compiled = jax.jit(algorithm.replace(eval_callback=lambda *_: ()).train)

    def score(state):
        return float(evaluate(algorithm, state, jax.random.PRNGKey(0))[1].mean())

    return lambda seed: compiled(jax.random.PRNGKey(seed))[0], score


def main(library, workload):
    train, score = {"jaxrl": jaxrl_functions, "rejax": rejax_functions}[library](WORKLOADS[workload])
    for line in sys.stdin:
        began = time.perf_counter()
        trained = jax.block_until_ready(train(int(line)))
        seconds = time.perf_counter() - began
        report = {"seconds": seconds, "return": score(trained), "jax": jax.__version__}
        print(json.dumps(report | {"device": jax.devices()[0].device_kind}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
