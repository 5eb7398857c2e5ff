PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
CPP := $(shell find src -name '*.cpp' -o -name '*.h')

.PHONY: demo test lint docs

demo: $(VENV)/.demo
	$(BIN)/fusewire compare

test: lint
	$(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 8

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/python tools/update_docs.py

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python tools/install_torch.py
	touch $@

$(VENV)/.demo: $(VENV)/.torch pyproject.toml CMakeLists.txt $(CPP)
	$(PIP) --editable '.[transformers]'
	touch $@

$(VENV)/.dev: $(VENV)/.torch pyproject.toml CMakeLists.txt $(CPP)
	$(PIP) --editable '.[dev]'
	touch $@ $(VENV)/.demo
