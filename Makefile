PYTHON ?= python3
BIN := .venv/bin
MARKS := not slow

.PHONY: sweep test test-all benchmark

sweep: .venv/.installed
	$(BIN)/python scripts/sweep.py $(ARGS)

test: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q -n 2 --dist loadfile -m "$(MARKS)" $(ARGS)

test-all:
	$(MAKE) test MARKS=

benchmark: .venv/.installed-bench .venv-rlberry/.installed .venv-rejax/.installed
	$(BIN)/python scripts/benchmark.py $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e .
	touch $@

.venv/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install -q -e ".[$*]"
	touch $@

# These peers pin versions that clash with ours, so each has its own environment.
PEER_rlberry := rlberry==0.7.3 rlberry-scool==0.7.3
PEER_rejax := rejax==0.1.3 gymnax==0.0.9

.venv-%/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q $(PEER_$*)
	touch $@
