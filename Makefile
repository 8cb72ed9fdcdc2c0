PYTHON ?= python3
MINUTES ?= 9
REPORT ?= gpu-report.md
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
CSRC := attnlayers/ops/backends/native/csrc
RUNNER := -std=c++17 -O2 -g -ffp-contract=fast -pthread -Wall -Wextra -Werror -I$(CSRC) $(CSRC)/*.cpp tests/native/runner.cpp
REPORT_NEEDS := accelerate einops hypothesis lazy_loader matplotlib msgspec psutil pytest pyvips skimage spandrel \
	tensorboard tifffile timm torch typer xdist
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
KERNEL_TESTS := $(PYTEST) tests/ops/test_operations.py tests/ops/test_patterns.py tests/fused/test_kernels.py

ifneq ($(wildcard .test-data/complete),)
export ATTNLAYERS_TEST_DATA ?= $(CURDIR)/.test-data
endif

.PHONY: demo test-data test test-slow test-gpu gpu-report test-asan test-neon lint docs dist bench

demo: $(READY)
	$(BIN)/python scripts/demo_input.py demo/small.png
	$(BIN)/attnlayers upscale demo/small.png -o demo/large.png --compare --overwrite

test-data:
	$(PYTHON) scripts/fetch_test_data.py .test-data

test: $(READY)
	$(PYTEST) -m "not slow"

test-slow: $(READY)
	$(PYTEST) -m slow

test-gpu: $(READY)
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'no CUDA device'"
	$(BIN)/pytest tests/gpu

# It uses PYTHON as it is if that has the packages, so that it needs no network. Otherwise it makes the environment.
gpu-report:
	python=$(PYTHON); \
	$$python -c "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))" $(REPORT_NEEDS) \
		|| { $(MAKE) $(READY) && python=$(BIN)/python; } \
		&& $$python -m benchmarks.gpu_report --device $(or $(DEVICE),cuda) --minutes $(MINUTES) --output $(REPORT)

test-asan: $(READY)
	mkdir -p build
	$(CXX) -mavx2 -mfma -fsanitize=address,undefined -fno-sanitize-recover=all $(RUNNER) -o build/runner-asan
	ATTNLAYERS_TEST_RUNNER="avx2 build/runner-asan" $(KERNEL_TESTS) -k avx2

test-neon: $(READY)
	mkdir -p build
	aarch64-linux-gnu-g++ -static $(RUNNER) -o build/runner-neon
	ATTNLAYERS_TEST_RUNNER="neon qemu-aarch64 build/runner-neon" $(KERNEL_TESTS) -k neon

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CSRC)/* tests/native/*.cpp
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

dist: $(READY)
	rm -rf dist
	$(BIN)/python -m build --quiet
	$(BIN)/twine check --strict dist/*
	test "$$(wc -c < "$$(ls dist/*.whl)")" -lt 10000000

bench: $(READY)
	$(BIN)/python -m benchmarks.shares
	$(BIN)/python -m benchmarks.speed --device $(or $(DEVICE),cpu)
	$(BIN)/python -m benchmarks.patterns --device $(or $(DEVICE),cpu)
	$(BIN)/python -m benchmarks.loop

$(READY): pyproject.toml CMakeLists.txt $(wildcard $(CSRC)/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -e '.[dev]'
	touch $@
