# Every target sets up what it needs in .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)

PYTEST := $(BIN)/python -m pytest -q
IN_PARALLEL := -n 3 --dist loadgroup
CAN_SIMULATE := $(BIN)/python -c \
	'import torch, fastdp._C as C; raise SystemExit(not (torch.version.cuda and C.cuda_build()))'

BUILD_INPUTS := setup.py pyproject.toml CMakeLists.txt $(shell find csrc -type f)
NATIVE_SOURCES := $(shell find csrc tests benchmarks -name '*.h' -o -name '*.cpp' -o -name '*.cu' \
	-o -name '*.cuh')

.PHONY: demo test test-cuda test-cuda-core test-oldest-torch test-slow build-native test-native \
	test-python lint hooks schema wheel bench clean

demo: .venv/has-demo
	$(BIN)/python examples/digits.py

test: test-native test-python test-cuda-core

# The Python suite on simulated GPUs, less the cases that name the CPU.
test-cuda: .venv/has-all
	tests/cuda/simulate $(PYTEST) -k "not cpu-" -m "not alone and not slow" $(IN_PARALLEL)
	tests/cuda/simulate $(PYTEST) -k "not cpu-" -m alone

test-cuda-core: .venv/has-all
	@if $(CAN_SIMULATE); then \
		tests/cuda/simulate $(PYTEST) -k "not cpu-" -m cuda_core $(IN_PARALLEL); \
	else \
		echo "skipped: the CUDA simulation needs nvcc and a CUDA build of torch"; \
	fi

# The same build of the extension, under the oldest torch that is supported. A download of 3 GB.
test-oldest-torch: .venv/has-all
	$(PYTHON) -m venv build/oldest
	build/oldest/bin/pip install "torch==2.9.*" numpy nvidia-ml-py protobuf safetensors tqdm \
		accelerate transformers pytest pytest-timeout pytest-xdist
	build/oldest/bin/python -m pytest -q -m "not slow" $(IN_PARALLEL) tests/test_torch_compat.py tests/parallel

test-slow: .venv/has-all
	$(PYTEST) -m slow

build-native: .venv/has-cmake
	$(BIN)/cmake -S . -B build/native -GNinja -DFASTDP_PYTHON=OFF -DFASTDP_TESTS=ON -DFASTDP_WERROR=ON
	$(BIN)/cmake --build build/native

test-native: build-native
	$(BIN)/ctest --test-dir build/native --output-on-failure -j2

test-python: .venv/has-all
	$(PYTEST) -m "not alone and not slow" $(IN_PARALLEL)
	$(PYTEST) -m alone

lint: .venv/has-all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES) && echo "clang-format: ok"

hooks: .venv/has-all
	$(BIN)/pre-commit install

schema: .venv/has-all
	$(BIN)/python -m grpc_tools.protoc -I fastdp/formats \
		--descriptor_set_out=fastdp/formats/caffe.binpb caffe.proto

# The wheel is for one Python, and its manylinux tag follows from this machine's C and C++ libraries.
# It is built from the source archive, so nothing stale gets in. A copy of libgomp in it would start
# a second pool of threads beside torch's.
wheel: export PATH := $(CURDIR)/build/wheel/tools/bin:$(PATH)
wheel:
	rm -rf build/wheel
	$(PYTHON) -m venv build/wheel/tools
	build/wheel/tools/bin/pip install auditwheel build patchelf
	FASTDP_CUDA=1 build/wheel/tools/bin/python -m build --outdir build/wheel
	build/wheel/tools/bin/auditwheel repair --exclude libgomp.so.1 --wheel-dir dist build/wheel/*.whl

bench: .venv/has-all
	$(BIN)/cmake -S . -B build/bench -GNinja -DFASTDP_PYTHON=OFF
	$(BIN)/cmake --build build/bench
	build/bench/bench_update
	build/bench/bench_codec
	build/bench/bench_step --max-kib 262144
	$(BIN)/python -m benchmarks.speed
	$(BIN)/python -m benchmarks.speed --transport gloo mlp transformer many-small resnet18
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
