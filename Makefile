PYTHON ?= python3
VENV ?= .venv
PYTEST_ARGS ?=
BENCH_ARGS ?=
SWEEP_ARGS ?=
NOTEBOOK_ARGS ?=
RUN = $(VENV)/bin/python
# By default xdist would leave the files of a few slow tests for last, with a core idle.
PYTEST = JAX_PLATFORMS=cpu $(RUN) -m pytest -q -n auto --maxprocesses 8 --dist loadfile \
	--no-loadscope-reorder

.PHONY: demo test test-kernels test-download notebooks docs lint bench sweep test-gpu bench-gpu
.PRECIOUS: $(VENV)/with-%

demo: $(VENV)/with-nothing
	$(RUN) -m ccvjax demo

test: $(VENV)/with-test
	$(PYTEST) -m "not (kernel or download)" $(PYTEST_ARGS)

# Interprets the kernels, lowers them, and compiles them for an H100. It needs no accelerator.
test-kernels: $(VENV)/with-test $(VENV)/with-kernels
	$(PYTEST) -m kernel $(PYTEST_ARGS)

# Fetches pretrained models, and compares them with timm and transformers.
test-download: $(VENV)/with-test $(VENV)/with-originals
	JAX_PLATFORMS=cpu $(RUN) -m pytest -q -m download $(PYTEST_ARGS)

notebooks: $(VENV)/with-notebooks
	JAX_PLATFORMS=cpu $(RUN) -m scripts.run_notebooks $(NOTEBOOK_ARGS)

docs: $(VENV)/with-docs
	JAX_PLATFORMS=cpu $(RUN) -m mkdocs build --strict

lint: $(VENV)/with-lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/with-bench
	JAX_PLATFORMS=cpu $(RUN) -m benchmarks $(BENCH_ARGS)

sweep: $(VENV)/with-bench
	JAX_PLATFORMS=cpu $(RUN) -m benchmarks.sweep $(SWEEP_ARGS)

test-gpu: $(VENV)/with-test $(VENV)/with-cuda
	JAX_PLATFORMS=cuda $(RUN) -m pytest -q tests/ops tests/pallas tests/conformance tests/gpu $(PYTEST_ARGS)

# JAX would otherwise take most of the card's memory, and leave none for PyTorch.
bench-gpu: $(VENV)/with-bench-gpu
	JAX_PLATFORMS=cuda XLA_PYTHON_CLIENT_PREALLOCATE=false \
		$(RUN) -m benchmarks $(BENCH_ARGS)

$(RUN):
	$(PYTHON) -m venv $(VENV)

# Installs the package with one extra.
$(VENV)/with-%: pyproject.toml | $(RUN)
	$(RUN) -m pip install -q -e ".$(if $(filter nothing,$*),,[$*])"
	touch $@
