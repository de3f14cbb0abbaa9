# Each target makes the environment that it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/pip install --quiet --constraint requirements.lock --editable

.PHONY: quickstart test test-system lint docs lock peers test-docs test-peers test-hub test-paddle2 device-check cuda-check cuda12-check

quickstart: $(VENV)/.trainer
	$(BIN)/plsc train --config_file quickstart --resume True
	$(BIN)/plsc validation --checkpoint_dir output/quickstart --val_targets generated
	$(BIN)/plsc export --checkpoint_dir output/quickstart --export_type paddle --output_dir output/quickstart-model

# A file stays on one worker, so that the runs which its tests share are trained once.
PYTEST_ON_WORKERS := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 \
	--dist loadfile --no-loadscope-reorder
# These have targets of their own.
NOT_ELSEWHERE := not peers and not device and not hub and not docs

test: $(VENV)/.developer
	$(PYTEST_ON_WORKERS) -m 'not system and $(NOT_ELSEWHERE)' $(PYTEST_FLAGS)

# Ranks, kills, sanitizers, the wheel, new interpreters and long runs.
test-system: $(VENV)/.developer
	$(PYTEST_ON_WORKERS) -m 'system and $(NOT_ELSEWHERE)' $(PYTEST_FLAGS)

NATIVE_SOURCES = $(shell find plsc tests -name "*.h" -o -name "*.cc" -o -name "*.cuh" -o -name "*.cu")

lint: $(VENV)/.developer
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# The reference pages for the settings and the Python API, and the tables of timings.
docs: $(VENV)/.trainer
	$(BIN)/python -m docs.generate

# Keeps the versions that still fit pyproject.toml. Delete the file first to take the newest.
lock:
	uv pip compile pyproject.toml --extra cpu --extra onnx --extra hub --extra heic --extra parquet --extra matlab --extra dev \
		--universal --python-version 3.10 --quiet --no-annotate --custom-compile-command 'make lock' --output-file requirements.lock

# PyTorch, for the baseline in benchmarks/.
peers: $(VENV)/.peers

test-peers: peers
	$(BIN)/python -m pytest -m peers

test-docs: $(VENV)/.developer
	$(BIN)/python -m pytest -m docs tests/docs tests/examples

# Downloads 700 MB of published models from the Hugging Face hub.
test-hub: $(VENV)/.developer
	$(BIN)/python -m pytest -m hub tests/convert

# The GPU program, and training, stopping, resuming and exporting on two simulated GPUs.
device-check: $(VENV)/.developer
	$(BIN)/python -m pytest --capture no --verbose tests/gpu/test_on_stand_in.py tests/gpu/device_check.py

# The passes on ProgramDesc programs, under Paddle 2.6.2.
test-paddle2: $(VENV)-paddle2/.installed
	$(VENV)-paddle2/bin/python -m pytest --noconftest tests/passes/test_program_desc.py

# Needs nvcc, but no GPU. The last two architectures need nvcc 12.8 or later.
ARCHITECTURES ?= sm_75 sm_80 sm_90 sm_100 sm_120
cuda-check: $(VENV)/.trainer
	$(BIN)/python benchmarks/cuda/compile.py $(ARCHITECTURES)

# The same with the nvcc of those who install Paddle from cu126. Needs micromamba.
cuda12-check: $(VENV)-cuda12/bin/nvcc
	CUDA_HOME=$(abspath $(VENV)-cuda12) $(MAKE) cuda-check ARCHITECTURES='sm_90 sm_70'

$(VENV)-cuda12/bin/nvcc:
	micromamba create --yes --quiet --prefix $(abspath $(VENV)-cuda12) --channel conda-forge cuda-nvcc-impl=12.6

$(VENV)/.trainer: pyproject.toml requirements.lock
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) '.[cpu]'
	touch $@

$(VENV)/.developer: $(VENV)/.trainer
	$(INSTALL) '.[cpu,onnx,hub,heic,parquet,matlab,dev]'
	touch $@

$(VENV)/.peers: $(VENV)/.developer
	$(INSTALL) '.[peers]'
	touch $@

$(VENV)-paddle2/.installed: tests/passes/paddle2-requirements.txt
	$(PYTHON) -m venv $(VENV)-paddle2
	$(VENV)-paddle2/bin/pip install --quiet --requirement $<
	touch $@
