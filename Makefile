PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN = $(VENV)/bin
DEMO = $(BIN)/ddpguard run -- $(BIN)/torchrun --standalone --local_addr=127.0.0.1 --nproc_per_node=3 examples/digits.py

.PHONY: setup demo test lint test-gpu test-standin

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: export OMP_NUM_THREADS = 1
demo: export GLOO_SOCKET_IFNAME = lo
demo: setup
	@echo "=== With a bug: only rank 0 averages the loss ==="
	! $(DEMO) --bug
	@echo; echo "=== Fixed ==="
	$(DEMO)

test: setup
	$(BIN)/python -m pytest -q -m 'not standin'

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Needs one GPU, and a TORCH that is a CUDA build.
test-gpu: setup
	$(BIN)/python -m pytest -q -m gpu

# A CUDA build of torch (several GB) on a fake driver. Needs a C compiler, but no GPU.
test-standin:
	$(MAKE) setup VENV=.venv-cuda TORCH=torch==2.14.1
	.venv-cuda/bin/python -m pytest -q -m standin
