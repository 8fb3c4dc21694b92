import gc
import os
from importlib.metadata import version
from pathlib import Path

from hypothesis import HealthCheck, settings

# Most of the suite's time is compilation, which these more than halve. The search for copies and the test of the
# demo go back to XLA's defaults. Level 0 would be quicker still, but with these emitters it gave a wrong gradient.
flags = ["--xla_backend_optimization_level=1"]
if version("jaxlib").startswith("0.10."):
    flags += [
        "--xla_cpu_use_fusion_emitters=false",
        "--xla_cpu_parallel_codegen_split_count=1",
        "--xla_llvm_disable_expensive_passes=true",
        "--xla_backend_extra_options=xla_cpu_disable_loop_unrolling,xla_cpu_disable_slp_vectorizer",
    ]
os.environ.setdefault("XLA_FLAGS", " ".join(flags))
# The workers, the processes that tests start, and later runs share what is compiled.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
gc.set_threshold(100_000, 50, 100)  # Tracing makes many objects, and few of them are garbage.

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Beside these, a module is slow if it says `pytestmark = pytest.mark.slow`.
SLOW = """
    learning/* modes/* test_notebooks.py
    agents/test_compiled.py agents/test_contract.py agents/test_distributional.py agents/test_mappo.py
    agents/test_memory*.py agents/test_network_state.py agents/test_offline_agents.py agents/test_own_agent.py
    agents/test_parameter_noise.py agents/test_probes.py agents/test_sets.py agents/test_teams.py agents/test_units.py
    agents/test_dagger.py agents/test_ppo_lagrangian.py data/test_offline_evaluation.py host/test_goals.py
    training/test_own_loop.py training/test_tune.py api/test_manuals.py
    cli/test_caching.py cli/test_own_environments.py
    envs/test_drop_keys.py envs/test_masks.py envs/test_restarts.py host/test_acting.py host/test_training.py
    saving/test_options.py saving/test_raw_*.py saving/test_stored_runs.py
    training/test_compare.py training/test_info.py training/test_init.py training/test_offline.py
    training/test_precision.py training/test_steering.py training/test_sweep.py
"""


def pytest_itemcollected(item):
    if any(item.path.match(f"tests/{pattern}") for pattern in SLOW.split()):
        item.add_marker("slow")
