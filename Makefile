PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
# On every core, unlike pip. Some packages ship files for a newer Python, which is no failure.
COMPILE := $(BIN)/python -W ignore -m compileall -qq -j0 .venv/lib || true

.PHONY: demo test test-all test-first-half test-second-half test-gpu test-torch test-stacks test-trackers lint benchmarks generated

# `make demo DEMO=advice` runs another scenario of `rankwatch demo`.
demo: .venv/installed
	$(BIN)/rankwatch demo $(DEMO)

# Real jobs run afterwards and alone, since a rank that shares its core with other tests really is slow.
test: JOBS := --core-jobs
test test-all: .venv/installed-dev
	$(MAKE) --jobs=2 --output-sync --keep-going test-first-half test-second-half
	$(BIN)/pytest -m real_job --durations=10 $(JOBS) $(PYTEST_FLAGS)

# The other tests run in two halves, one for each core. The halves are fixed, so that the order is the same every time.
FIRST_HALF := tests/probe tests/planning tests/profiling tests/e2e tests/deploy
test-first-half:
	$(BIN)/pytest -m "not real_job" $(FIRST_HALF) $(PYTEST_FLAGS)

test-second-half:
	$(BIN)/pytest -m "not real_job" $(addprefix --ignore=,$(FIRST_HALF)) $(PYTEST_FLAGS)

test-gpu: .venv/installed-dev
	$(BIN)/pytest tests/gpu -s

# `make test-torch TORCH=2.6.0` runs the tests that use torch against that release, in an environment of its own.
TORCH_VENV ?= build/torch-$(TORCH)
TORCH_TESTS ?= --core-jobs tests/probe tests/profiling tests/planning tests/e2e --ignore tests/e2e/test_page.py
test-torch:
	@test -n "$(TORCH)" || { echo "name a release, as in: make test-torch TORCH=2.6.0"; exit 2; }
	$(PYTHON) -m venv $(TORCH_VENV)
	$(TORCH_VENV)/bin/pip install --quiet --no-compile torch==$(TORCH) --editable '.[dev]'
	$(TORCH_VENV)/bin/pytest $(TORCH_TESTS) $(PYTEST_FLAGS)

# Runs the tests on real training frameworks, in an environment of its own. STACKS_VENV names one that already has them.
STACKS_VENV ?= build/stacks
test-stacks: $(if $(filter build/stacks,$(STACKS_VENV)),build/stacks/installed)
	$(STACKS_VENV)/bin/pytest tests/stacks $(PYTEST_FLAGS)

build/stacks/installed: pyproject.toml tests/stacks/requirements.txt
	$(PYTHON) -m venv build/stacks
	build/stacks/bin/pip install --quiet torch==2.13.0
	DS_ACCELERATOR=cpu build/stacks/bin/pip install --quiet torch==2.13.0 --requirement tests/stacks/requirements.txt --editable .
	touch $@

# Runs the tests on the real wandb and MLflow, which take too long to install for `make test`.
test-trackers: .venv/installed-dev
	$(INSTALL) --editable '.[wandb,mlflow]'
	$(BIN)/pytest tests/trackers $(PYTEST_FLAGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(CC) -fsyntax-only -Wall -Wextra -Werror -I $$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))') src/rankwatch/probe/native/*.c

# Runs them all, and fails at the end if any has missed a target.
BENCHMARKS := overhead scale growth accuracy advice chaos profiler_cost page history logs leaks checks recompute
benchmarks: .venv/installed-dev
	$(BIN)/pip install --quiet traceml-ai==0.5.0
	status=0; for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || status=1; done; exit $$status

generated: .venv/installed-dev
	$(BIN)/python -m grafana.generator
	$(BIN)/python -m deploy.kubernetes.generate

.venv/installed: pyproject.toml constraints.txt hatch_build.py $(wildcard src/rankwatch/probe/native/*.[ch])
	$(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable .
	$(COMPILE)
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[dev,deploy]'
	$(COMPILE)
	touch $@
