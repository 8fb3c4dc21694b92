import jax
import numpy as np
import pytest
from hypothesis import given, strategies as st

from jaxrl import returns
from tests.helpers import close, finite_differences

T, B = 7, 3
seeds, shares = st.integers(0, 2**32 - 1), st.sampled_from([0.0, 0.3, 0.9, 1.0])
gae, discounted, vtrace = (jax.jit(f) for f in (returns.gae, returns.discounted, returns.vtrace))
td_lambda, retrace = jax.jit(returns.td_lambda), jax.jit(returns.retrace)
n_step = jax.jit(returns.n_step, static_argnames="n")


def trajectory(seed):
    rng = np.random.default_rng(seed)
    numbers = {name: rng.normal(size=(T, B)).astype("f") for name in ("rewards", "values", "next_values")}
    return numbers | {name: rng.random((T, B)) < 0.2 for name in ("terminated", "truncated")}


def only(data, *names):
    return {name: data[name] for name in ("rewards", "terminated", "truncated", *names)}


def rest_of_episode(data, t, b):
    """The steps from t to the end of its episode, or of the array."""
    ends = [u for u in range(t, T) if data["terminated"][u, b] or data["truncated"][u, b]]
    return list(range(t, (ends or [T - 1])[0] + 1))


def deltas(data, gamma):
    return data["rewards"] + gamma * ~data["terminated"] * data["next_values"] - data["values"]


@pytest.mark.parametrize(("terminated", "expected"), [(False, [6.0, 1.0]), (True, [1.0, 1.0])])
def test_gae_bootstraps_at_a_time_limit_unless_the_episode_also_terminated(terminated, expected):
    flags = {"terminated": [terminated, False], "truncated": [True, False]}
    close(returns.gae(rewards=[1, 1], values=[0, 2], next_values=[10, 4], **flags, gamma=0.5, gae_lambda=1), expected)


def test_n_step_gives_the_worked_numbers():
    rewards = [10, 0, 100, 100, 100, 100, 100]
    out = returns.n_step(rewards=rewards, terminated=np.arange(7) == 6, truncated=np.zeros(7, bool), gamma=0.9, n=3)
    close(out.rewards, [91, 171, 271, 271, 271, 190, 100])
    close(out.steps, [3, 3, 3, 3, 3, 2, 1])
    close(out.discounts, [0.729] * 4 + [0] * 3)


def test_a_shortened_n_step_window_has_a_shorter_discount():
    out = returns.n_step(rewards=[1, 2, 100], terminated=[0, 0, 0], truncated=[0, 1, 0], gamma=0.5, n=3)
    assert (out.discounts[0], out.rewards[0] + out.discounts[0] * 8) == (0.25, 4)


@given(seeds, shares, shares)
def test_gae_is_a_weighted_sum_of_td_errors(seed, gamma, lam):
    data = trajectory(seed)
    advantages, delta = np.asarray(gae(**data, gamma=gamma, gae_lambda=lam)), deltas(data, gamma)
    for t, b in np.ndindex(T, B):
        close(advantages[t, b], sum((gamma * lam) ** (u - t) * delta[u, b] for u in rest_of_episode(data, t, b)))


@given(seeds, shares, st.sampled_from([1, 3, 20]))
def test_n_step_and_discounted_returns_match_a_plain_loop(seed, gamma, n):
    data = trajectory(seed)
    short = jax.device_get(n_step(**only(data), gamma=gamma, n=n))
    plain = np.asarray(discounted(**only(data), gamma=gamma))
    bootstrapped = np.asarray(discounted(**only(data, "next_values"), gamma=gamma))
    for t, b in np.ndindex(T, B):
        steps = rest_of_episode(data, t, b)
        terms = [gamma ** (u - t) * data["rewards"][u, b] for u in steps]
        tail = gamma ** len(steps) * ~data["terminated"][steps[-1], b] * data["next_values"][steps[-1], b]
        close([plain[t, b], bootstrapped[t, b]], [sum(terms), sum(terms) + tail])
        discount = gamma ** len(steps[:n]) * ~data["terminated"][steps[:n][-1], b]
        close(
            [short.rewards[t, b], short.discounts[t, b], short.steps[t, b]], [sum(terms[:n]), discount, len(steps[:n])]
        )


