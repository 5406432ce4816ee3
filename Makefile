# Each target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
TESTS ?= tests
BIN := $(VENV)/bin

.PHONY: demo test lint package benchmarks

demo: $(VENV)/has-sklearn
	$(BIN)/python -m jaxadapt
	$(BIN)/python -m examples.digits

test: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile $(TESTS)

lint: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

package: $(VENV)/has-dev
	.ci/package $(BIN)/python

benchmarks: $(VENV)/has-benchmarks
	@echo "Now run, for instance: $(BIN)/python -m benchmarks.restarts"

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

.PRECIOUS: $(VENV)/has-%
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
