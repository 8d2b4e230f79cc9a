PYTHON ?= python3
VENV ?= .venv
# Versions to hold, such as PINS="torch==2.11.0 transformers==5.17.0", and arguments for pytest or qualify.py.
PINS ?=
ARGS ?=
BIN := $(VENV)/bin
# For `make qualify`; see docs/qualifying.md.
MINUTES ?= 30
OUTPUT ?= build/qualification

.PHONY: demo install test test-gpu qualify sanitize sanitize-cpu lint bench report

# Exit status 1 means that a GPU path failed its checks. That path stays off, so the demo goes on.
demo: install
	$(BIN)/fasttx qualify --if-needed || test $$? = 1
	$(BIN)/fasttx check google-bert/bert-base-uncased
	$(BIN)/fasttx check openai-community/gpt2

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml setup.py $(wildcard csrc/*/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable ".[dev]" $(PINS)
	touch $@

# pytest takes the last -m, so ARGS="-m slow" runs the slow tests, and ARGS="-m ''" every test.
test: install
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal -m "not slow" $(ARGS)

# The suite once more with every path switched on. It is what a path must pass to become a default.
test-gpu: install
	$(BIN)/python -c "import torch; torch.cuda.init()"
	FASTTX_PATHS=all $(MAKE) test ARGS="-m 'not compile_gate' $(ARGS)"

qualify: install
	$(BIN)/python benchmarks/qualify.py --minutes $(MINUTES) --output "$(OUTPUT)" $(ARGS)

# With the allocator's cache off, the sanitizer sees the bounds of every tensor. Graphs need that cache.
sanitize: install
	for tool in memcheck racecheck; do \
		PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
			$(BIN)/python -m pytest tests/kernels tests/ops -m "not (compile_gate or slow or gpu)" $(ARGS) || exit 1; \
	done

sanitize-cpu: install
	FASTTX_CXXFLAGS="-fsanitize=address -g1" $(BIN)/python setup.py -q build_py -d build/asan/lib \
		build_ext --only cpu -b build/asan/lib -t build/asan
	LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
		PYTHONPATH=build/asan/lib $(BIN)/python -m pytest -s tests/kernels/test_cpu_*.py -m "not slow" $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install
	$(BIN)/python -m pytest benchmarks --benchmark-columns=median,min,max,rounds $(ARGS)

report: install
	$(BIN)/python benchmarks/report.py