@given(seeds, shares, shares)
def test_vtrace_matches_the_papers_sum(seed, gamma, lam):
    data = trajectory(seed)
    ratios = np.random.default_rng(seed).uniform(0.2, 3.0, (T, B))
    out = vtrace(**data, log_ratios=np.log(ratios), gamma=gamma, gae_lambda=lam, max_rho=2.0, max_c=1.0)
    rho, c, delta = np.minimum(ratios, 2.0), lam * np.minimum(ratios, 1.0), deltas(data, gamma)
    correction, following = np.zeros((T, B)), np.zeros((T, B))
    for t, b in reversed(list(np.ndindex(T, B))):
        steps = rest_of_episode(data, t, b)
        correction[t, b] = sum(gamma ** (u - t) * c[t:u, b].prod() * rho[u, b] * delta[u, b] for u in steps)
        following[t, b] = correction[t + 1, b] if len(steps) > 1 else 0.0
    close(out.targets, data["values"] + correction, 1e-4)
    close(out.advantages, rho * (delta + gamma * following), 1e-4)


@given(seeds, shares)
def test_vtrace_with_equal_policies_is_gaes_return(seed, lam):
    data = trajectory(seed)
    out = vtrace(**data, log_ratios=np.zeros((T, B)), gamma=0.9, gae_lambda=lam, max_rho=1.0, max_c=1.0)
    close(out.targets, gae(**data, gamma=0.9, gae_lambda=lam) + data["values"])


@pytest.mark.parametrize(("truncated", "expected"), [([0, 0, 0], [4.0625, 4.25, 5]), ([0, 1, 0], [4, 4, 5])])
def test_lambda_returns_by_hand(truncated, expected):
    given = {"rewards": [1, 2, 4], "next_values": [8, 4, 2], "terminated": [0, 0, 0], "truncated": truncated}
    close(returns.td_lambda(**given, gamma=0.5, td_lambda=0.5), expected)


def n_step_mixture(data, t, b, gammas, lambdas):
    """The forward view: each n-step return, weighted by the chance that the trace stops there."""
    steps, total, rewards, discount, reach = rest_of_episode(data, t, b), 0.0, 0.0, 1.0, 1.0
    for u in steps:
        rewards, discount = rewards + discount * data["rewards"][u, b], discount * gammas[u, b]
        goes_on = lambdas[u, b] * (u != steps[-1])
        total += reach * (1 - goes_on) * (rewards + discount * ~data["terminated"][u, b] * data["next_values"][u, b])
        reach *= goes_on
    return total


@given(seeds)
def test_with_rates_for_each_step_lambda_returns_and_gae_mix_n_step_returns(seed):
    data, (gammas, lambdas) = trajectory(seed), np.random.default_rng(seed).uniform(size=(2, T, B)).astype("f")
    data["next_values"][:-1] = np.where(data["truncated"][:-1], data["next_values"][:-1], data["values"][1:])
    expected = np.reshape([n_step_mixture(data, t, b, gammas, lambdas) for t, b in np.ndindex(T, B)], (T, B))
    close(td_lambda(**only(data, "next_values"), gamma=gammas, td_lambda=lambdas), expected, 1e-4)
    close(gae(**data, gamma=gammas, gae_lambda=lambdas) + data["values"], expected, 1e-4)


def test_a_rate_is_one_number_or_one_for_each_step():
    with pytest.raises(ValueError, match=r"gamma has shape \(3,\) but rewards has \(7, 3\)"):
        returns.gae(**trajectory(0), gamma=np.ones(B), gae_lambda=1.0)
    with pytest.raises(ValueError, match="gae_lambda must be at least 0 and at most 1"):
        returns.gae(**trajectory(0), gamma=1.0, gae_lambda=np.full((T, B), 2.0))


