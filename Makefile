# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(abspath $(BIN)):$(PATH)
PIP := $(BIN)/python -m pip install --quiet
COMPILED := setup.py engine/simd.h $(wildcard engine/*.pyx engine/*.pxd engine/*/*.pxd)

# Installs the packages of one extra of pyproject.toml, without building rowband again.
EXTRA = $(BIN)/python -c "import tomllib; \
	print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']['$*'], sep='\n')"

VARIANTS := test-sanitizers test-clang test-cpus test-cross

.PHONY: build demo test test-peers test-package test-soak test-huge $(VARIANTS) lint bench clean
.PRECIOUS: .venv/extra-%

build: .venv/built

demo: build .venv/extra-demo
	$(BIN)/python examples/filter_bank.py
	@echo
	$(BIN)/python examples/demo.py

test: build .venv/extra-test
	$(BIN)/pytest -q

test-peers: build .venv/extra-test .venv/extra-peers
	$(BIN)/pytest -q -m peers

test-package test-soak test-huge: test-%: build .venv/extra-test
	$(BIN)/pytest -q -rP -m $*

$(VARIANTS): test-%: build .venv/extra-test
	$(BIN)/python tests/hardening/variants.py $*

lint: build .venv/extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/cython-lint $(filter %.pyx %.pxd,$(COMPILED))
	$(BIN)/mypy

# OpenVINO goes without its dependencies, which keeps its telemetry package out.
bench: build .venv/extra-bench
	$(PIP) --no-deps openvino
	$(BIN)/python benches/race.py
	$(BIN)/python benches/recurrent.py
	$(BIN)/python benches/models.py
	$(BIN)/python benches/large_images.py
	$(BIN)/python benches/cluster.py
	$(BIN)/python benches/predictions.py
	$(BIN)/python benches/imports.py

clean:
	rm -rf .venv build dist out *.egg-info engine/*.so

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/built: pyproject.toml $(COMPILED) | $(BIN)/python
	$(PIP) --editable .
	touch $@

.venv/extra-%: pyproject.toml | $(BIN)/python
	$(EXTRA) > $@.txt
	$(PIP) --requirement $@.txt
	touch $@
