PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TORCH ?= torch==2.14.1 torchvision==0.29.1
CPU_TORCH := torch==2.13.0
OLDEST_TORCH := torch==2.11.0 torchvision==0.26.0
TESTS ?=
CPU_VENV := .venv-cpu
# The demo gets a torch without CUDA's libraries, unless there is a card.
DEMO_VENV := $(if $(shell nvidia-smi -L 2> /dev/null | grep ^GPU),$(VENV),$(CPU_VENV))
export TORCHPLAN_REQUIRE_CORE := 1
# Two workers with two threads each may share two cores, so idle threads must not spin.
PYTEST := OMP_NUM_THREADS=2 OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2
CXX_SOURCES := $(shell find csrc cpp tests benchmarks -name '*.cpp' -o -name '*.h')

.PHONY: build demo test sweep lint format bench test-asan test-emulated test-oldest clean
.PHONY: test-cpu-only test-tsan fuzz fuzz-loaders gpu-wheels has-gpu test-gpu bench-gpu
.PHONY: wheels test-installs cross

build: $(VENV)/.built

demo: $(DEMO_VENV)/.built
	$(DEMO_VENV)/bin/torchplan tune example:unet

test: $(VENV)/.built $(VENV)/.extra-test
	$(PYTEST) --dist loadfile $(TESTS)

# Many architectures through every verb, and the largest sizes. It takes about 15 minutes.
sweep: $(VENV)/.built $(VENV)/.extra-test
	$(PYTEST) -m sweep $(TESTS)

test-oldest:
	$(MAKE) test VENV=.venv-2.11 TORCH="$(OLDEST_TORCH)"

# The quick tests on a build of torch without CUDA, as most CPU servers have.
CPU_PYTEST := $(subst $(BIN)/,$(CPU_VENV)/bin/,$(PYTEST))
CPU_TESTS := tests/native/test_private.py tests/runtime/test_layout.py \
  tests/verbs/test_missing_backends.py tests/tuning/test_answers.py tests/tuning/test_copies.py \
  tests/compiling/test_programs.py::test_the_private_entry_points_are_there \
  tests/placement/test_processes.py::test_the_private_entry_points_are_there

test-cpu-only: $(CPU_VENV)/.built
	@$(CPU_VENV)/bin/python -W ignore -c \
	  'import sys, torch; torch.version.cuda and sys.exit("This build of torch has CUDA.")'
	$(CPU_VENV)/bin/pip install -q --no-compile numpy pytest pytest-xdist hypothesis
	$(CPU_PYTEST) --dist loadfile $(or $(TESTS),$(CPU_TESTS))

