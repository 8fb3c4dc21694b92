"""Each task isolates one ability, and its answer follows from arithmetic with gamma = 0.5."""

import numpy as np

import jaxrl
from tests.agents.cases import CASES, PRIORITIZED, VARIANTS, over
from tests.helpers import close, compilations

pytestmark = over(CASES | PRIORITIZED | VARIANTS)
STARTS = np.array([[1.0, 0.0], [-1.0, 0.0]])


def trained(case, **probe):
    return jaxrl.train(case.agent, case.env(**probe), steps=8192, log_every=8192, progress=False)


def values(case, obs, **probe):
    return case.agent.value(trained(case, **probe).state.learner, obs)


def test_it_learns_a_value_that_depends_on_the_observation(case):
    close(values(case, STARTS, base=0.5, by_sign=1.0), [1.5, -0.5], 0.03)


def test_it_discounts_a_later_reward(case):
    close(values(case, np.array([[1.0, 0.0], [1.0, 1.0]]), length=2.0, base=1.0), [0.5, 1.0], 0.03)


def test_it_bootstraps_from_the_final_observation_at_a_time_limit(case):
    # V(+) = 1 + V(-) / 2 and V(-) = V(+) / 2. An ending would give (1, 0), and the reset observation (1.5, 0.5).
    close(values(case, STARTS, truncates=1.0, base=0.5, by_sign=0.5), [4 / 3, 2 / 3], 0.03)


def test_it_acts_on_the_observation_in_the_environments_units(case):
    close(trained(case, by_match=1.0).policy(STARTS), [4, 3] if case.discrete else [[5.0], [1.0]], 0.05)


def test_new_numbers_compile_nothing(case):
    before = trained(case, base=1.0)
    agent = case.agent.replace(learning_rate=jaxrl.schedules.Linear(start=1e-3, end=0), gamma=0.9)
    with compilations() as compiled:
        after = jaxrl.train(agent, case.env(base=1.0), steps=4096, seed=1, progress=False)
    assert compiled == []
    assert after.steps == before.steps / 2
