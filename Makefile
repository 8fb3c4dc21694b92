# The environments and what runs in them are in noxfile.py. ARGS= passes flags on, and PYTHON= chooses the Python.
export PYTHON ?= python3
export UV ?= $(shell command -v uv)
# Modules are compiled as they are first imported. Without a cache, each process that a test starts takes seconds longer.
unexport PYTHONDONTWRITEBYTECODE
NOX := .venv-nox/bin/nox
# These need no package for tests but pytest.
GPU_TESTS := $(addprefix tests/,test_losses.py test_transforms.py agents/test_ppo.py agents/test_updates.py)

define install
@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jaxrl needs Python 3.11 or later; set PYTHON.")'
$(PYTHON) -m venv $(1)
$(if $(UV),$(UV) pip install --python $(1)/bin/python,$(1)/bin/python -m pip install --no-compile --disable-pip-version-check) --quiet -c constraints.txt $(2)
@touch $@
endef

.PHONY: demo test test-all lint docs notebook bench bench-gpu

demo: .venv/bin/jaxrl
	.venv/bin/jaxrl train ppo CartPole-v1

test: test-quick

test-all: $(NOX)
	$(NOX) --tags tests

lint docs notebook bench: $(NOX)
	$(NOX) --session $@ -- $(ARGS)

test-%: $(NOX)
	$(NOX) --session $@ -- $(ARGS)

bench-%: $(NOX)
	$(NOX) --session $@ -- $(ARGS)

install-%: $(NOX)
	$(NOX) --session install -- $*

# It installs nothing, so PYTHON must have pytest and jaxrl's dependencies. The tests' tolerances are float32's.
bench-gpu: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
bench-gpu:
	JAX_DEFAULT_MATMUL_PRECISION=highest $(PYTHON) -m pytest -q --noconftest -o addopts=--import-mode=importlib --disable-warnings $(GPU_TESTS)
	$(PYTHON) benchmarks/accelerator.py $(ARGS)

.venv/bin/jaxrl: pyproject.toml constraints.txt $(wildcard jaxrl/kernels/native/*) jaxrl/kernels/build.py
	$(call install,.venv,-e .)

$(NOX): constraints.txt
	$(call install,.venv-nox,nox)
