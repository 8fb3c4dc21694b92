"""Measures of skills, teams and adaptation, for the benchmarks and for their short versions in the tests."""

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box, Discrete

import jaxrl

REACHED = 0.1  # One step of PointGoal.
TRIAL_INSTANCES = 4  # As many as each task has in MAML's preset.


def skill_paths(result, episodes, *, explore):
    """For each discrete skill, the observations of each episode."""
    policy = result.agent.policy(result.state.learner, explore=explore)
    each = (policy.with_skill(skill) for skill in range(result.agent.skills))
    return [
        [episode.obs for episode in jaxrl.data.record(own, result.env, episodes=episodes, seed=1000 + skill)]
        for skill, own in enumerate(each)
    ]


def told_apart(result, episodes=100):
    """The share of noisy paths that lie nearest their own skill's mean path. The means come from other episodes."""
    paths = np.array(skill_paths(result, 2 * episodes, explore=True)).reshape(result.agent.skills, 2, episodes, -1)
    distances = np.linalg.norm(paths[:, 1, :, None] - paths[:, 0].mean(1), axis=-1)
    return np.mean(distances.argmin(-1) == np.arange(len(paths))[:, None])


def new_goals(count):
    return np.random.default_rng(1000).uniform(-1, 1, (count, 2))


def goals_reached(result, count=50):
    """The share of goals that the planner is within one step of when the episode ends."""
    ends = [
        jaxrl.data.record(result.agent.planner(result.state.learner, goal=goal), result.env, episodes=1)[0].obs[-1]
        for goal in new_goals(count)
    ]
    return np.mean(np.linalg.norm(ends - new_goals(count), axis=-1) < REACHED)


def room_of(column, row):
    """In the 4-room map. A doorway is in none."""
    if column == 5 or row == (5 if column < 5 else 6):
        return None
    return ("top" if row < (5 if column < 5 else 6) else "bottom") + (" left" if column < 5 else " right")


def own_rooms(result, episodes=100):
    """How many skills end 80% of their noisy episodes in one room, where no other skill ends over 20% of its own."""
    ends = [[room_of(*path[-1]) for path in paths] for paths in skill_paths(result, episodes, explore=True)]
    rooms = {room for each in ends for room in each} - {None}
    shares = np.sort([[each.count(room) / episodes for each in ends] for room in rooms], axis=1)
    return int(np.sum((shares[:, -1] >= 0.8) & (shares[:, -2] <= 0.2)))


class ToOwnLandmark(jaxrl.Record):
    """The script for Spread: each disc steers so as to come to rest on its own landmark."""

    discrete: bool = jaxrl.static()

    def init_memory(self, key, num_envs):
        return None

    def act(self, key, memory, obs, **context):
        def steer(seen):
            # With no push, a disc glides on for 0.3 times its velocity, and one push moves it by 0.2 in the end.
            push = (seen[:, 4:6] - 0.3 * seen[:, :2]) / 0.2
            if not self.discrete:
                return jnp.clip(push, -1, 1)
            return jnp.stack([0.5 + 0 * push[:, 0], -push[:, 0], push[:, 0], -push[:, 1], push[:, 1]], -1).argmax(-1)

        return jaxrl.agents.Decision(action=jax.tree.map(steer, obs))


def spread_bounds(env, episodes=1000):
    """The mean returns of random play and of the script."""
    scripted = jaxrl.evaluate(ToOwnLandmark(discrete=env.task.discrete), env, episodes=episodes, seed=1000)
    return jaxrl.data.record(None, env, episodes=episodes, seed=1000).returns.mean(), scripted.mean_return


def adapted_return(agent, learner, *, inner_steps=1, goals=200):
    """The greedy policy's mean return on new goals, after adapting to each."""
    returns = []
    for seed, (x, y) in enumerate(new_goals(goals)):
        env = jaxrl.make("PointGoal-v0", num_envs=TRIAL_INSTANCES, goal_x=x, goal_y=y)
        policy = jaxrl.adapt(agent, learner, env, inner_steps=inner_steps, seed=seed)
        returns.append(jaxrl.evaluate(policy, env, episodes=1).mean_return)
    return np.mean(returns)


