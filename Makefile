PYTHON ?= python3
BIN := .venv/bin
# The tests that compile and run many whole training loops.
SLOW := tests/learning tests/agents/test_compiled.py tests/agents/test_contract.py $(wildcard tests/agents/test_memory*.py) \
	tests/agents/test_parameter_noise.py tests/agents/test_teams.py tests/cli/test_caching.py \
	tests/host/test_training.py tests/training/test_offline.py tests/training/test_sweep.py tests/test_notebooks.py \
	tests/training/test_info.py tests/training/test_steering.py tests/training/test_init.py \
	tests/envs/test_drop_keys.py tests/envs/test_masks.py tests/cli/test_own_environments.py \
	tests/agents/test_network_state.py tests/agents/test_own_agent.py tests/agents/test_distributional.py \
	tests/agents/test_offline_agents.py tests/agents/test_mappo.py tests/agents/test_probes.py \
	tests/envs/test_restarts.py tests/host/test_acting.py tests/training/test_precision.py \
	tests/training/test_compare.py tests/saving/test_stored_runs.py tests/saving/test_options.py tests/agents/test_sets.py \
	tests/agents/test_units.py \
	tests/modes $(wildcard tests/saving/test_raw_*.py)
# The tests that also run on the newest Python and JAX.
CORE := $(addprefix tests/,test_core.py test_distributions.py test_losses.py test_returns.py test_schedules.py \
	api/test_help.py api/test_public_parts.py api/test_surface.py api/test_types.py \
	kernels replay/test_sum_tree.py replay/test_transitions.py agents/test_ppo.py agents/test_off_policy.py \
	training/test_loop.py training/test_train.py saving/test_formats.py \
	extras/jax/test_pgx.py::test_minatar_trains_from_the_command_line)
# Those that also run on the lowest versions that are allowed.
OLDEST := $(addprefix tests/,oldest test_core.py kernels/test_threefry.py agents/test_ppo.py training/test_train.py \
	saving/test_formats.py training/test_export.py deploy/test_rules.py)
