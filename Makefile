PYTHON ?= python3
BIN := .venv/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
# Debian puts the broker where only root's PATH looks.
export PATH := $(PATH):/usr/sbin

.PHONY: demo test lint format mosquitto

demo: .venv/installed
	$(BIN)/schedd demo

test: .venv/installed mosquitto
	$(BIN)/pytest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict

format: .venv/installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

mosquitto:
	@command -v mosquitto >/dev/null || \
		{ $(SUDO) apt-get update && $(SUDO) apt-get install -y mosquitto; }

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@
