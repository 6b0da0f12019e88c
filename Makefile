PYTHON ?= python3
BIN := .venv/bin
KERNELS := $(shell find csrc -type f)
NATIVE := $(KERNELS) $(shell find tests/native -type f)
STUB := src/foveal/ops/_native.pyi
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(KERNELS)
CONFIGURE_KERNEL_TESTS := cmake -S . -G Ninja --log-level=WARNING -DFOVEAL_KERNEL_TESTS=ON

.PHONY: demo test test-slow test-gpu test-arm test-sanitized lint format bench

demo: .venv/installed
	$(BIN)/python examples/draw_sample.py build/sample.png
	$(BIN)/foveal ask build/sample.png "Describe this picture in one sentence."

test: .venv/installed-dev
	$(BIN)/pytest -m "not slow and not gpu" -n auto --maxprocesses 4 --dist loadfile

test-slow: .venv/installed-dev
	$(BIN)/pytest -m "slow and not gpu"

# Needs an NVIDIA GPU, and downloads nothing. It installs foveal into $(PYTHON), beside the PyTorch that is there.
test-gpu:
	$(PYTHON) -m pip install --no-build-isolation --no-deps -e .
	$(PYTHON) -m pytest -m gpu tests/cuda tests/ops tests/plugin/test_own_layers.py
	$(PYTHON) -m benchmarks.gpu

# Needs cmake, ninja, and Debian's g++-aarch64-linux-gnu and qemu-user.
test-arm:
	$(CONFIGURE_KERNEL_TESTS) -B build/arm -DCMAKE_BUILD_TYPE=Release -DCMAKE_EXE_LINKER_FLAGS=-static \
		-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	cmake --build build/arm
	qemu-aarch64 -cpu cortex-a53 build/arm/test_kernels neon portable
	qemu-aarch64 -cpu neoverse-n1 build/arm/test_kernels neondot

# Unoptimised, which keeps the build short and every access checked.
test-sanitized:
	$(CONFIGURE_KERNEL_TESTS) -B build/sanitized \
		-DCMAKE_CXX_FLAGS="-O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
	cmake --build build/sanitized
	build/sanitized/test_kernels portable

# The type checker reads the kernels' types from this.
$(STUB): .venv/installed-dev
	$(BIN)/python -m nanobind.stubgen --quiet --module foveal.ops._native --output-file $@

lint: $(STUB)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: .venv/installed-dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

bench: .venv/installed-dev
	$(BIN)/foveal bench --transformers

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install -e .
	touch $@

.venv/installed-dev: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/pip install -e ".[dev]"
	touch $@ .venv/installed
