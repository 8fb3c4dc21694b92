"""Exported policies, run by a Python that has JAX and nothing else."""

import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space

import jaxrl
from jaxrl import exploration, normalize
from tests.agents.cases import init_learner
from tests.helpers import close

SCRIPT = """
import importlib.util, json, sys
import jax, numpy as np
assert not any(map(importlib.util.find_spec, ["jaxrl", "flax", "gymnasium"]))
answers = []
for path, batches in json.load(sys.stdin):
    exported = jax.export.deserialize(bytearray(open(path, "rb").read()))
    assert exported.platforms == ("cpu", "cuda", "tpu")
    for leaves in batches:
        (obs,), _ = exported.in_tree.unflatten(np.array(x, form.dtype) for x, form in zip(leaves, exported.in_avals))
        answers.append([leaf.tolist() for leaf in jax.tree.leaves(exported.call(obs))])
print(json.dumps(answers))
"""
SENSES = Dict(speed=Box(-9.0, 9.0, (3,)), gear=Discrete(4, start=1), view=Box(0, 255, (2, 6, 6), np.uint8))
BOX = Box(np.float32([[1, -8]]), np.float32([[2, 30]]))
SMALL = {"hidden": (8,), "normalize_observations": True}


def policy_of(agent, observations, actions, *, explore=False):
    learner = init_learner(agent, jaxrl.Spec(observation_space=observations, action_space=actions))
    policy = agent.policy(learner, explore=explore)
    return policy.replace(obs_stats=normalize.update(policy.obs_stats, batch_space(observations, 9).sample()))


def test_every_agents_policy_runs_without_jaxrl_at_any_batch_size(tmp_path):
    masked = Dict(speed=SENSES["speed"], action_mask=Box(0.5, 1.0, (3,)))
    cases = [
        (jaxrl.PPO(**SMALL), SENSES, Dict(aim=BOX, keys=Tuple([MultiDiscrete([2, 3]), MultiBinary(2)]))),
        (jaxrl.DQN(**SMALL), masked, Discrete(3, start=-1)),
        (jaxrl.SAC(**SMALL), SENSES["speed"], BOX),
        (jaxrl.DDPG(**SMALL), SENSES["speed"], BOX),
        (jaxrl.TD3(**SMALL), SENSES["speed"], BOX),
    ]
    orders, expected = [], []
    for index, (agent, observations, actions) in enumerate(cases):
        observations.seed(index)
        policy = policy_of(agent, observations, actions)
        jaxrl.export(policy, path := tmp_path / f"{index}.jax")
        many = batch_space(observations, 7).sample()
        orders.append([str(path), [[leaf[:size].tolist() for leaf in jax.tree.leaves(many)] for size in (1, 7)]])
        expected += [[leaf[:size] for leaf in jax.tree.leaves(policy(many))] for size in (1, 7)]

    (site := tmp_path / "site").mkdir()
    for package in ("jax", "jaxlib", "numpy", "scipy", "ml_dtypes", "opt_einsum", "flatbuffers"):
        (site / package).symlink_to(Path(importlib.util.find_spec(package).origin).parent)
    command = [sys.executable, "-I", "-S", "-c", f"import sys; sys.path.append({str(site)!r})\n{SCRIPT}"]
    done = subprocess.run(command, input=json.dumps(orders), capture_output=True, text=True, cwd=site, check=False)
    assert done.returncode == 0, done.stderr
    for ours, theirs in zip(expected, json.loads(done.stdout), strict=True):
        for leaf, other in zip(ours, theirs, strict=True):
            close(other, leaf, 1e-4)


def test_memory_is_carried_and_starts_afresh_inside_the_file(tmp_path):
    agent = jaxrl.DDPG(**SMALL, noise=exploration.OrnsteinUhlenbeck(scale=0.0, theta=0.5))
    policy, obs = policy_of(agent, SENSES["speed"], Box(-4.0, 4.0, (1,)), explore=True), np.zeros((2, 3), np.float32)
    with pytest.raises(TypeError, match="has memory"):
        policy(obs)
    jaxrl.export(policy, tmp_path / "policy.jax")
    exported = jax.export.deserialize(bytearray((tmp_path / "policy.jax").read_bytes()))
    memory, first = (np.full((2, 1), 0.2, np.float32),), np.array([True, False])
    actions, (memory,) = exported.call(obs, memory, first, np.zeros(2, np.float32), np.uint32(0))
    close(memory, np.array([[0], [0.1]]))
    close(actions[1] - actions[0], np.array([0.4]))


def test_a_name_of_another_format_is_refused_and_a_neutral_one_is_not(tmp_path):
    policy = policy_of(jaxrl.SAC(**SMALL), SENSES["speed"], BOX)
    for suffix in (".c", ".h", ".js", ".TFLITE", ".pt", ".json", ".py", ".onnx.gz", ".zip"):
        with pytest.raises(ValueError, match=r"does not write \.\w+ files\. End the name in \.onnx"):
            jaxrl.export(policy, tmp_path / f"policy{suffix}")
    assert not list(tmp_path.iterdir())
    for name in ("policy.bin", "policy-v1.2"):
        jaxrl.export(policy, tmp_path / name, platforms=["cpu"])
        assert jax.export.deserialize(bytearray((tmp_path / name).read_bytes())).platforms == ("cpu",)
