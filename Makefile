PYTHON ?= $(NEWEST_PYTHON)
VENV ?= .venv
EXTRAS ?=
COMPILERS ?= .venv-compilers
LLAMA_CPP := .venv-llama-cpp
SEAWEEDFS := .venv-seaweedfs
CONDA ?= micromamba

BIN := $(VENV)/bin
DEMO_RUN := runs/tiny-python
PIP_INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

# Newest first. Every compiled package in constraints.txt has a wheel for each of these.
SUPPORTED_PYTHONS := 3.14 3.13 3.12 3.11
PRINT_VERSION := import sys; print("%d.%d" % sys.version_info[:2])
# Each is tried, since a shim of pyenv's may not run, and Debian's Python may lack ensurepip.
NEWEST_PYTHON = $(shell IFS=:; for version in $(foreach each,$(SUPPORTED_PYTHONS),"$(each)"); do \
	for folder in $$PATH; do for python in "$$folder/python$$version" "$$folder/python3"; do \
	test -x "$$python" && test "$$("$$python" -c 'import ensurepip, venv; $(PRINT_VERSION)' 2>/dev/null)" = $$version \
	&& echo "'$$python'" && exit; done; done; done)
NO_PYTHON := lm needs Python 3.11 or later, with venv and pip. Install one of $(SUPPORTED_PYTHONS) \
	(on Debian or Ubuntu, python3-venv), or name one, as in: make demo PYTHON=/path/to/python3.12

ifeq ($(origin PYTHON) $(wildcard $(BIN)/python),command line $(BIN)/python)
ifneq ($(shell $(PYTHON) -c '$(PRINT_VERSION)'),$(shell $(BIN)/python -c '$(PRINT_VERSION)'))
$(error $(VENV) was made with another Python than $(PYTHON). Remove it, or name a new folder with VENV=)
endif
endif

# The tests' models are tiny, so optimising their machine code would take longer than running it.
# JAX 0.10, which Python 3.11 gets, also has an older and quicker code generator. Later ones refuse the flag.
UNOPTIMISED := --xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true
QUICK_COMPILE = $(UNOPTIMISED) \
	$(if $(shell find $(VENV)/lib -maxdepth 3 -name 'jaxlib-0.10.*'),--xla_cpu_use_fusion_emitters=false)
SUITE = XLA_FLAGS="$(QUICK_COMPILE)" \
	$(BIN)/python -m pytest --ignore tests/parity --ignore tests/compile --ignore tests/scale \
	--numprocesses 2 --dist worksteal
# The model, the step and inference: what differs most between versions of JAX.
BOTH_JAXES := tests/model tests/objectives/test_loss.py tests/training/test_step.py \
	tests/training/test_precision.py tests/objectives/test_every_objective.py \
	tests/training/test_optimizer.py tests/inference tests/test_plugin_edits.py

.PHONY: demo docs install compilers llama-cpp seaweedfs test test-slow test-scale test-slurm test-new-jax test-gpu test-compile parity lint format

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

seaweedfs: $(SEAWEEDFS)/.installed

# Workers, buckets, Ray and mirrors, with no network but loopback.
test-scale: $(VENV)/.scale seaweedfs
	XLA_FLAGS="$(QUICK_COMPILE)" unshare -rn $(BIN)/python -m pytest tests/scale -m "not slurm" \
		--numprocesses 2 --dist worksteal $(PYTEST_ARGS)

# Slurm's daemons refuse a user namespace, so this needs root. It has no network but loopback either.
test-slurm: $(VENV)/.scale
	unshare -n $(BIN)/python -B -m pytest tests/scale -m slurm -p no:cacheprovider \
		$(PYTEST_ARGS)

test-gpu: $(VENV)/.dev
	LM_TEST_PLATFORM=cuda $(BIN)/python -m pytest tests/checking -m gpu -rP --fail-on-skip $(PYTEST_ARGS)

compilers: $(COMPILERS)/.installed

# With no network. Only a missing libtpu may skip a test, and pytest then says so.
test-compile: $(VENV)/.dev $(COMPILERS)/.installed
	LM_COMPILERS=$(abspath $(COMPILERS)) unshare -rn $(BIN)/python -m pytest tests/compile \
		--numprocesses 2 --dist worksteal $(PYTEST_ARGS)

# On the CPU, with Python 3.12 and JAX 0.12, whichever Python $(VENV) has.
test-new-jax: $(COMPILERS)/.pytest
	JAX_PLATFORMS=cpu XLA_FLAGS="$(UNOPTIMISED)" unshare -rn $(COMPILERS)/bin/python -m pytest $(BOTH_JAXES) \
		-m "(not slow or both_jaxes) and not gpu" --numprocesses 2 --dist worksteal $(PYTEST_ARGS)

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

# An environment that is already there keeps its Python, whoever made it.
$(VENV)/.pip:
ifeq ($(wildcard $(BIN)/python),)
	@set -- $(or $(PYTHON),false); \
	"$$@" -c 'import ensurepip, sys, venv; sys.exit(sys.version_info < (3, 11))' || { echo "$(NO_PYTHON)" >&2; exit 1; }; \
	echo "Making $(VENV) with $$*."; "$$@" -m venv $(VENV)
endif
	@$(BIN)/python -c 'import pip' 2>/dev/null || $(BIN)/python -m ensurepip
	@touch $@

$(VENV)/.base: pyproject.toml constraints.txt | $(VENV)/.pip
	@echo "Installing into $(VENV). This takes a minute or two."
	$(PIP_INSTALL) .
	@touch $@

$(VENV)/.dev $(VENV)/.parity $(VENV)/.scale: $(VENV)/.%: pyproject.toml constraints.txt | $(VENV)/.pip
	@echo "Installing the $* extra into $(VENV). This takes a minute or two."
	$(PIP_INSTALL) ".[dev,$*]"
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

$(COMPILERS)/.pytest: $(COMPILERS)/.installed
	$(COMPILERS)/bin/python -m pip install --quiet --constraint constraints.txt \
		hypothesis jsonschema pytest pytest-xdist
	@touch $@

$(LLAMA_CPP)/.installed:
	@command -v $(CONDA) >/dev/null || { echo "This needs micromamba, or another, as in: make llama-cpp CONDA=conda"; exit 1; }
	@echo "Installing llama.cpp into $(LLAMA_CPP): 1 GB, in about a minute."
	$(CONDA) create --yes --quiet --prefix $(abspath $(LLAMA_CPP)) \
		--override-channels --channel conda-forge "llama.cpp=9222=cpu*"
	@touch $@

$(SEAWEEDFS)/.installed:
	@command -v $(CONDA) >/dev/null || { echo "This needs micromamba, or another, as in: make seaweedfs CONDA=conda"; exit 1; }
	$(CONDA) create --yes --quiet --prefix $(abspath $(SEAWEEDFS)) \
		--override-channels --channel conda-forge seaweedfs=4.18
	@touch $@
