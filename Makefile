PYTHON ?= python3
BIN := .venv/bin
NATIVE := $(shell find csrc -type f)
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(NATIVE)

.PHONY: demo test lint format bench

demo: .venv/installed
	$(BIN)/python examples/draw_sample.py build/sample.png
	$(BIN)/foveal ask build/sample.png "What is in this picture?" --max-tokens 100

test: .venv/installed-dev
	$(BIN)/pytest

lint: .venv/installed-dev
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
