PYTHON ?= python3
VENV ?= .venv
EXTRAS ?=
COMPILERS ?= .venv-compilers
LLAMA_CPP := .venv-llama-cpp
CONDA ?= micromamba

BIN := $(VENV)/bin
DEMO_RUN := runs/tiny-python
PIP_INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

# The tests' models are tiny, so optimising their machine code would take longer than running it.
# JAX 0.10, which Python 3.11 gets, also has an older and quicker code generator. Later ones refuse the flag.
QUICK_COMPILE = --xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true \
	$(if $(shell find $(VENV)/lib -maxdepth 3 -name 'jaxlib-0.10.*'),--xla_cpu_use_fusion_emitters=false)
SUITE = XLA_FLAGS="$(QUICK_COMPILE)" \
	$(BIN)/python -m pytest --ignore tests/parity --ignore tests/compile --numprocesses 2 --dist worksteal

.PHONY: demo docs install compilers llama-cpp test test-slow test-gpu test-compile parity lint format

# A stamp for each set of extras, so that pip, which needs the network, runs only after a change.
demo: $(VENV)/.base
	$(BIN)/lm train
	$(BIN)/lm sample $(DEMO_RUN) "class" --max-tokens 100 --top-k 40 --seed 0
	$(BIN)/lm zeroshot $(DEMO_RUN) --demo

install: $(VENV)/.pip
	$(PIP_INSTALL) ".$(if $(EXTRAS),[$(EXTRAS)])"
	@touch $(VENV)/.base

test: $(VENV)/.dev
	$(SUITE) -m "not slow" $(PYTEST_ARGS)

test-slow: $(VENV)/.dev
	$(SUITE) -m slow $(PYTEST_ARGS)

test-gpu: $(VENV)/.dev
	LM_TEST_PLATFORM=cuda $(BIN)/python -m pytest tests/model tests/training -m gpu --fail-on-skip $(PYTEST_ARGS)

compilers: $(COMPILERS)/.installed

# With no network. Only a missing libtpu may skip a test, and pytest then says so.
test-compile: $(VENV)/.dev $(COMPILERS)/.installed
	LM_COMPILERS=$(abspath $(COMPILERS)) unshare -rn $(BIN)/python -m pytest tests/compile \
		--numprocesses 2 --dist worksteal $(PYTEST_ARGS)

llama-cpp: $(LLAMA_CPP)/.installed

# LM_LLAMA_CPP may name a folder with the programs of another build.
parity: $(VENV)/.parity $(if $(LM_LLAMA_CPP),,llama-cpp)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest tests/parity --numprocesses 2 --dist worksteal \
		$(PYTEST_ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/family_conditions.py

docs: $(VENV)/.base
	$(BIN)/python docs/generate_settings.py

format: $(VENV)/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(VENV)/.pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "lm needs Python 3.11 or later. Name one, as in: make demo PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/.base: pyproject.toml constraints.txt | $(VENV)/.pip
	@echo "Installing into $(VENV). This takes a minute or two."
	$(PIP_INSTALL) .
	@touch $@

$(VENV)/.dev $(VENV)/.parity: $(VENV)/.%: pyproject.toml constraints.txt | $(VENV)/.pip
	@echo "Installing the $* extra into $(VENV). This takes a minute or two."
	$(PIP_INSTALL) ".[$*]"
	@touch $(VENV)/.base $(VENV)/.dev $@

# With no card, cuDNN's attention compiles only with cuDNN 9.19 and cuda-compat's libcuda.
$(COMPILERS)/.installed: pyproject.toml constraints.txt
	@command -v $(CONDA) >/dev/null || { echo "This needs micromamba, or another, as in: make compilers CONDA=conda"; exit 1; }
	@echo "Installing NVIDIA's and Google's compilers into $(COMPILERS): 4 GB, in a few minutes."
	test -x $(COMPILERS)/bin/python || $(CONDA) create --yes --quiet --prefix $(abspath $(COMPILERS)) \
		--override-channels --channel conda-forge python=3.12 pip cuda-compat
	$(COMPILERS)/bin/python -m pip install --quiet --constraint constraints.txt \
		--editable ".[cuda13]" "nvidia-cudnn-cu13==9.19.*"
	$(COMPILERS)/bin/python -m pip install --quiet --constraint constraints.txt "jax[tpu]" \
		|| echo "pip could not install libtpu, so only GPUs can be compiled for. To try again: make -B compilers"
	@touch $@

$(LLAMA_CPP)/.installed:
	@command -v $(CONDA) >/dev/null || { echo "This needs micromamba, or another, as in: make llama-cpp CONDA=conda"; exit 1; }
	@echo "Installing llama.cpp into $(LLAMA_CPP): 1 GB, in about a minute."
	$(CONDA) create --yes --quiet --prefix $(abspath $(LLAMA_CPP)) \
		--override-channels --channel conda-forge "llama.cpp=9222=cpu*"
	@touch $@
