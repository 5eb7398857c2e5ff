PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile
# Python then compiles only what it imports, a fraction of what pip would, and must be able to keep it.
unexport PYTHONDONTWRITEBYTECODE
CPP_SOURCES := $(shell find src -name '*.cpp' -o -name '*.h')
CUDA_SOURCES := $(shell find src tests -name '*.cu' -o -name '*.cuh')

# Each of these has an environment of its own, since their requirements conflict.
ENVIRONMENTS ?= build/environments
FRAMEWORKS ?= llamafactory ms-swift axolotl
packages.llamafactory := llamafactory==0.9.5
packages.ms-swift := ms-swift==4.6.0
packages.axolotl := axolotl==0.19.0
# Later releases of huggingface_hub reject some of this transformers' own configs.
packages.oldest := transformers==5.4.0 'huggingface_hub<1.9' accelerate bitsandbytes hypothesis 'numpy<2.4' peft pytest \
	pytest-xdist triton trl

.PHONY: demo test test-all test-gpu test-frameworks test-oldest lint docs sanitize neon installation

demo: $(VENV)/.demo
	$(BIN)/fusewire compare

test: lint
	$(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 8

test-all: lint
	$(BIN)/python -m pytest -q --numprocesses auto --maxprocesses 8 --all

# GPU_PYTHON names an interpreter that has the packages already. Nothing is then installed or built.
test-gpu: $(if $(GPU_PYTHON),,$(VENV)/.dev)
	PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(GPU_PYTHON),$(BIN)/python) -m tests.support.gpu_run

test-frameworks: $(VENV)/.dev $(FRAMEWORKS:%=$(ENVIRONMENTS)/%/.installed)
	FUSEWIRE_ENVIRONMENTS="$(abspath $(ENVIRONMENTS))" $(BIN)/python -m pytest -q -rP --all tests/stacks/test_frameworks.py

# With the lowest version of transformers that pyproject.toml accepts.
test-oldest: $(ENVIRONMENTS)/oldest/.installed
	$(ENVIRONMENTS)/oldest/bin/python -m pytest -q --numprocesses auto --maxprocesses 8 \
		-p tests.support.oldest tests/patching tests/plan tests/stacks/test_trl.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP_SOURCES) $(CUDA_SOURCES)
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/python -m tools.update_docs

installation: $(VENV)/.dev
	tools/check_installation.sh $(BIN)/python

sanitize: $(VENV)/.dev
	tools/sanitize.sh $(BIN)/python

# Cross-compiles against this machine's Python headers, to check the sources. The module is not for use.
neon: $(VENV)/.dev
	cmake -S . -B build/neon -DCMAKE_BUILD_TYPE=Release -DFUSEWIRE_INSTRUCTION_SETS=neon \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DPython_EXECUTABLE=$(abspath $(BIN)/python) \
		-Dnanobind_DIR="$$($(BIN)/python -m nanobind --cmake_dir)"
	cmake --build build/neon --target _neon --parallel $$(nproc)

$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python tools/install_torch.py
	touch $@

$(VENV)/.demo: $(VENV)/.torch pyproject.toml CMakeLists.txt $(CPP_SOURCES)
	$(PIP) --editable '.[transformers]'
	touch $@

$(VENV)/.dev: $(VENV)/.torch pyproject.toml CMakeLists.txt $(CPP_SOURCES)
	$(PIP) --editable '.[dev]'
	touch $@ $(VENV)/.demo

# LLaMA-Factory imports torchaudio, whose default build loads only beside torch's default build.
$(ENVIRONMENTS)/%/.installed: pyproject.toml CMakeLists.txt $(CPP_SOURCES)
	$(PYTHON) -m venv $(@D)
	$(if $(filter llamafactory,$*),,$(@D)/bin/python tools/install_torch.py)
	$(@D)/bin/python -m pip install --quiet --no-compile $(packages.$*) --editable .
	touch $@
