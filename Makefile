# Every target sets up what it needs by itself, with the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt $(PIP_OPTIONS)
SOURCES := setup.cfg setup.py constraints.txt $(wildcard csrc/cpu/* csrc/host/*)
# The tests that meet Transformers. They run on its oldest supported version too.
PATCHING_TESTS := $(foreach name,models model_types recognition residual_adds patching attaching rotary rotary_gradients \
	rotary_with_norms activations lifting_regions choosing_regions loss_in_models mixed_precision cli verify replay \
	what_attaching_shows lifetimes, tests/*/test_$(name).py)
# A few seconds' worth of each package: no GPU, no download, no server.
QUICK_TESTS := tests/test_layout.py tests/test_compat.py tests/trace $(foreach name,models patching report verify strict \
	replay replay_cache segments buckets autograd new_shapes programs selfcheck loss,tests/*/test_$(name).py)
ALL_TESTS := --quiet --numprocesses auto --maxprocesses 8 --dist worksteal
SANITIZE := PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no \
	--kernel-name 'regex=^(fastnorm_program|column_sums|copies|padding|pick|pick_backward)$$'

.PHONY: demo test test-quick test-oldest test-newest test-packages lint sanitize sanitize-cpu notebooks model-table figures

demo: .venv/base
	$(BIN)/hf-fastnorm

test: .venv/dev
	$(BIN)/pytest $(ALL_TESTS)

test-quick: .venv/dev
	$(BIN)/pytest $(ALL_TESTS) -m "not gpu and not hub" $(QUICK_TESTS)

test-oldest: .venv/dev .venv/oldest
	PYTHONPATH=$(CURDIR)/.venv/oldest PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/pytest -p xdist --quiet --numprocesses auto --maxprocesses 8 -m "not hub" $(PATCHING_TESTS)

# Without constraints.txt, in an environment of its own. Torch's CUDA build takes about 6 GB.
NEWEST ?= .venv/newest
test-newest: | $(NEWEST)/bin/python
	$(NEWEST)/bin/python -m pip install --quiet $(PIP_OPTIONS) --upgrade torch transformers --editable '.[test]'
	$(NEWEST)/bin/python -c 'import torch, transformers as t; print("torch", torch.__version__, "Transformers", t.__version__)'
	$(NEWEST)/bin/pytest $(ALL_TESTS)

test-packages:
	PYTHON=$(PYTHON) .ci/check-packages

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror csrc/*/*

# Needs a GPU and the CUDA toolkit. API errors are off because cuda-bindings probes the driver for what it has.
sanitize: .venv/dev
	$(SANITIZE) --tool memcheck $(BIN)/python tests/sanitized_calls.py
	$(SANITIZE) --tool racecheck $(BIN)/python tests/sanitized_calls.py

# Builds a copy of the extension with GCC's address sanitiser.
sanitize-cpu: .venv/dev
	rm -rf .venv/sanitized && mkdir .venv/sanitized && git ls-files | xargs cp --parents --target-directory .venv/sanitized
	cd .venv/sanitized && CXXFLAGS=-fsanitize=address LDFLAGS=-fsanitize=address ../bin/python setup.py --quiet build_ext --inplace
	cd .venv/sanitized && PYTHONPATH=. ASAN_OPTIONS=detect_leaks=0 \
		LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
		../bin/pytest --quiet -m "not hub" tests/backends/test_products.py tests/replay/test_linear.py

# Runs them and saves their outputs. SAVE= only runs them.
SAVE ?= --inplace
notebooks: .venv/dev
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter-execute $(SAVE) notebooks/*.ipynb

model-table: .venv/dev
	$(BIN)/python tests/model_types.py > docs/model-types.md

figures: .venv/dev
	{ printf '# Figures\n\nWritten by `make figures` from [benchmarks/](benchmarks). The method is in [performance.md](performance.md).\n'; \
	for file in docs/benchmarks/*.json; do \
		printf '\n## %s\n\n' "$$(basename $$file)"; $(BIN)/hf-fastnorm bench --load $$file || exit; \
	done; } > docs/figures.md
	$(BIN)/hf-fastnorm bench --load docs/benchmarks/h100-traffic.json --plot docs/speed.png > /dev/null

$(BIN)/python $(NEWEST)/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)

.venv/base: $(SOURCES) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/dev: $(SOURCES) | $(BIN)/python
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/base

.venv/oldest: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps $(PIP_OPTIONS) --target $@ transformers==4.57.6 \
		huggingface-hub==0.36.2 tokenizers==0.22.1 requests==2.34.2 urllib3==2.7.0 certifi charset-normalizer
