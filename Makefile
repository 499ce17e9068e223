PYTHON ?= python3
BIN := .venv/bin
# Each worker gets neighbouring tests, which share fixtures, and takes from the other when it runs out.
WORKERS := -n 2 --dist worksteal
export DVC_NO_ANALYTICS := 1

.PHONY: verify quick test test-oldest lint

verify: .venv/.verify
	$(BIN)/gm verify

# The tests that start no Python process and are not marked `slow`.
quick: .venv/.test
	$(BIN)/python -m pytest $(WORKERS) -p quick -q -rfE

# The processes that tests start write no bytecode, and would each compile gm again.
test: .venv/.test
	$(BIN)/python -m compileall -q gm
	$(BIN)/python -m pytest $(WORKERS)

# The core tests on the oldest Python and torch that gm supports. OLDEST_PYTHON names a Python 3.10.
test-oldest: .venv-oldest/.test
	.venv-oldest/bin/python -m compileall -q gm
	.venv-oldest/bin/python -m pytest $(WORKERS) -m "not extras"

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Each stamp stands for the extra that its target needs.
EXTRA_verify := vision
EXTRA_test := test
EXTRA_lint := lint
EXTRA_newest := newest
.venv/.verify .venv/.test .venv/.lint .venv/.newest: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$(EXTRA_$*)]"
	touch $@

.venv-oldest/.test: pyproject.toml
	$(or $(OLDEST_PYTHON),python3.10) -m venv .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --editable . torch==1.13.1 torchvision==0.14.1 "numpy<2" \
		hypothesis pexpect psutil pytest-randomly pytest-xdist
	touch $@
