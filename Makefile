# Everything is installed into .venv, on first use.
PYTHON ?= python3
BIN := .venv/bin
LOWEST := .venv/lowest
ARM := .venv/arm
TORCH := .venv/torch
SOURCES := mlrt ops scheduler
# Some test dependencies have no wheels for free-threaded Python, so it gets a smaller set.
VERSION := $(shell $(firstword $(wildcard $(BIN)/python) $(PYTHON)) -VV)
TEST := $(if $(findstring free-threading,$(VERSION)),test-free-threaded,test)

.PHONY: demo test test-lowest test-arm test-torch lint benchmarks

demo: .venv/has-mlrt
	$(BIN)/python examples/retrieval_pipeline.py

test: .venv/has-$(TEST)
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

# A part of the tests that reaches every dependency, at the lowest version that we declare.
# Old versions warn of what newer versions of their own dependencies deprecate.
test-lowest: $(LOWEST)/installed
	$(LOWEST)/bin/pytest -n auto --maxprocesses 4 --dist worksteal -W ignore::DeprecationWarning \
		tests/api tests/bytecode tests/cli/test_commands.py tests/dask tests/test_nn.py \
		tests/frontends/onnx/test_conformance.py tests/frontends/tflite/test_recurrent.py \
		tests/serving/test_command.py tests/ops/cpu/test_code_cache.py \
		tests/frontends/saved_model/test_recorded_models.py \
		tests/tracing/test_checkpoints.py tests/tracing/test_types.py

# Native tests on two emulated ARM CPUs, of which only the first has dot products. Emulation is
# some 20 times slower, so by default they are a selection. This is not a part of CI.
ARM_CPUS ?= neoverse-n1 cortex-a72
ARM_TESTS ?= @tests/arm_selection.txt
test-arm: $(ARM)/installed
	for cpu in $(ARM_CPUS); do \
		QEMU_CPU=$$cpu $(ARM)/python -m pytest -o faulthandler_timeout=0 $(ARM_TESTS) || exit; \
	done

# The tests that need PyTorch, which is too large for the usual environment and for CI.
test-torch: $(TORCH)/installed
	$(TORCH)/bin/pytest tests/tracing/test_pytorch.py tests/tracing/test_dlpack.py

# radon only lists the functions of complexity over 20 (rank D and up), so grep fails for them.
lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/radon cc --min D $(SOURCES) > .venv/too-complex
	! grep . .venv/too-complex

benchmarks: .venv/has-$(TEST)
	$(BIN)/python -m benchmarks

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "mlrt needs Python 3.11 or later. Name one, as in: make demo PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/has-mlrt: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

$(LOWEST)/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	$(PYTHON) .ci/lowest_versions.py > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/pip install --quiet --no-compile --constraint $(LOWEST)/constraints.txt --editable '.[test]'
	touch $@

$(TORCH)/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(TORCH)
	$(TORCH)/bin/pip install --quiet --editable '.[$(TEST),torch]' transformers
	touch $@

$(ARM)/installed: pyproject.toml .ci/arm_python
	rm -rf $(ARM)
	PYTHON=$(PYTHON) .ci/arm_python $(ARM)
	touch $@
