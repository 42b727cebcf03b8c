PYTHON ?= python3
BIN := .venv/bin
INSTALL_INPUTS := pyproject.toml constraints.txt .python-version

# The install compiles no bytecode, so Python must be allowed to cache it on the first import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench test lint install
.NOTPARALLEL:

bench: install
	@$(BIN)/pytest bench -m smoke $(ARGS)

# The tests on real servers and GPUs run alone, because they use every core.
test: .venv/.dev
ifdef ARGS
	$(BIN)/pytest tests $(ARGS)
else
	$(BIN)/pytest tests -n 2 --dist=worksteal --ignore=tests/gpu --ignore=tests/system
	$(BIN)/pytest tests/gpu tests/system
endif

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

install: .venv/.installed

.venv/.installed: $(INSTALL_INPUTS)
	@$(PYTHON) scripts/install.py .
	@touch $@

# The dev extra includes the package, so one pip run satisfies both targets.
.venv/.dev: $(INSTALL_INPUTS)
	@$(PYTHON) scripts/install.py '.[dev]'
	@touch .venv/.installed $@
