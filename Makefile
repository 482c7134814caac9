# Every target sets up what it needs, through run.py.
PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
DATA ?= data

.PHONY: demo test test-slow test-real test-gpu test-versions test-windows test-arm test-install lint reference soak \
	benchmark benchmark-gpu

demo test:
	$(PYTHON) run.py $@

test-slow:
	$(PYTHON) run.py test -m 'slow and not real'

test-real: .venv/.dev
	$(BIN)/python -m pytest -m real

test-gpu: .venv/.dev
	$(BIN)/python -m pytest tests/gpu -rs

test-versions:
	$(PYTHON) run.py test --versions oldest
	$(PYTHON) run.py test --versions newest

test-windows test-arm test-install: test-%: .venv/.core
	scripts/test-$*.sh

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/.core
	$(BIN)/python -m scripts.reference

soak: .venv/.core
	$(BIN)/python -m benchmarks.soak

benchmark: .venv/.bench
	$(BIN)/python -m benchmarks.speed $(DATA)

benchmark-gpu: .venv/.dev
	$(BIN)/python -m benchmarks.gpu

.venv/.core: pyproject.toml constraints.txt
	$(PYTHON) run.py setup

.venv/.dev .venv/.bench: .venv/.%: pyproject.toml constraints.txt
	$(PYTHON) run.py setup --extra $*
