"""Networks with statistics and dropout, in linen, NNX and Equinox; separate networks; a shared encoder."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from gymnasium.spaces import Box, Discrete

import jaxrl
from jaxrl import networks, replay, schedules, targets
from jaxrl.agents import Model, Optimizer, TrainState, l2_penalty
from jaxrl.networks import heads
from jaxrl.storage import array_names
from tests.agents.cases import CASES, over, rollout_of
from tests.agents.test_updates import ready
from tests.helpers import KEY, RAW, Probe, assert_identical, close, differ, stop_at

SPEC = jaxrl.Spec(observation_space=Box(-9.0, 9.0, (2,)), action_space=Discrete(2))
OBS = np.float32([[1, 2], [3, 2], [1, 6], [3, 6]])  # Means 2 and 4, variances 1 and 4.
STILL = Optimizer(learning_rate=0.0, factory=optax.sgd)


class Linen(nn.Module):
    rate: float = 0.0

    @nn.compact
    def __call__(self, obs, train: bool):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(obs)
        return nn.Dropout(self.rate, deterministic=not train)(nn.Dense(16)(x))


class NNX(nnx.Module):
    def __init__(self, rate, rngs):
        self.norm = nnx.BatchNorm(2, momentum=0.5, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(2, 16, rngs=rngs), nnx.Dropout(rate, rngs=rngs)])

    def __call__(self, obs):
        return self.layers[1](self.layers[0](self.norm(obs)))


class Equinox(eqx.Module):
    norm: eqx.nn.BatchNorm
    linear: eqx.nn.Linear
    dropout: eqx.nn.Dropout

    def __init__(self, rate, key):
        self.norm = eqx.nn.BatchNorm(2, "batch", momentum=0.5, mode="batch")
        self.linear, self.dropout = eqx.nn.Linear(2, 16, key=key), eqx.nn.Dropout(rate)

    def __call__(self, obs, state, *, key):
        x, state = self.norm(obs, state)
        return self.dropout(self.linear(x), key=key), state


LIBRARIES = {
    "linen": Linen,
    "nnx": lambda rate: networks.from_nnx(lambda rngs: NNX(rate, rngs)),
    "equinox": lambda rate: networks.from_equinox(lambda key: Equinox(rate, key)),
}
EACH_LIBRARY = pytest.mark.parametrize("make", LIBRARIES.values(), ids=LIBRARIES)


def model_of(network):
    return Model(spec=SPEC, head=heads.Value(), mlp=networks.MLP(), network=network)


def statistics(tree):
    return [np.asarray(leaf) for name, leaf in array_names.flatten(tree).items() if "batch_stats" in name]


def holds(tree, values):
    return any(leaf.shape == np.shape(values) and np.allclose(leaf, values, atol=1e-5) for leaf in statistics(tree))


def twice(model, optimizer=STILL, **options):
    """The state before and after a step whose loss calls the model twice, those calls' outputs, and a later one's."""

    def loss(params):
        outputs = jnp.stack([model.run(params, OBS), model.run(params, OBS)])
        return jnp.square(outputs - 1).mean(), outputs

    @jax.jit
    def run():
        before = TrainState.init(model.init_params(KEY), optimizer)
        after, step = before.minimize(loss, optimizer, **options)
        return before, after, step.aux, jnp.stack([model.run(after.params, OBS)[0], model.run(after.params, OBS[0])])

    return run()


@EACH_LIBRARY
def test_each_call_in_a_loss_moves_the_statistics_and_draws_its_own_dropout(make):
    optimizer = Optimizer(learning_rate=0.1, factory=lambda rate: optax.adamw(rate, weight_decay=1.0))
    before, after, (first, second), (in_batch, alone) = twice(model_of(make(0.5)), optimizer, key=KEY)
    assert holds(after.params, [1.5, 3.0])  # Twice half of the way from 0, and no weight decay.
    assert not np.allclose(first, second)
    close(in_batch, alone)
    assert all(jax.tree.leaves(jax.tree.map(differ, before.weights["head"], after.weights["head"])))
    assert differ(before.weights["network"], after.weights["network"])
    assert not statistics(after.optimizer_state)


@EACH_LIBRARY
def test_evaluation_mode_keeps_the_statistics_and_drops_nothing(make):
    before, after, (first, second), _ = twice(model_of(make(0.5)), train=False)
    assert_identical(before.params, after.params)
    close(first, second)


@EACH_LIBRARY
def test_each_seed_and_each_critic_has_its_own_weights(make):
    first, second = jax.jit(lambda: model_of(make(0.0)).init_ensemble(KEY, 2))()
    assert differ(first["network"], second["network"])


@EACH_LIBRARY
def test_parameter_noise_and_l2_reach_the_matrices_and_spare_norms_and_statistics(make):
    agent = jaxrl.DQN(network=make(0.0), parameter_noise=1.0)

    @jax.jit
    def run():
        policy, seen = agent.policy(agent.init_learner(KEY, SPEC), explore=True), []
        policy.adapt_scale(KEY, lambda params: seen.append(params) or 0.0, 1.0)
        return policy.greedy.params, seen[0], l2_penalty(policy.greedy.params, 2.0)

    plain, noisy, penalty = run()
    plain, noisy = array_names.flatten(plain), array_names.flatten(noisy)
    assert {name for name in plain if np.array_equal(plain[name], noisy[name])} == {
        name for name in plain if "norm" in name.lower() or name.startswith("state")
    }
    close(penalty, sum(np.square(leaf).sum() for leaf in plain.values() if leaf.ndim == 2))


def test_a_target_follows_the_statistics_and_copies_the_counter():
    before, after, *_ = twice(model_of(networks.BatchRenorm(momentum=0.5)))
    target = targets.sync(online=after.params, target=before.params, tau=0.1)
    assert holds(target, [0.15, 0.3])
    assert holds(target, 2)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"warmup_steps": 1}, [[-1, -1], [1, -1], [-1, 1], [1, 1]]),  # Plain BatchNorm.
        ({"warmup_steps": 0}, OBS),  # As the running statistics, 0 and 1, would have it.
        ({"warmup_steps": 0, "r_max": 1.5, "d_max": 3.0}, [[1, 1.5], [3, 1.5], [1, 4.5], [3, 4.5]]),
    ],
)
def test_batch_renormalisation_corrects_toward_the_running_statistics(settings, expected):
    layer = networks.BatchRenorm(epsilon=0.0, momentum=0.5, **settings)

    def trained(x):
        return layer.apply(layer.init(KEY, x), x, train=True, mutable="batch_stats")

    (outputs, changed), slope = jax.jit(lambda x: (trained(x), jax.grad(lambda x: trained(x)[0].sum())(x)))(OBS)
    close(outputs, np.float32(expected))
    close(slope, np.zeros((4, 2)))  # r and d get no gradient, and the rest sums to 0 whatever x is.
    close(changed["batch_stats"]["var"], [1.0, 2.5])


@over({name: CASES[name] for name in ("dqn", "td3", "sac")})
def test_an_off_policy_update_trains_each_network_on_its_batch_once(case):
    settings = {"policy_delay": 1} if isinstance(case.agent, jaxrl.DDPG) else {}
    agent, learner, batch = ready(case, network=Linen(0.1), **RAW, **settings)
    after, _ = jax.jit(agent.update)(KEY, learner, batch.replace(obs=np.tile(OBS, (2, 1))))
    online = {name: part for name, part in array_names.flatten(after).items() if name.endswith("mean")}
    assert len(online) == {jaxrl.DQN: 2, jaxrl.TD3: 6, jaxrl.SAC: 5}[type(agent)]
    for name, mean in online.items():
        close(mean, np.float32([1, 2]) * (0.1 if name.startswith("target") else 1))


@over({name: CASES[name] for name in ("ppo", "appo")})
def test_on_policy_ratios_start_at_one_and_statistics_move_after_the_epochs(case):
    agent, env = case.agent.replace(network=Linen(0.5), learning_rate=0.0, epochs=2, **RAW), case.env(length=9.0)
    state = jax.jit(agent.init, static_argnums=1)(KEY, env.spec)
    rollout = rollout_of(agent.policy(state.learner, explore=True), env)
    after, metrics = jax.jit(agent.learn)(KEY, state, rollout, 0.0)
    close(metrics["approx_kl"] if "approx_kl" in metrics else metrics["importance_variance"], 0.0)
    assert holds(agent.policy(after.learner, explore=False), [0.0, 0.75])  # Half of the mean of the times 0 to 3.


@pytest.mark.parametrize(
    ("agent", "task"),
    [
        (jaxrl.DQN(memory="gru", target_period=1), "CartPole-v1"),
        (jaxrl.PPO(memory="lstm"), "CartPole-v1"),
        (jaxrl.MemoryDDPG(), "Pendulum-v1"),
        (jaxrl.MAML(tasks=2), "PointGoal-v0"),
        (jaxrl.DADS(), "PointGoal-v0"),
        (jaxrl.MADDPG(), "Spread-v0"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_the_other_agents_update_every_networks_statistics(agent, task):
    class Flat(nn.Module):
        @nn.compact
        def __call__(self, obs, train):
            x = jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(obs)], axis=-1)
            return nn.Dropout(0.1, deterministic=not train)(networks.BatchRenorm()(x, train))

    small = {"hidden": (), "rollout_length": 16, "buffer_size": 512, "batch_size": 16, "warmup_steps": 0}
    agent = agent.replace(network=Flat(), **{name: value for name, value in small.items() if hasattr(agent, name)})
    result = jaxrl.train(agent, jaxrl.make(task, num_envs=4), steps=128, progress=False)
    counts = [leaf for leaf in statistics(result.state.learner) if leaf.dtype == np.int32]
    assert counts
    assert min(counts) > 0


def test_statistics_and_an_optax_schedule_go_through_a_resume_a_load_a_sweep_and_an_export(tmp_path):
    custom = {"network": LIBRARIES["nnx"](0.2), "learning_rate": optax.linear_schedule(1e-2, 0.0, 40)}
    agent = jaxrl.DQN(**custom, batch_size=8, buffer_size=256, warmup_steps=8)
    env, options = jaxrl.envs.from_jax(Probe(discrete=True, length=3.0), num_envs=2), {"steps": 64, "log_every": 16}
    whole = jaxrl.train(agent, env, **options)
    jaxrl.train(agent, env, **options, out=tmp_path / "run", callbacks=[stop_at(32)])
    assert_identical(jaxrl.train(agent, env, **options, out=tmp_path / "run").state, whole.state)
    assert_identical(jaxrl.load_policy(tmp_path / "run", network=custom["network"]), whole.policy)
    with pytest.raises(ValueError, match=r"learning_rate\.custom\.rates"):
        jaxrl.train(
            agent.replace(learning_rate=optax.linear_schedule(1e-2, 0.0, 50)), env, **options, out=tmp_path / "run"
        )

    members = jaxrl.sweep(agent, env, **options, seeds=2)
    jax.tree.map(lambda a, b: close(a, b, 1e-3), statistics(members.policy(seed=0)), statistics(whole.policy))
    assert differ(statistics(members.policy(seed=1)), statistics(whole.policy))
    jaxrl.export(whole.policy, tmp_path / "policy.jax")
    grid = np.random.default_rng(0).normal(size=(64, 2)).astype(np.float32)
    exported = jax.export.deserialize(bytearray((tmp_path / "policy.jax").read_bytes()))
    np.testing.assert_array_equal(exported.call(grid), whole.policy(grid))


class Drawing(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dropout(0.5, deterministic=False)(obs)


@pytest.mark.parametrize(
    ("network", "options", "message"),
    [
        (nn.BatchNorm(use_running_average=False), {}, "use_running_average=not train"),
        (Drawing(), {"key": KEY}, "deterministic=not train"),
        (Linen(0.5), {}, "pass key= to minimize"),
        (LIBRARIES["nnx"](0.5), {}, "pass key= to minimize"),
        (LIBRARIES["equinox"](0.5), {}, "pass key= to minimize"),
    ],
)
def test_a_module_that_cannot_follow_its_mode_is_told_what_to_change(network, options, message):
    with pytest.raises(ValueError, match=message):
        twice(model_of(network), **options)


def test_statistics_cannot_be_trained_within_a_vmap():
    model = model_of(Linen())

    def loss(params):
        return jax.vmap(lambda obs: model.run(params, obs))(OBS[None]).sum(), None

    with pytest.raises(ValueError, match="inside a vmap"):
        jax.eval_shape(lambda: TrainState.init(model.init_params(KEY), STILL).minimize(loss, STILL, key=KEY))


@pytest.mark.parametrize(
    ("build", "call"),
    [(lambda: NNX(0.0, nnx.Rngs(0)), networks.from_nnx), (lambda: Equinox(0.0, KEY), networks.from_equinox)],
)
def test_a_bare_module_is_pointed_to_its_call(build, call):
    with pytest.raises(TypeError, match=rf"pass jaxrl.networks.{call.__name__}\(lambda"):
        jaxrl.SAC(critic_network=build())
    with pytest.raises(TypeError, match="takes a function that builds the module"):
        call(build())


class Product(nn.Module):
    def __call__(self, obs, actions):
        return obs[:, :1] * actions


@over({name: CASES[name] for name in ("ddpg", "sac")})
def test_the_critics_own_module_sees_the_action(case):
    agent = case.agent.replace(actor_network=nn.Dense(5), critic_network=Product(), critics=1)
    learner = jax.jit(agent.init_learner, static_argnums=1)(KEY, case.env().spec)
    assert set(learner.critics.params[0]) == {"head"}
    assert learner.actor.params["network"]["kernel"].shape == (2, 5)
    head, actions = learner.critics.params[0]["head"]["Dense_0"], (agent.policy(learner, explore=False)(OBS) - 3) / 2
    close(jax.jit(agent.value)(learner, OBS), (OBS[:, :1] * actions @ head["kernel"] + head["bias"])[:, 0])


def test_ppo_has_a_network_for_each_part():
    agent = jaxrl.PPO(network=nn.Dense(3), critic_network=nn.Dense(5))
    params = jax.eval_shape(lambda: agent.init_learner(KEY, SPEC)).networks.params
    assert {part: each["network"]["bias"].shape for part, each in params.items()} == {"actor": (3,), "critic": (5,)}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jaxrl.SAC(critic_network=nn.Dense(3)), r"Dense is called here with \(obs, actions\)"),
        (lambda: jaxrl.SAC(actor_network=Product()), r"Product is called here with \(obs\)"),
        (lambda: jaxrl.SAC(critic_network=Product(), memory="gru"), "network= in place of critic_network"),
        (lambda: jaxrl.PPO(actor_network=nn.Dense(3), shared_network=True), "turn shared_network off"),
        (lambda: jaxrl.SAC(shared_encoder=True), "no encoder weights"),
        (lambda: jaxrl.TD3(shared_encoder=True, memory="gru"), "rules out memory"),
        (lambda: jaxrl.SAC(learning_rate=lambda remaining: 1e-3 * remaining), "ByStep"),
    ],
)
def test_settings_that_do_not_fit_are_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: build().init_learner(KEY, CASES["sac"].env().spec))


@pytest.mark.parametrize("kind", [jaxrl.SAC, jaxrl.TD3])
def test_a_shared_encoder_is_trained_by_the_critics_alone_and_the_policy_has_it(kind):
    spec = jaxrl.Spec(observation_space=Box(0, 255, (5, 5, 1), np.uint8), action_space=Box(-1.0, 1.0, (1,)))
    obs, ones = np.random.default_rng(0).integers(256, size=(4, 5, 5, 1), dtype=np.uint8), jnp.ones(4)
    batch = replay.Transitions(obs=obs, actions=ones[:, None], rewards=ones, discounts=0 * ones, next_obs=obs)
    agent = kind(shared_encoder=True, hidden=(4,), actor_learning_rate=0.1, activation="tanh")

    def encoders(tree):
        return [leaf for name, leaf in array_names.flatten(tree).items() if name.endswith("Conv_0/kernel")]

    @jax.jit
    def two_steps(agent):
        first = agent.init_learner(KEY, spec)
        return first, jax.lax.fori_loop(0, 2, lambda _, learner: agent.update(KEY, learner, batch)[0], first)

    for rate in (0.0, 1e-3):
        before, after = two_steps(agent.replace(learning_rate=rate))
        (critics,) = encoders(after.critics.params)
        assert_identical(encoders(agent.policy(after, explore=False)), [critics])
        assert differ([critics], encoders(before.critics.params)) == (rate > 0)
        assert differ(after.actor.weights, before.actor.weights)


@pytest.mark.parametrize(
    "rate", [optax.piecewise_constant_schedule(1.0, {1: 0.5, 2: 0.5}), schedules.ByStep(schedule=lambda n: 0.5**n)]
)
def test_an_optax_schedule_follows_the_gradient_steps_whatever_the_progress(rate):
    optimizer = jaxrl.PPO(learning_rate=rate, optimizer=optax.sgd, max_grad_norm=None).make_optimizer()
    state = TrainState.init(jnp.zeros(()), optimizer)
    for expected in (-1.0, -1.5, -1.75):
        state, _ = state.minimize(lambda x: (x, None), optimizer, progress=0.9)
        close(state.params, expected)
