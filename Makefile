PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
# Every extra that works on a CPU. `cuda` is among them: its kernels are tested under Triton's interpreter.
# `flash-attn` is not: building it needs CUDA.
EXTRAS := $(shell $(PYTHON) -c "import tomllib; print(*sorted(tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies'].keys() - {'flash-attn'}), sep=',')")

.PHONY: quickstart test lint gpu-check

quickstart: .venv/.installed
	$(BIN)/nextstate run quickstart --out runs/quickstart

test: .venv/.installed-all
	OMP_NUM_THREADS=1 PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(PYTEST_ARGS)

lint: .venv/.installed-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Everything that needs a GPU, in one command.
gpu-check: .venv/.installed-all
	$(BIN)/nextstate doctor
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.gpu_check
	$(BIN)/python -m benchmarks.speed --device cuda

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing nextstate into .venv"
	$(INSTALL) --editable .
	touch $@

.venv/.installed-all: pyproject.toml constraints.txt | $(BIN)/pip
	@echo "Installing nextstate into .venv, with the extras $(EXTRAS)"
	$(INSTALL) --editable ".[$(EXTRAS)]"
	touch $@ .venv/.installed
