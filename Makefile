PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
# The tests start hundreds of processes, and without cached bytecode each would compile the project again.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest
PARALLEL := --numprocesses 2 --dist loadfile --no-loadscope-reorder
GPU_PYTHON := 3.12
GPU_CUDA := 13
DEVICE := cuda
RESULTS := runs/gpu-check
MINUTES := inf
STAGES :=

.PHONY: install demo test slow chaos examples serving gguf browser integration lint docs gpu-wheels gpu

install: .venv/installed

demo: .venv/installed
	$(BIN)/loraworks demo

test: .venv/installed-dev
	$(PYTEST) $(PARALLEL) -m "not slow and not chaos and not examples and not serving and not gguf and not browser"

slow examples serving gguf browser: .venv/installed-dev
	$(PYTEST) $(PARALLEL) -m $@

# The five suites above in one run, which starts their servers once and keeps both cores busy to the end.
integration: .venv/installed-dev
	$(PYTEST) $(PARALLEL) -m "slow or examples or serving or gguf or browser"

# One of these tests keeps two cores busy by itself.
chaos: .venv/installed-dev
	$(PYTEST) -m $@

# These two check a GPU machine that has no network. docs/gpu-check.md describes them and their variables.
gpu-wheels:
	$(PYTHON) -m benchmarks.gpu_check.wheels --python $(GPU_PYTHON) --cuda $(GPU_CUDA)

gpu:
	$(PYTHON) -m benchmarks.gpu_check --device $(DEVICE) --results "$(RESULTS)" --minutes $(MINUTES) $(STAGES)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python docs/generate_settings.py > docs/settings.md
	$(BIN)/python docs/generate_chart.py > docs/performance.svg
	$(BIN)/python -m docs.generate_models docs/models.md

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "loraworks needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/python
	@echo "Installing loraworks into .venv. The first time takes a few minutes."
	$(INSTALL) --editable .
	@touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[dev]"
	@touch $@ .venv/installed