def settled_distance(result):
    """The median and the mean of the distance over its threshold, for new noise and batches at the end of a run.

    The rule steers the median. Rare large distances pull the mean up.
    """
    ratios = _distance_ratios(result.agent, result.state.agent, jax.random.split(jax.random.key(0), (500, 2)))
    return float(np.median(ratios)), float(np.mean(ratios))


@jax.jit
def _distance_ratios(agent, state, keys):
    def ratio(keys):
        metrics = agent.update(keys[0], state.learner, agent.sample_batch(keys[1], state), progress=1.0)[1].metrics
        return metrics["noise_distance"] / metrics["noise_threshold"]

    return jax.lax.map(ratio, keys)


class Distracted(jaxrl.Record):
    """HighLow with distractors: every step shows a random sign, and a flag marks the first, which is the one to recall.

    A writer that has not learned to gate its input loses that sign among the others.
    """

    horizon: int = 12

    observation_space, action_space = Box(-1.0, 1.0, (2,)), Box(-1.0, 1.0, (1,))

    def reset(self, key):
        sign = jax.random.rademacher(key, (), jnp.float32)
        return (sign, 0), jnp.array([sign, 1.0])

    def step(self, key, state, action):
        (sign, time), distractor = state, jax.random.rademacher(key, (), jnp.float32)
        is_last = time + 1 >= self.horizon
        reward = jnp.where(is_last, sign * action[0], 0.0)
        return (sign, time + 1), jaxrl.envs.Step(obs=jnp.array([distractor, 0.0]), reward=reward, terminated=is_last)


def distracted_returns(seeds, **settings):
    """For each seed, the return of MemoryDDPG with HighLow's preset, a constant rate for its writer, and these."""
    agent = jaxrl.presets.load("memoryddpg", "HighLow-v0").agent.replace(**{"writer_learning_rate": 3e-3} | settings)
    env = jaxrl.envs.from_jax(Distracted(), num_envs=25, max_episode_steps=Distracted.horizon)
    return jaxrl.sweep(agent, env, steps=36_000, seeds=seeds, progress=False).returns.ravel()


class SafeArm(jaxrl.Record):
    """A bandit. Arm 0 pays 0.6, and the task says which of the other two pays 1 and which 0.

    The best single policy for all tasks pulls only arm 0, from which it can learn nothing of the task.
    """

    best: int = 1

    observation_space, action_space = Box(0.0, 1.0, (1,)), Discrete(3)

    def sample_task(self, key):
        return self.replace(best=jax.random.randint(key, (), 1, 3))

    def reset(self, key):
        return 0, jnp.ones(1)

    def step(self, key, state, action):
        reward = jnp.where(action == 0, 0.6, action == self.best)
        return state, jaxrl.envs.Step(obs=jnp.ones(1), reward=reward, terminated=True)


def safe_arm_return(*, inner_steps, seed=0):
    """After training with these inner steps, the greedy policy's mean reward once it has taken one on each task."""
    agent = jaxrl.MAML(hidden=(), tasks=8, rollout_length=1, inner_learning_rate=4.0, learning_rate=0.05)
    family = jaxrl.envs.from_jax(SafeArm(), num_envs=8 * 32)
    result = jaxrl.train(agent.replace(inner_steps=inner_steps), family, steps=50_000, seed=seed, progress=False)
    envs = [jaxrl.envs.from_jax(SafeArm(best=best), num_envs=32) for best in (1, 2)]
    policies = [jaxrl.adapt(agent, result.state.learner, env, seed=seed) for env in envs]
    return np.mean([jaxrl.evaluate(*pair, episodes=1).mean_return for pair in zip(policies, envs, strict=True)])
