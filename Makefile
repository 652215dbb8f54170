# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

BUILD_INPUTS := setup.py pyproject.toml CMakeLists.txt $(shell find csrc -type f)
NATIVE_SOURCES := $(shell find csrc tests benchmarks -name '*.h' -o -name '*.cpp' -o -name '*.cu' \
	-o -name '*.cuh')

.PHONY: demo test test-slow build-native test-native test-python lint bench clean

demo: .venv/has-demo
	$(BIN)/python examples/digits.py

test: test-native test-python

test-slow: .venv/has-all
	$(BIN)/python -m pytest -q -m slow

build-native: .venv/has-cmake
	$(BIN)/cmake -S . -B build/native -GNinja -DFASTDP_PYTHON=OFF -DFASTDP_TESTS=ON -DFASTDP_WERROR=ON
	$(BIN)/cmake --build build/native

test-native: build-native
	$(BIN)/ctest --test-dir build/native --output-on-failure -j2

test-python: .venv/has-all
	$(BIN)/python -m pytest -q -m "not alone and not slow" -n 3 --dist worksteal
	$(BIN)/python -m pytest -q -m alone

lint: .venv/has-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES) && echo "clang-format: ok"

bench: .venv/has-all
	$(BIN)/cmake -S . -B build/bench -GNinja -DFASTDP_PYTHON=OFF
	$(BIN)/cmake --build build/bench
	build/bench/bench_update
	build/bench/bench_step --max-kib 262144
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.memory
	$(BIN)/python -m benchmarks.scaling

clean:
	rm -rf build .venv/has-* fastdp/*.so

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

.venv/has-cmake: | .venv/pyvenv.cfg
	$(BIN)/pip install "cmake>=3.24" ninja
	touch $@

.venv/has-demo: $(BUILD_INPUTS) | .venv/pyvenv.cfg
	$(BIN)/pip install --editable ".[demo]"
	touch $@

.venv/has-all: $(BUILD_INPUTS) | .venv/has-cmake
	$(BIN)/pip install --editable ".[demo,lint,test]"
	touch $@ .venv/has-demo