@pytest.mark.parametrize(
    ("actions", "expected"),
    [([0, 1, 0], [3.25, 4.5, 5]), ([1, 0, 0], [5, 4.5, 5]), ([0, 1, 1], [3, 4, 5]), ([2, 0, 0], [np.nan, 4.5, 5])],
)
def test_watkins_trace_is_cut_before_an_action_that_was_not_greedy(actions, expected):
    values = {"q_values": [[0, 1], [3, 8], [4, 1]], "next_q_values": [[3, 8], [4, 1], [0, 2]]}
    flags = {"terminated": [0, 0, 0], "truncated": [0, 0, 0]}
    close(returns.q_lambda(rewards=[1, 2, 4], actions=actions, **values, **flags, gamma=0.5, td_lambda=1.0), expected)


@given(seeds, shares, shares)
def test_retrace_matches_the_papers_sum(seed, gamma, lam):
    data, ratios = trajectory(seed), np.random.default_rng(seed).uniform(0.2, 3.0, (T, B))
    given = only(data, "next_values") | {"q_values": data["values"], "log_ratios": np.log(ratios)}
    targets = np.asarray(retrace(**given, gamma=gamma, td_lambda=lam))
    c, delta = lam * np.minimum(ratios, 1.0), deltas(data, gamma)
    for t, b in np.ndindex(T, B):
        terms = [gamma ** (u - t) * c[t + 1 : u + 1, b].prod() * delta[u, b] for u in rest_of_episode(data, t, b)]
        close(targets[t, b], data["values"][t, b] + sum(terms), 1e-4)


FUNCTIONS = {
    "td_lambda": lambda data, gamma: returns.td_lambda(**only(data, "next_values"), gamma=gamma, td_lambda=0.8),
    "retrace": lambda data, gamma: returns.retrace(
        **only(data, "next_values"), q_values=data["values"], log_ratios=data["rewards"], gamma=gamma
    ),
    "q_lambda": lambda data, gamma: returns.q_lambda(
        **only(data),
        q_values=data["values"][..., None],
        actions=np.zeros((T, B), int),
        next_q_values=data["next_values"][..., None],
        gamma=gamma,
        td_lambda=0.8,
    ),
    "gae": lambda data, gamma: returns.gae(**data, gamma=gamma, gae_lambda=0.8),
    "discounted": lambda data, gamma: returns.discounted(**only(data, "next_values"), gamma=gamma),
    "n_step": lambda data, gamma: returns.n_step(**only(data), gamma=gamma, n=3).rewards,
    "vtrace": lambda data, gamma: returns.vtrace(**data, log_ratios=data["values"], gamma=gamma).targets,
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
class TestEveryReturn:
    def test_works_under_vmap_and_grad(self, function):
        data = trajectory(0)
        total = jax.jit(lambda gamma: function(data, gamma).sum())
        slopes = jax.jit(jax.vmap(jax.grad(total)))(np.array([0.5, 0.9]))
        close(slopes, [finite_differences(total, gamma) for gamma in (0.5, 0.9)], 1e-2)

    def test_lets_no_nan_cross_the_end_of_an_episode(self, function):
        data = trajectory(0)
        data["terminated"][3] = True
        data["rewards"][4:] = data["next_values"][3] = np.nan
        assert np.isfinite(function(data, 0.9)[:4]).all()

    @pytest.mark.parametrize("gamma", [-1.0, -0.5])
    def test_takes_a_negative_discount_eagerly_as_under_jit(self, function, gamma):
        eager = function(trajectory(0), gamma)
        assert np.isfinite(eager).all()
        close(jax.jit(lambda gamma: function(trajectory(0), gamma))(gamma), eager)

    def test_gives_nan_for_a_traced_discount_that_it_would_refuse(self, function):
        assert np.isnan(jax.jit(lambda gamma: function(trajectory(0), gamma))(1.5)).any()

    def test_refuses_bad_arguments(self, function):
        with pytest.raises(ValueError, match=r"truncated has shape \(7, 3, 1\) but rewards has \(7, 3\)"):
            function(trajectory(0) | {"truncated": np.zeros((T, B, 1))}, 0.9)
        with pytest.raises(ValueError, match="gamma must be at least -1 and at most 1"):
            function(trajectory(0), 1.5)
