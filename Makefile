PYTHON ?= python3
VENV ?= .venv

.PHONY: run test lint

run: $(VENV)/.installed
	$(VENV)/bin/python experiments/run.py --config=signpost_reflect $(ARGS)

test: $(VENV)/.installed
	$(VENV)/bin/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: $(VENV)/.installed
	$(VENV)/bin/python -m pip install --quiet -e ".[lint]"
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/lint-imports
	$(VENV)/bin/mypy

$(VENV)/.installed: setup.cfg
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install -e ".[test]"
	touch $@