# The manual's NNX example, and the bridge's own tests.
NNX := tests/test_docs.py tests/agents/test_network_state.py -k 'networks.md or nnx'
# The benchmarks' JAX. It takes the build for a GPU or a TPU if the machine has one.
ACCELERATOR := $(if $(shell command -v nvidia-smi),[cuda12],$(if $(wildcard /dev/accel0 /dev/vfio/0),[tpu]))
JAX ?= jax$(ACCELERATOR)==0.10.2
NEWEST_PYTHON ?= $(shell python3 .ci/newest_python.py)
# The two test processes have a core each, so XLA's further threads would only spin.
ONE_THREAD := PJRT_NPROC=1
LOOPBACK_ONLY ?= unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' --
# The commit that the benchmarks compare with.
RELEASE ?= 4652a4f3af2911ba0692f8c5e7b153a576939127
CLANG_FORMAT ?= clang-format-14
CLANG_CXX ?= clang++-14
ARM_CXX ?= aarch64-linux-gnu-g++
KERNELS := $(wildcard jaxrl/kernels/native/*) jaxrl/kernels/build.py
# With UV=uv, the environments are filled by uv, which takes a tenth of pip's time.
install = $(if $(UV),$(UV) pip install --python $(1),$(1) -m pip install --no-compile --disable-pip-version-check) --quiet
# Modules are compiled as they are first imported. Without a cache, each process that a test starts takes seconds longer.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo notebook docs lint test test-slow test-kills test-scale test-extras test-package test-newest test-sanitize \
	test-nnx test-oldest test-clang test-cuda test-deploy test-loggers \
	bench bench-newest bench-growth bench-overheads bench-learning bench-defaults

demo: .venv/installed
	$(BIN)/jaxrl train ppo CartPole-v1

notebook: .venv-notebook/installed
	.venv-notebook/bin/jupyter lab notebooks $(ARGS)

docs: .venv/installed
	$(BIN)/python -m docs.pages
	$(BIN)/zensical build --clean --strict

test: .venv/installed
	$(ONE_THREAD) $(BIN)/pytest -q -n 2 $(addprefix --ignore=,$(SLOW))

test-slow: .venv/installed
	$(ONE_THREAD) $(BIN)/pytest -q -n 2 $(SLOW)

test-sanitize: .venv/installed
	$(BIN)/python -m tests.kernels.strict_builds sanitizers

test-clang: .venv/installed
	CXX=$(CLANG_CXX) $(BIN)/python -m tests.kernels.strict_builds tested

# Compiles for a described GPU, so it needs none.
test-cuda: NVCC = $(CURDIR)/.venv-cuda/nvidia/cuda_nvcc
test-cuda: .venv/installed .venv-cuda/installed
	PYTHONPATH=.venv-cuda JAX_PLATFORMS=cpu JAX_ENABLE_COMPILATION_CACHE=false JAXRL_KERNELS=off CUDA_ROOT=$(NVCC) \
		XLA_FLAGS='--xla_gpu_cuda_data_dir=$(NVCC) --xla_gpu_autotune_level=0' $(BIN)/pytest -q -n 2 tests/cuda $(ARGS)

test-kills: .venv/installed
	$(BIN)/pytest -q -n 2 tests/kills

# Ray and jax.distributed open ports, so these tests run where there is no network but loopback.
test-scale: .venv-host/installed
	$(LOOPBACK_ONLY) .venv-host/bin/pytest -q -n 2 tests/scale

test-deploy: .venv/installed .venv-onnx/installed .venv-c/installed
	$(ONE_THREAD) $(LOOPBACK_ONLY) $(BIN)/pytest -q -n 2 tests/deploy

# Weights & Biases and MLflow write local files here, and can reach nothing else.
test-loggers: .venv/installed
	$(LOOPBACK_ONLY) $(BIN)/pytest -q tests/loggers

# gymnax needs an older Gymnasium, so the vector environments are tested on that one too. Brax and Gymnasium-Robotics
# need an older MuJoCo.
test-extras: .venv-host/installed .venv-jax/installed
	.venv-host/bin/pytest -q -n 2 --disable-warnings tests/extras/host
	.venv-jax/bin/pytest -q -n 2 --disable-warnings tests/extras/jax tests/host/test_contract.py

# The wheel goes into an environment of its own, with pinned recent versions of what it needs, and nothing else.
test-package: .venv/installed
	rm -rf dist .venv-package
	$(BIN)/python -m build --quiet $(if $(UV),--installer=uv)
	$(NEWEST_PYTHON) -m venv .venv-package
	$(call install,.venv-package/bin/python) -c tests/package/constraints.txt dist/*.whl
	$(BIN)/pytest -q tests/package

test-newest: test-package
	$(call install,.venv-package/bin/python) -c tests/package/constraints.txt chex hypothesis pgx pytest pytest-xdist scipy
	.venv-package/bin/python -c 'import jax, sys; print("Python", sys.version.split()[0], "with jax", jax.__version__)'
	$(ONE_THREAD) .venv-package/bin/pytest -q -n 2 $(CORE)

# The extra `nnx` takes JAX back to the newest on which Flax's NNX imports.
test-nnx: test-newest
	$(call install,.venv-package/bin/python) -c tests/package/nnx-constraints.txt "$$(echo dist/*.whl)[equinox,nnx]"
	$(ONE_THREAD) .venv-package/bin/pytest -q $(NNX)

test-oldest: .venv-oldest/installed
	$(ONE_THREAD) $(LOOPBACK_ONLY) .venv-oldest/bin/pytest -q -n 2 --disable-warnings $(OLDEST)
	$(ONE_THREAD) .venv-oldest/bin/pytest -q --disable-warnings $(NNX)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tests/api/typed_program.py
	$(BIN)/lint-imports
	$(CLANG_FORMAT) --dry-run --Werror $(filter %.cc %.h,$(KERNELS)) tests/kernels/*.cc
	$(BIN)/python -m tests.kernels.strict_builds warnings
	CXX=$(ARM_CXX) $(BIN)/python -m tests.kernels.strict_builds warnings aarch64

bench: .venv-release/installed .venv-bench/installed .venv-jax-peers/installed .venv-python-peers/installed
	.venv-bench/bin/python benchmarks/speed.py --release .venv-release --jax-peers .venv-jax-peers/bin/python \
		--python-peers .venv-python-peers/bin/python $(ARGS)

bench-newest: .venv-release/installed .venv-newest/installed .venv-newest-peers/installed
	.venv-newest/bin/python benchmarks/speed.py --release .venv-release --jax-peers .venv-newest-peers/bin/python $(ARGS)

bench-growth: .venv-bench/installed
	.venv-bench/bin/python benchmarks/growth.py
	.venv-bench/bin/python benchmarks/folder_cost.py

bench-overheads: .venv-learning/installed
	.venv-learning/bin/python benchmarks/overheads.py $(ARGS)

bench-learning: .venv-learning/installed
	.venv-learning/bin/python benchmarks/learning.py $(ARGS)

bench-defaults: .venv-defaults/installed
	.venv-defaults/bin/python benchmarks/units.py
	.venv-defaults/bin/python benchmarks/defaults.py $(ARGS)

.venv/installed: PACKAGES = -c constraints.txt -c tests/loggers/constraints.txt -e '.[test,lint,docs,data,equinox,export,mlflow,plot,tensorboard,tune,video,wandb]'
.venv/installed: pyproject.toml constraints.txt tests/loggers/constraints.txt $(KERNELS)

.venv-host/installed: PACKAGES = -c constraints.txt -c tests/extras/host/constraints.txt -e '.[test,atari,box2d,data,envpool,highway,minatar,minigrid,mujoco,pettingzoo,ray]' -r tests/extras/host/peers.txt
.venv-host/installed: pyproject.toml constraints.txt tests/extras/host/constraints.txt tests/extras/host/peers.txt

.venv-jax/installed: PACKAGES = -c tests/extras/jax/constraints.txt -e '.[test,brax,craftax,gymnax,jumanji,pgx,playground,robotics]'
.venv-jax/installed: pyproject.toml tests/extras/jax/constraints.txt

.venv-onnx/installed: PACKAGES = -c constraints.txt onnxruntime
.venv-onnx/installed: constraints.txt

.venv-c/installed: PACKAGES = -c constraints.txt -r tests/deploy/onnx-to-c.txt
.venv-c/installed: constraints.txt tests/deploy/onnx-to-c.txt

.venv-oldest/installed: PACKAGES = -c tests/oldest/constraints.txt -e '.[equinox,export]' chex hypothesis psutil pytest pytest-xdist
.venv-oldest/installed: pyproject.toml tests/oldest/constraints.txt

.venv-notebook/installed: PACKAGES = -c constraints.txt -e '.[notebook]'
.venv-notebook/installed: pyproject.toml constraints.txt $(KERNELS)

.venv-learning/installed: PACKAGES = '$(JAX)' -c tests/extras/jax/constraints.txt -e '.[box2d,craftax,gymnax,jumanji,minigrid,mujoco,playground,plot,robotics]'
.venv-learning/installed: pyproject.toml tests/extras/jax/constraints.txt $(KERNELS)

.venv-defaults/installed: PACKAGES = -c constraints.txt -c tests/extras/host/constraints.txt -e '.[box2d,minatar,mujoco]' -r benchmarks/defaults-peers.txt
.venv-defaults/installed: pyproject.toml constraints.txt benchmarks/defaults-peers.txt $(KERNELS)

.venv-bench/installed: PACKAGES = '$(JAX)' -e '.[atari,gymnax,mujoco]'
.venv-newest/installed: PACKAGES = 'jax$(ACCELERATOR)' -e .
.venv-bench/installed .venv-newest/installed: pyproject.toml $(KERNELS)

.venv-jax-peers/installed: PACKAGES = '$(JAX)' -r benchmarks/jax-peers.txt
.venv-newest-peers/installed: PACKAGES = 'jax$(ACCELERATOR)' -r benchmarks/jax-peers.txt
.venv-jax-peers/installed .venv-newest-peers/installed: benchmarks/jax-peers.txt
.venv-newest/installed .venv-newest-peers/installed: override PYTHON = $(NEWEST_PYTHON)

.venv-python-peers/installed: PACKAGES = '$(JAX)' -r benchmarks/python-peers.txt
.venv-python-peers/installed: benchmarks/python-peers.txt

# The package alone, so that it runs on the very libraries that it is compared on.
.venv-release/installed: Makefile
	rm -rf $(@D) && mkdir $(@D)
	git archive --prefix=jaxrl/ --output=$(@D)/source.tar.gz $(RELEASE)
	$(call install,$(PYTHON)) --no-deps --target $(@D) $(@D)/source.tar.gz
	@touch $@

.venv-cuda/installed: tests/cuda/compiler.txt
	rm -rf $(@D)
	$(call install,$(PYTHON)) --no-deps --target $(@D) -r $<
	@touch $@

%/installed:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jaxrl needs Python 3.11 or later; set PYTHON.")'
	$(PYTHON) -m venv $*
	$(call install,$*/bin/python) $(PACKAGES)
	@touch $@
