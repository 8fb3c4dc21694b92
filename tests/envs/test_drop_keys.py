"""Leaving out parts of an observation."""

import json

import gymnasium
import jax
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Dict, Text
from gymnasium.vector import SyncVectorEnv, VectorWrapper

import jaxrl
from jaxrl.cli import main
from jaxrl.envs import from_gymnasium
from tests import contract
from tests.helpers import KEY
from tests.host.python_envs import TalkingWalk, Walk

TEXT = ["mission", "radio.said"]


def vector(mode):
    return VectorWrapper(SyncVectorEnv([TalkingWalk] * 2, autoreset_mode=mode))


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (lambda: TalkingWalk, {"num_envs": 2}),
        (lambda: TalkingWalk, {"num_envs": 2, "processes": 1}),
        (lambda: [TalkingWalk(), TalkingWalk()], {}),
        (lambda: vector("SameStep"), {}),
        (lambda: lambda: vector("Disabled"), {}),
    ],
    ids=["factory", "workers", "instances", "vector", "vector factory"],
)
def test_what_is_left_is_the_task_without_its_text(request, source, options):
    env = from_gymnasium(source(), drop_keys=TEXT, **options)
    assert env.observation_space == Walk.observation_space
    is_vector = "vector" in request.node.name  # It counts up from one seed.
    contract.check(env, lambda lane, seeds: contract.Plain(Walk(), seeds[0] + lane if is_vector else seeds[lane]))


def test_a_compiled_task_drops_keys_too():
    whole = jaxrl.make("Spread-v0")
    less = jaxrl.make("Spread-v0", drop_keys=(first := min(whole.observation_space)))
    obs, rest = jax.jit(lambda: (whole.reset(KEY).obs, less.reset(KEY).obs))()
    assert list(rest) == list(less.observation_space) == [name for name in obs if name != first]
    assert all((rest[name] == obs[name]).all() for name in rest)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ((), r"drop_keys=\['mission', 'radio.said'\] or --drop-keys mission radio.said"),
        ("mision", "did you mean 'mission'"),
        (list(TalkingWalk.observation_space), "leaves nothing to observe"),
        (3, "drop_keys must be a key or a list of keys"),
    ],
)
def test_the_error_says_what_to_drop(keys, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_gymnasium(TalkingWalk, drop_keys=keys)


def test_nothing_is_advised_or_dropped_where_it_cannot_help():
    for space in (Text(5), Dict(mission=Text(5))):
        with pytest.raises(TypeError, match=r"as you like\.$"):
            jaxrl.Spec(observation_space=space, action_space=Walk.action_space)
    for name in ("CartPole-v1", "FrozenLake-v1"):
        with pytest.raises(ValueError, match="drop_keys needs a Dict observation"):
            jaxrl.make(name, drop_keys="mission")


def test_the_flag_is_kept_in_the_folder_and_read_back(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(gymnasium.registry, "Talking-v0", EnvSpec("Talking-v0", TalkingWalk))
    flags = f"--steps 8 --rollout-length 8 --epochs 1 --hidden 4 --eval-episodes 1 --no-progress --out {tmp_path}"
    train = ["train", "ppo", "Talking-v0", *flags.split(), "--drop-keys"]
    assert main([*train, "radio.said", "mission"]) == 0
    assert json.loads((tmp_path / "settings.json").read_text())["drop_keys"] == TEXT
    assert main(["eval", str(tmp_path), "--episodes", "1"]) == 0
    config = jaxrl.presets.load("ppo", "Talking-v0", file=tmp_path / "settings.json")
    assert config.env.observation_space == Walk.observation_space
    assert main([*train, *TEXT, "pixels"]) == 2
    assert "drop_keys is ['mission', 'radio.said'] there" in capsys.readouterr().err
