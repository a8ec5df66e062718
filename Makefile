PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
# Files in the order of their names, so that the long cluster tests start early.
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: quickstart test test-slow test-all lint llama-cpp

quickstart: .venv/installed
	$(BIN)/honesty-train run quickstart

test: .venv/installed-dev
	$(PYTEST) -m "not slow"

test-slow: .venv/installed-dev .venv/installed-llama-cpp
	$(PYTEST) -m slow

test-all: .venv/installed-dev .venv/installed-llama-cpp
	$(PYTEST)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

llama-cpp: .venv/installed-llama-cpp

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable ".[dev,bitsandbytes,deepspeed,gguf]"
	touch $@

.venv/installed-llama-cpp: scripts/install_llama_cpp.sh | .venv/installed
	$(INSTALL) --editable ".[gguf]"
	bash scripts/install_llama_cpp.sh .venv
	touch $@
