PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
CPU_TORCH := torch==2.13.0

.PHONY: install demo test test-all test-layouts lint benchmark

install: $(INSTALLED)

# Without a GPU, torch's CPU build saves several GB. pip takes it from a local wheel store or else from PyTorch's index.
$(INSTALLED): setup.py $(wildcard requirements/*.txt)
	$(PYTHON) -m venv .venv
	@if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1 && ! $(BIN)/pip show -q torch 2>/dev/null; then \
		$(BIN)/pip install -q --no-deps '$(CPU_TORCH)+cpu' 2>/dev/null \
		|| $(BIN)/pip install -q --no-deps '$(CPU_TORCH)' --index-url https://download.pytorch.org/whl/cpu \
		|| echo "The CPU build of torch is out of reach, so pip will take the default one."; \
	fi
	$(BIN)/pip install -q -e '.[test]'
	touch $@

demo: install
	PATH="$(CURDIR)/$(BIN):$$PATH" bash examples/demo.sh

test: install
	$(BIN)/pytest -q -n 2 --dist loadfile

test-all: install
	$(BIN)/pytest -q -n 2 --dist loadfile -m ''

test-layouts: install
	$(BIN)/pytest -q -m '' tests/layouts

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: install
	$(BIN)/python -m benchmarks.compare $(ARGS)
