PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench

demo: .venv/installed
	$(BIN)/jaxrl train ppo CartPole-v1

test: .venv/installed
	$(BIN)/pytest -q -n 2

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed .venv-rejax/installed
	$(BIN)/python benchmarks/speed.py --peer-python .venv-rejax/bin/python

.venv/installed: PACKAGES = -c constraints.txt -e '.[test,lint]'
.venv/installed: pyproject.toml constraints.txt

.venv-rejax/installed: PACKAGES = -r benchmarks/rejax.txt
.venv-rejax/installed: benchmarks/rejax.txt

%/installed:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("jaxrl needs Python 3.11 or later; set PYTHON.")'
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet --disable-pip-version-check $(PACKAGES)
	@touch $@
