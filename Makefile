# Every target sets up what it needs, through run.py.
PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
DATA ?= data

.PHONY: demo test test-slow test-avx2 test-real test-gpu test-versions test-windows test-arm test-install lint reference soak \
	benchmark benchmark-gpu

demo test:
	$(PYTHON) run.py $@

test-slow:
	$(PYTHON) run.py test -m 'slow and not real'

# Without VNNI the int8 kernel sums in 16 bits and rounds more coarsely. Any x86 CPU with AVX2 can run this.
test-avx2: export NUMBA_CPU_NAME = haswell
test-avx2: export NUMBA_CPU_FEATURES = +avx2,+fma,+f16c
test-avx2: export ATEN_CPU_CAPABILITY = avx2
test-avx2: .venv/.dev
	$(BIN)/python -c "from lorakit.fast.compiler import CPU; assert CPU.name == 'AVX2'"
	$(BIN)/python -m pytest -m 'not real' tests/kernels tests/model -k 'int8 or Int8 or test_compiled'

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
