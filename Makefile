ifeq ($(OS),Windows_NT)
PYTHON ?= python
RUN := .venv/Scripts/python -m
else
PYTHON ?= python3
RUN := .venv/bin/python -m
endif
JOBS ?= 2

.PHONY: demo test lint test-interpreter

demo: .venv/plot.ready
	$(RUN) halfwide demo

test: lint test-interpreter
	$(RUN) pytest -q -n $(JOBS) -m "not interpreter"

lint: .venv/test.ready
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

# Triton reads this variable when a kernel is defined, so these tests need a process of their own.
test-interpreter: export TRITON_INTERPRET = 1
test-interpreter: .venv/test.ready
	$(RUN) pytest -q -n $(JOBS) -m interpreter

.venv/%.ready: pyproject.toml scripts/make_venv.py
	$(PYTHON) scripts/make_venv.py $*
	$(PYTHON) -c "open('$@', 'w').close()"
