BIN := .venv/bin
VERSION := $(shell cat .python-version)
HAS_VERSION := -c 'import sys; sys.exit(not sys.version.startswith("$(VERSION)."))'

.PHONY: lab test lint bench lock

lab: .venv/ready
	$(BIN)/gait-workbench lab $(ARGS)

test: .venv/ready
	$(BIN)/pytest --numprocesses=2 --dist=loadgroup $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/ready
	$(BIN)/python -m benchmarks $(ARGS)

lock: .venv/ready
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > requirements.lock

# A .venv of another Python version is replaced. PYTHON= names an interpreter that is not on PATH.
.venv/ready: pyproject.toml requirements.lock .python-version
	@$(BIN)/python $(HAS_VERSION) 2> /dev/null || { \
	    for python in "$(PYTHON)" python$(VERSION) python3 "$$(uv python find $(VERSION) 2> /dev/null)"; do \
	        "$$python" $(HAS_VERSION) 2> /dev/null && exec "$$python" -m venv --clear .venv; \
	    done; \
	    echo "Python $(VERSION) is required: run 'uv python install $(VERSION)' or get it from python.org, then run make again." >&2; \
	    exit 1; }
	$(BIN)/pip install --quiet --constraint requirements.lock --editable '.[dev]'
	touch $@
