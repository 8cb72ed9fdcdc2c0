PYTHON ?= python3
DEVICE ?= cpu
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: demo test test-gpu lint bench

demo: $(READY)
	photo=$$($(BIN)/python -c "import skimage.data as d; print(d.data_dir)")/astronaut.png && \
	$(BIN)/attnlayers upscale "$$photo" -o demo/astronaut.png --compare --overwrite

test: $(READY)
	$(BIN)/pytest

test-gpu: $(READY)
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'no CUDA device'"
	$(BIN)/pytest tests/gpu

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	$(BIN)/python -m benchmarks.speed --device $(DEVICE)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@
