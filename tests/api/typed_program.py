"""A user's program, for mypy alone. Each `ignore` marks a mistake that it must find."""

from typing import assert_type

import jaxrl
from jaxrl import data
from jaxrl.agents import TrainedPolicy
from jaxrl.envs import JaxEnv, PythonEnv


def program(task: str) -> None:
    env = assert_type(jaxrl.make("CartPole-v1", num_envs=8), JaxEnv)
    assert_type(jaxrl.make(task, backend="brax"), JaxEnv)
    assert_type(jaxrl.make("CartPole-v1", backend="gymnasium"), PythonEnv)
    assert_type(jaxrl.make(task), JaxEnv | PythonEnv)

    result = jaxrl.train(jaxrl.PPO(gamma=0.9, learning_rate=jaxrl.schedules.Linear(end=0.0)), env, steps=1)
    assert_type(result.agent, jaxrl.PPO)
    assert_type(result.policy, TrainedPolicy)
    assert_type(jaxrl.evaluate(result.policy, env), jaxrl.training.Evaluation)
    jaxrl.export(result.policy, "policy.onnx")

    meta = jaxrl.train(jaxrl.MAML(), jaxrl.make("PointGoal-v0"), steps=1)
    assert_type(jaxrl.adapt(meta.agent, meta.state.learner, env), TrainedPolicy)
    for agent in (
        jaxrl.APPO(),
        jaxrl.DADS(),
        jaxrl.DQN(),
        jaxrl.MADDPG(),
        jaxrl.MemoryDDPG(),
        jaxrl.SAC(),
        jaxrl.TD3(),
    ):
        jaxrl.train(agent, env, steps=1)
    assert_type(jaxrl.train_offline(jaxrl.BC(), data.load("episodes"), steps=1).agent, jaxrl.BC)
    assert_type(jaxrl.train_offline(jaxrl.SAC(), data.load("episodes"), steps=1).agent, jaxrl.SAC)
    assert_type(jaxrl.load_policy("run"), TrainedPolicy)

    jaxrl.trian()  # type: ignore[attr-defined]
    jaxrl.PPO(gama=0.9)  # type: ignore[call-arg]
    jaxrl.DQN(batch_size="large")  # type: ignore[arg-type]
    jaxrl.train(jaxrl.BC(), env, steps=1)  # type: ignore[type-var]
    jaxrl.train(jaxrl.PPO(), "CartPole-v1", steps=1)  # type: ignore[arg-type]
    jaxrl.train_offline(jaxrl.PPO(), data.load("episodes"), steps=1)  # type: ignore[type-var]
    print(jaxrl.load("run").polcy)  # type: ignore[union-attr]
    print(result.policy.predict)  # type: ignore[attr-defined]
