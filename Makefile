# Every target sets up what it needs, in .venv.
PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
DATA ?= data

.PHONY: demo test test-real test-gpu lint reference soak benchmark benchmark-gpu

demo: .venv/.core
	$(BIN)/lorakit fit recipes/demo.yaml --overwrite

test: .venv/.dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test-real: .venv/.dev
	$(BIN)/python -m pytest -m real

test-gpu: .venv/.dev
	$(BIN)/python -m pytest -m gpu -rs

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

benchmark-gpu: .venv/.bench
	$(BIN)/python -m benchmarks.speed $(DATA) --device cuda --steps 30

.venv/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.dev .venv/.bench: .venv/.%: .venv/.core
	$(INSTALL) --editable ".[$*]"
	touch $@
