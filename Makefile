PYTHON ?= python3
BIN := .venv/bin
TOOLS := .venv/annotation-tools
OUT ?= demo-$(shell date +%Y%m%d-%H%M%S)
WORKERS ?= auto

.PHONY: demo docs lint test test-fast

demo: .venv/installed
	$(BIN)/spatialcontext demo --out $(OUT)

docs: .venv/installed-dev
	$(BIN)/python scripts/build_reference.py
	$(BIN)/python scripts/write_results.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

test: lint docs $(TOOLS)/installed
	SPATIALCONTEXT_TEST_TOOLS=$(abspath $(TOOLS))/bin/python $(BIN)/pytest -n $(WORKERS) --dist worksteal

test-fast: lint
	$(BIN)/pytest -n $(WORKERS) --dist worksteal -m "not slow"

.venv/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[app]'
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# The annotation tools' own libraries, which validate what `pick` writes. Their pins conflict with ours.
$(TOOLS)/installed: .venv/installed
	$(PYTHON) -m venv $(TOOLS)
	$(TOOLS)/bin/pip install --quiet --only-binary :all: 'datumaro>=1.13' cvat-sdk label-studio-sdk
	touch $@
