PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
CPU_TORCH := torch==2.13.0
UV := $(BIN)/uv --system-certs
MAY_HAVE_GPU := env -u CUDA_VISIBLE_DEVICES $(BIN)/python -c \
	'from swift_megatron.utils.system import may_have_gpu; print(may_have_gpu())'
OLDEST_PYTHON ?= 3.11
NEWEST_PYTHON ?= 3.13
# SFT, DPO and GRPO on both branches, the CUDA branch's counts, transformers as the oracle, and stored checkpoints.
VERSION_TESTS ?= $(addprefix tests/cuda/test_,$(addsuffix .py,training counts compiled transformer_engine)) \
	tests/ops/test_attention.py tests/models/test_families.py tests/checkpoint/test_format.py \
	tests/layouts/test_matrix.py::test_a_few_layouts_match_one_rank tests/api/test_host_program.py \
	tests/rollout/built_in/test_built_in_on_cuda.py::test_inductor_builds_each_function_for_an_h100_and_top_p_copies_no_probabilities

.PHONY: install demo test test-medium test-all test-layouts test-families test-promises test-slurm test-gpu test-versions resolve-extras lint benchmark

install: $(INSTALLED)

# Without a GPU, torch's CPU build saves several GB. pip takes it from a local wheel store or else from PyTorch's index.
$(INSTALLED): setup.py $(wildcard requirements/*.txt)
	$(PYTHON) -m venv .venv
	@if [ "$$(uname)" = Linux ] && [ "$$($(MAY_HAVE_GPU))" = False ] && ! $(BIN)/pip show -q torch 2>/dev/null; then \
		$(BIN)/pip install -q --no-deps '$(CPU_TORCH)+cpu' 2>/dev/null \
		|| $(BIN)/pip install -q --no-deps '$(CPU_TORCH)' --index-url https://download.pytorch.org/whl/cpu \
		|| echo "The CPU build of torch is out of reach, so pip will take the default one."; \
	fi
	$(BIN)/pip install -q -e '.[test,vision]'
	touch $@

demo: install
	PATH="$(CURDIR)/$(BIN):$$PATH" bash examples/demo.sh

test: install
	$(BIN)/pytest -q -n 2 --dist loadfile

test-all: install
	$(BIN)/pytest -q -n 2 --dist loadfile -m ''

test-medium: install
	$(BIN)/pytest -q -n 2 --dist loadfile -m 'medium and not slow'

test-layouts: install
	$(BIN)/pytest -q -n 2 -m 'not gpu' tests/layouts

test-families: install
	$(BIN)/pytest -q -n 2 -m slow tests/families

test-promises: install
	$(BIN)/pytest -q -n 2 -m 'slow and not gpu' tests/curves tests/released tests/api tests/examples/test_tutorials.py

# The tests start Slurm's daemons themselves, and skip if they are not installed.
test-slurm: install
	$(BIN)/pytest -q -m slow tests/slurm

# It installs nothing, because a machine with a card often has no network. Without .venv it takes $(PYTHON).
test-gpu:
	$(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m benchmarks.gpu $(ARGS)

# Each environment takes about 6 GB, for torch's CUDA build. OLDEST_PYTHON and NEWEST_PYTHON may be paths.
test-versions: install
	$(UV) venv -q --clear -p $(OLDEST_PYTHON) build/oldest
	$(UV) pip install -q -p build/oldest -c requirements/oldest.txt -e '.[test,vision]'
	$(UV) venv -q --clear -p $(NEWEST_PYTHON) build/newest
	$(UV) pip install -q -p build/newest -e '.[test,vision]'
	set -e; for environment in build/oldest build/newest; do \
		$$environment/bin/python -V; \
		$(UV) pip freeze -q -p $$environment | grep -E '^(torch|megatron-core|transformers|trl)=='; \
		$$environment/bin/pytest -q -n 2 -m '' $(VERSION_TESTS); \
	done

resolve-extras: install
	set -e; for python in 3.11 3.13; do for extra in math vllm; do \
		$(UV) pip compile -q setup.py --extra $$extra --python-version $$python --no-annotate | grep "^$$extra"; \
	done; done

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: install
	$(BIN)/python -m benchmarks.compare $(ARGS)