# Its wheel is made of the kernels that are built already.
$(CPU_VENV)/.built: $(CPU_VENV)/.torch $(VENV)/.kernels $(shell find src -name '*.py')
	rm -rf build/cpu-only
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip wheel -q --no-build-isolation --no-deps -w build/cpu-only .
	$(CPU_VENV)/bin/pip install -q --force-reinstall --no-deps build/cpu-only/*.whl
	$(CPU_VENV)/bin/pip install -q --no-compile build/cpu-only/*.whl
	touch $@

# A wheel that pip finds on disk comes first. PyPI's own for Linux have CUDA.
$(CPU_VENV)/.torch: CPU_INSTALL = $(CPU_VENV)/bin/pip install -q --no-compile
$(CPU_VENV)/.torch:
	$(PYTHON) -m venv $(CPU_VENV)
	$(CPU_INSTALL) --no-deps --no-index $(CPU_TORCH) 2> /dev/null || \
	  $(CPU_INSTALL) --no-deps --index-url https://download.pytorch.org/whl/cpu $(CPU_TORCH)
	$(CPU_INSTALL) $(CPU_TORCH)
	touch $@

wheels:
	packaging/build-wheels

test-installs:
	packaging/check-installs $(PYTHON) $(CPU_TORCH) --extra-index-url https://download.pytorch.org/whl/cpu

cross: $(VENV)/.tools
	$(INSTALL) ziglang==0.15.2
	PATH="$(abspath $(BIN)):$$PATH" packaging/cross-compile

lint: $(VENV)/.extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: $(VENV)/.extra-lint
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_SOURCES)

bench: $(VENV)/.built $(VENV)/.extra-bench
	$(BIN)/python benchmarks/publish.py $(ONLY)

SITE = $(shell $(BIN)/python -c 'import site; print(site.getsitepackages()[0])')

# The tests of the kernels, on a build of the package that lives apart. The sanitizer's dlopen
# ignores the path by which cuDNN finds its own parts.
test-asan: $(VENV)/.built $(VENV)/.extra-test
	$(BIN)/pip install -q --no-build-isolation --no-deps --upgrade --target build/asan/site \
	  -Cbuild-dir=build/asan -Ccmake.define.TORCHPLAN_SANITIZE=ON .
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 LD_LIBRARY_PATH=$(SITE)/nvidia/cudnn/lib \
	  PYTHONPATH=build/asan/site:$(SITE) $(BIN)/python -S -m pytest -q -m native --capture=sys $(TESTS)

# Several threads on one program, each with threads of its own, under ThreadSanitizer.
test-tsan:
	cmake -S tests/native -B build/tsan -DTORCHPLAN_SANITIZE=thread
	cmake --build build/tsan --parallel 2 --target threads
	TSAN_OPTIONS=halt_on_error=1 build/tsan/threads

# The C++ package's tests under a sanitizer: address or thread. OpenMP is not built for the latter.
test-cpp-%: $(VENV)/.built $(VENV)/.extra-test
	TORCHPLAN_SANITIZE=$* $(if $(filter thread,$*),OMP_NUM_THREADS=1) ASAN_OPTIONS=detect_leaks=0 \
	  TSAN_OPTIONS="halt_on_error=1 ignore_noninstrumented_modules=1" \
	  LD_LIBRARY_PATH=$(SITE)/nvidia/cudnn/lib \
	  $(BIN)/pytest -q tests/compiling/test_libtorch.py $(TESTS)

# Damaged bundles and JSON, under AddressSanitizer. What the loader accepts is run too.
fuzz-loaders: $(VENV)/.built $(VENV)/.extra-test
	cmake -S tests/native -B build/fuzz -DTORCHPLAN_SANITIZE=address
	cmake --build build/fuzz --parallel 2 --target fuzz
	PYTHONPATH=tests $(BIN)/python tests/bundles.py build/fuzz
	build/fuzz/fuzz $(MINUTES) build/fuzz/*.bundle tests/released/*.json

# Random models, tuned and then changed at random, against stock.
MINUTES ?= 5
fuzz: $(VENV)/.built $(VENV)/.extra-test
	PYTHONPATH=tests $(BIN)/python tests/fuzzing.py $(MINUTES) $(SEED)

# NEON under QEMU (Debian: qemu-user and g++-aarch64-linux-gnu), and AVX-512's geometry on SSE2.
test-emulated:
	cmake -S tests/native -B build/neon -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_EXE_LINKER_FLAGS=-static
	cmake --build build/neon --parallel
	qemu-aarch64 build/neon/selftest
	cmake -S tests/native -B build/wide -DTORCHPLAN_WIDE=ON
	cmake --build build/wide --parallel
	build/wide/selftest

# The GPU targets need no network. They take torch, the build tools and the test tools from PYTHON's
# own environment, and the other dependencies from WHEELS, which gpu-wheels fills on any machine.
WHEELS ?= build/wheels
GPU_PYTHON_VERSION ?= 3.12
GPU_SITE := build/gpu/site
ON_GPU = PYTHONPATH="$(abspath $(GPU_SITE))$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -u
OFFLINE_INSTALL = $(PYTHON) -m pip install -q --no-index --no-deps --upgrade --target $(GPU_SITE)

gpu-wheels:
	rm -f $(WHEELS)/*.whl
	sed -n '/^dependencies/,/]$$/{p;/]$$/q}' pyproject.toml | grep -o '"[^"]*"' | grep -v '"torch[>=]' | \
	  xargs $(PYTHON) -m pip download -q -d $(WHEELS) --only-binary=:all: \
	  --python-version $(GPU_PYTHON_VERSION) --platform manylinux2014_x86_64 \
	  --platform manylinux_2_28_x86_64

has-gpu:
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("No CUDA device.")'

test-gpu: has-gpu $(GPU_SITE)/.built
	$(ON_GPU) -m pytest -q -m gpu --durations=10 $(TESTS)

bench-gpu: has-gpu $(GPU_SITE)/.built
	$(ON_GPU) benchmarks/gpu.py

$(GPU_SITE)/.built: pyproject.toml CMakeLists.txt $(shell find csrc -type f) $(shell find src -name '*.py')
	$(if $(wildcard $(WHEELS)/*.whl),$(OFFLINE_INSTALL) $(wildcard $(WHEELS)/*.whl))
	$(OFFLINE_INSTALL) --no-build-isolation -Cbuild-dir=build/gpu/cmake .
	touch $@

clean:
	rm -rf build $(VENV)/.kernels

INSTALL = PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip install -q --no-build-isolation --no-compile

$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) scikit-build-core nanobind cmake ninja
	touch $@

# The kernels need no torch, so `make -j2` compiles them while it is installed.
$(VENV)/.torch: $(VENV)/.tools
	$(INSTALL) $(TORCH)
	touch $@

$(VENV)/.kernels: $(VENV)/.tools pyproject.toml CMakeLists.txt $(shell find csrc -type f)
	$(INSTALL) --no-deps -e .
	touch $@

$(VENV)/.built: $(VENV)/.torch $(VENV)/.kernels
	$(INSTALL) -e .
	touch $@

$(VENV)/.extra-%: pyproject.toml | $(VENV)/.built
	$(INSTALL) -e '.[$*]'
	touch $@
