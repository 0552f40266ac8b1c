# Each target builds the environment that it needs. Python 3.10 or later and make are assumed, and micromamba for
# llama-server, docker-compose and the Pythons of test-versions.
#
#   make conformance               all three layers on the reference
#   make conformance VLLM=0.35.0   the same on that release; ARGS='-m sm86 --tq-device=cpu' adds pytest options
#   make test                      the project's own tests
#   make test-releases             install eight vLLM releases, check fixtures/findings.yaml against them, and bisect them
#   make test-servers              the slow tests of a real server, and of a trained model; those that time it need an idle machine
#   make test-workflows            most cases on stock vLLM, and what takes several runs of it: baselines, `matrix`, plugins and scripts
#   make test-verdicts             each row of the tables of verdicts and outcomes, what a run leaves out, and what counts as evidence
#   make test-check                the answers of `tqconf check` for each sample launch file, and on other builds
#   make test-requirements         run a subject that passes each requirement, and one that fails it; and all of ggml's pairs
#   make test-installing           the README's install commands, the action and the examples, in a vLLM image's packages
#   make test-versions             the main job on Python 3.10 and 3.12, and with the oldest packages that pyproject.toml allows
#   make test-browser              open report.html in Chromium, which has to be on PATH with chromedriver
#   make test-gpu                  the same for the requirements that need a GPU, and the scripts of `repro --script`
#   make mutants                   plant every fault of tools/mutants/, one at a time
#   make wheels                    fill wheels/ for an offline machine that has vLLM
#   make lint, make docs

PYTHON ?= python3
JOBS ?= 2
TESTED_VLLM := 0.35.0
NEWEST_VLLM := 0.36.0
RELEASES := 0.20.0 0.21.0 0.23.0 0.24.0 0.26.0 0.30.0 $(TESTED_VLLM) $(NEWEST_VLLM)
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

.PHONY: conformance test test-releases test-servers test-workflows test-verdicts test-check test-requirements
.PHONY: test-installing test-versions test-browser test-gpu mutants lint docs wheels

conformance:
	+@MAKEFLAGS= $(MAKE) --silent PYTHON='$(PYTHON)' $(ENV)/ready
	+$(ENV)/bin/python -m pytest -n $(JOBS) --tq-subject=$(if $(VLLM),vllm,reference) --tq-report=report $(ARGS)

test: .venv/ready
	@$(MAKE) --silent .venvs/vllm-$(TESTED_VLLM)/ready || echo "vLLM cannot be installed here, so its tests cannot run"
	@$(MAKE) --silent $(LLAMA) || echo "llama.cpp cannot be installed here, so its tests cannot run"
	@$(MAKE) --silent $(COMPOSE) || echo "docker-compose cannot be installed here, so its tests cannot run"
	.venv/bin/python -m pytest tests -n $(JOBS) --dist=worksteal -rsfE --ignore=tests/long $(ARGS)

test-releases: .venv/ready .venvs/vllm-0.21.0/ready .venvs/vllm-$(TESTED_VLLM)/ready .venvs/vllm-$(NEWEST_VLLM)/ready
	.venv/bin/python -m tqconf matrix $(RELEASES) --output .venvs/matrix -- -m sm86 --tq-device=cpu -n $(JOBS) \
	    > .venvs/release-table.md || test $$? = 1
	.venv/bin/python -m pytest tests/long/test_releases.py tests/long/test_bisect.py $(ARGS)

test-servers: .venv/ready $(LLAMA)
	.venv/bin/python -m pytest tests/long/test_servers.py tests/long/test_llama_hybrid.py tests/long/test_real_model.py \
	    tests/long/test_llama_families.py tests/long/test_dflash.py tests/long/test_blame.py tests/long/test_first_boot.py \
	    tests/long/test_secrets.py tests/long/test_prefix_hits.py $(ARGS)

test-workflows: .venv/ready .venvs/vllm-$(TESTED_VLLM)/ready
	.venv/bin/python -m pytest tests/long/test_workflows.py tests/long/test_stock_release.py -n $(JOBS) --dist=worksteal $(ARGS)
	.venv/bin/python -m pytest tests/long/test_vllm_plugins.py $(ARGS)
	.venv/bin/python -m pytest tests/long/test_scripts.py -k 'not gpu' $(ARGS)

test-verdicts: .venv/ready $(LLAMA)
	.venv/bin/python -m pytest tests/long/test_tables.py tests/long/test_scope.py tests/long/test_left_out.py \
	    tests/long/test_machine_limits.py tests/long/test_evidence.py tests/long/test_runs.py -n $(JOBS) --dist=worksteal $(ARGS)

test-check: .venv/ready .venvs/vllm-$(TESTED_VLLM)/ready .venvs/vllm-0.21.0/ready $(LLAMA)
	.venv/bin/python -m pytest tests/long/test_check.py $(ARGS)

test-requirements: .venv/ready .venvs/vllm-$(TESTED_VLLM)/ready $(LLAMA)
	.venv/bin/python -m pytest tests/long/test_requirements.py tests/long/test_ggml_pairs.py -n $(JOBS) --dist=worksteal \
	    -k 'not gpu' $(ARGS)

test-installing: .venv/ready .venvs/vllm-$(TESTED_VLLM)/ready
	.venv/bin/python -m pytest tests/long/test_installing.py tests/long/test_images.py $(ARGS)

test-versions: .venvs/oldest/ready .venvs/python-3.12/ready .venvs/python-3.10/ready
	set -e; for environment in $(^D); do \
	    $$environment/bin/python -m pytest tests/long/test_main_job.py $(QUICK_TESTS) $(ARGS); \
	done

test-browser: .venv/ready
	.venv/bin/python -m pytest tests/long/test_browser.py $(ARGS)

test-gpu: .venv/ready .venvs/vllm-$(TESTED_VLLM)/ready
	.venv/bin/python -m pytest tests/long/test_requirements.py tests/long/test_scripts.py -k gpu $(ARGS)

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
