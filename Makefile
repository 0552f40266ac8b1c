# Each target builds the environment that it needs. Python 3.10 or later and make are assumed, and micromamba for
# llama-server, docker-compose and the Pythons of test-versions.
#
#   make conformance               all three layers on the reference
#   make conformance VLLM=0.35.0   the same on that release; ARGS='-m sm86 --tq-device=cpu' adds pytest options
#   make test                      the project's own tests, as CI runs them
#   make test-long MARKERS=check   slower tests, by the markers that pyproject.toml lists; by default all but `gpu`
#   make test-versions             the main job on Python 3.10 and 3.12, and with the oldest packages that are allowed
#   make mutants                   plant every fault of tools/mutants/, one at a time
#   make wheels                    fill wheels/ for an offline machine that has vLLM
#   make lint, make docs

PYTHON ?= python3
JOBS ?= 2
MARKERS ?= not gpu
TESTED_VLLM := 0.35.0
OTHER_VLLMS := .venvs/vllm-0.21.0/ready .venvs/vllm-0.36.0/ready
QUICK_TESTS := tests/spec tests/report tests/text/test_redaction.py tests/recipes/test_recipes.py tests/recipes/launch_files/test_samples.py
WHEEL_PYTHONS := 3.10 3.11 3.12 3.13 3.14
WHEEL_CPUS := x86_64 aarch64

UV := .venvs/uv/bin/uv
PIP := .venvs/uv/bin/pip --quiet --disable-pip-version-check
LLAMA := .venvs/llama/bin/llama-server
COMPOSE := .venvs/compose/bin/docker-compose
ENV := $(if $(VLLM),.venvs/vllm-$(VLLM),.venv)

# Without bytecode, each process spends half a minute compiling torch and vLLM.
unexport PYTHONDONTWRITEBYTECODE

# make reports any failure as status 2, except that in question mode it passes on a 1 from a `+` line: the verdict `fail`.
ifeq ($(MAKECMDGOALS),conformance)
MAKEFLAGS += --question
endif

.PHONY: conformance test test-long test-versions mutants lint docs wheels

conformance:
	+@MAKEFLAGS= $(MAKE) --silent PYTHON='$(PYTHON)' $(ENV)/ready
	+$(ENV)/bin/python -m pytest -n $(JOBS) --tq-subject=$(if $(VLLM),vllm,reference) --tq-report=report $(ARGS)

test: .venv/ready
	@$(MAKE) --silent .venvs/vllm-$(TESTED_VLLM)/ready || echo "vLLM cannot be installed here, so its tests cannot run"
	@$(MAKE) --silent $(LLAMA) || echo "llama.cpp cannot be installed here, so its tests cannot run"
	@$(MAKE) --silent $(COMPOSE) || echo "docker-compose cannot be installed here, so its tests cannot run"
	.venv/bin/python -m pytest tests -n $(JOBS) --dist=worksteal -rsfE --ignore=tests/long $(ARGS)

# One at a time, since some of them time a server. Those that need a GPU run only if MARKERS names them.
test-long: .venv/ready .venvs/vllm-$(TESTED_VLLM)/ready $(LLAMA) $(if $(filter releases check not,$(MARKERS)),$(OTHER_VLLMS))
	.venv/bin/python -m pytest tests/long -m '($(MARKERS))$(if $(filter gpu,$(MARKERS)),, and not gpu)' $(ARGS)

test-versions: .venvs/oldest/ready .venvs/python-3.12/ready .venvs/python-3.10/ready
	set -e; for environment in $(^D); do \
	    $$environment/bin/python -m pytest tests/test_main_job.py $(QUICK_TESTS) $(ARGS); \
	done

mutants: .venvs/vllm-$(TESTED_VLLM)/ready
	$(<D)/bin/python -m tools.mutate --jobs $(JOBS) $(ARGS)

lint: .venv/ready
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

docs: .venv/ready
	.venv/bin/python -m tools.write_docs

# uv resolves, since pip would judge markers such as `python_version < "3.11"` by the Python that runs it.
# The two large packages that gguf needs are left out: every vLLM has them.
wheels: $(UV)
	rm -rf wheels
	$(PIP) wheel --no-deps --wheel-dir wheels .
	set -e; for python in $(WHEEL_PYTHONS); do for cpu in $(WHEEL_CPUS); do \
	    pins=$$(sed -n 's/.*"\(.*\)",  # vLLM may lack it/\1/p' pyproject.toml | $(UV) pip compile - --no-progress \
	        --python $(dir $(UV))python --python-version $$python --python-platform $$cpu-manylinux_2_28 --only-binary :all: \
	        --no-emit-package numpy --no-emit-package pyyaml --no-header --no-annotate); \
	    $(PIP) download --dest wheels --no-deps --python-version $$python \
	        --platform manylinux_2_28_$$cpu --platform manylinux2014_$$cpu $$pins; \
	done; done
	cp tools/install.py wheels

$(UV):
	$(PYTHON) -m venv .venvs/uv
	$(PIP) install uv

$(LLAMA):
	micromamba create --yes --quiet --prefix $(abspath .venvs/llama) --channel conda-forge 'llama.cpp=*=cpu*'

$(COMPOSE):
	micromamba create --yes --quiet --prefix $(abspath .venvs/compose) --channel conda-forge docker-compose

.venv/ready: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(@D)
	$(UV) pip install --python $(@D) --editable '.[dev]'
	touch $@

.venvs/vllm-%/ready: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) $(@D)
	$(UV) pip install --python $(@D) --editable . vllm==$*
	touch $@

.PRECIOUS: .venvs/cpython-%/bin/python
.venvs/cpython-%/bin/python:
	micromamba create --yes --quiet --prefix $(abspath .venvs/cpython-$*) --channel conda-forge python=$*

.venvs/python-%/ready: pyproject.toml | $(UV) .venvs/cpython-%/bin/python
	$(UV) venv --quiet --allow-existing --python .venvs/cpython-$*/bin/python $(@D)
	$(UV) pip install --python $(@D) --editable '.[dev]'
	touch $@

.venvs/oldest/ready: pyproject.toml | $(UV) .venvs/cpython-3.10/bin/python
	$(UV) venv --quiet --allow-existing --python .venvs/cpython-3.10/bin/python $(@D)
	$(UV) pip install --python $(@D) --editable '.[dev]' $$(sed -n 's/^    "\(.*\)>=\([0-9.]*\).*/\1==\2/p' pyproject.toml)
	touch $@
