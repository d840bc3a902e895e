PYTHON ?= python3
# JAX 0.11 and later need Python 3.12. Only `test-newest` cannot do without one.
NEWER_PYTHON ?= $(firstword $(foreach each,$(addprefix python3.,12 13 14 15),$(shell $(each) -c '' 2>/dev/null && echo $(each))) $(PYTHON))
PYTEST_ARGS ?=

CXX_FILES := $(shell find cpp tests -name '*.h' -o -name '*.cc' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')
SOURCES := $(CXX_FILES) $(shell find jaxconv -name '*.py' -o -name '*.csv') \
           $(wildcard CMakeLists.txt cmake/* cpp/*/*/*.inc cpp/*/CMakeLists.txt cpp/*/*.cmake) \
           tests/emulator/CMakeLists.txt tests/emulator/emulator_backend.py
HAS_GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 ^GPU)
WITH_CUDA := $(or $(JAXCONV_CUDA),$(if $(filter Linux,$(shell uname)),ON,OFF))
PYTEST := -m pytest -n auto --maxprocesses 8 $(PYTEST_ARGS)
# Compiling XLA's own loops takes most of the tests' time. These flags cut it to a quarter, on the
# JAX that .venv pins. `test-newest` runs without them.
QUICK_XLA := --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1 \
             --xla_backend_optimization_level=0
QUICK_ASAN := detect_leaks=0:malloc_context_size=0:quarantine_size_mb=4
IF_CUDA = $(if $(filter ON,$(WITH_CUDA)),$(1))
REQUIRE := --require=emulator $(call IF_CUDA,--require=cuda_build --require=cuda_tools --require=described_card)
# Most of what pip installs is never imported, so Python compiles what is, once.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := install --quiet --no-compile

# With ccache, the wheel reuses the objects of the development build.
export CMAKE_CXX_COMPILER_LAUNCHER ?= $(shell command -v ccache)
export CCACHE_BASEDIR ?= $(CURDIR)

.PHONY: demo resnet decode bench count test test-long test-sanitized test-newest test-wheel test-packaging \
        lint lint-workflows format docs wheel gpu-check clean

demo: .venv-demo/installed
	.venv-demo/bin/python examples/denoise.py

resnet: .venv/installed
	.venv/bin/python examples/resnet.py $(PHOTO)

decode: .venv/installed
	.venv/bin/python examples/decode.py

bench: .venv/installed
	.venv/bin/python -m jaxconv bench --chart docs/speedups.svg
	.venv/bin/python -m jaxconv bench models --chart docs/models.svg
	for each in benchmarks/*.py; do .venv/bin/python $$each || exit; done

# For example: make count MODELS="resnet18 training"
count: .venv/installed build/described-card/installed
	PYTHONPATH=build/described-card .venv/bin/python -m jaxconv count $(MODELS)

test: .venv/installed $(call IF_CUDA,build/described-card/installed)
	XLA_FLAGS="$(QUICK_XLA)" .venv/bin/python $(PYTEST) $(REQUIRE)

test-long: .venv/installed build/sanitized/built
	XLA_FLAGS="$(QUICK_XLA)" .venv/bin/python $(PYTEST) $(REQUIRE) --require=sanitized_emulator -m long

# The long property run, on CPU kernels built with AddressSanitizer and UBSan. New memory is NaN.
test-sanitized: export PATH := $(CURDIR)/.venv/bin:$(PATH)
test-sanitized: .venv/installed build/sanitized/built
	cmake --build build/sanitized --target cpu
	PYTHONPATH=build/sanitized/site XLA_FLAGS="$(QUICK_XLA)" \
	  LD_PRELOAD="$$(c++ -print-file-name=libasan.so) $$(c++ -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS="$(QUICK_ASAN):malloc_fill_byte=255:max_malloc_fill_size=100000000" \
	  python $(PYTEST) --capture=sys -m 'long and on_cpu' tests/kernels/test_properties.py

# The kernels are the same under every JAX, so their own tests are not run again. Nor are the planted
# faults, which test the tester and take minutes without QUICK_XLA.
NEWEST_PYTEST := $(PYTEST) $(addprefix --ignore=tests/,cpu cuda kernels runtime/test_concurrency.py) \
  --deselect=tests/random_programs/test_random_programs.py::test_the_quick_run_finds_a_planted_fault
NNX_TESTS = $(filter-out tests/kernels/%,$(shell grep -rlw nnx tests --include='test_*.py'))
test-newest: .venv-newest/installed
	.venv-newest/bin/python $(NEWEST_PYTEST) $(addprefix --ignore=,$(NNX_TESTS))
	PYTHONPATH=$(CURDIR)/.venv-newest/for-nnx .venv-newest/bin/python $(NEWEST_PYTEST) $(NNX_TESTS)

test-wheel: build/dist/built
	$(call audit_abi,build/dist)
	$(if $(filter Linux,$(shell uname)),build/packaging/bin/auditwheel show build/dist/*.whl)
	$(NEWER_PYTHON) tools/check_install.py build/dist/*.whl

wheel: export PATH := $(CURDIR)/build/packaging/bin:$(PATH)
wheel: build/packaging/requirements
	rm -rf build/wheel
	pip $(INSTALL) patchelf
	python -m build --wheel --outdir build/wheel
	$(call audit_abi,build/wheel)
	auditwheel repair --wheel-dir dist build/wheel/*.whl

# The URL installs the last commit.
test-packaging: wheel build/dist/built
	$(NEWER_PYTHON) tools/check_install.py dist/*.whl
	$(PYTHON) tools/check_install.py build/dist/*.tar.gz "git+file://$(CURDIR)"

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo --cache-dir build/import-linter
	.venv/bin/clang-format --dry-run --Werror $(CXX_FILES)
	.venv/bin/python tools/clang_tidy.py build/dev

# Needs actionlint, which conda-forge has.
lint-workflows:
	actionlint .github/workflows/*.yml

docs: .venv/requirements
	.venv/bin/pip $(INSTALL) --group docs
	PATH="$(CURDIR)/.venv/bin:$$PATH" NO_MKDOCS_2_WARNING=1 mkdocs build

format: .venv/requirements
	.venv/bin/ruff format .
	.venv/bin/clang-format -i $(CXX_FILES)

# For example: make gpu-check STAGES="tests bench" RESULTS=h100.json
gpu-check:
	$(PYTHON) tools/gpu_check.py $(STAGES) $(if $(RESULTS),--results $(RESULTS))

include tools/arm.mk

clean:
	rm -rf build dist .venv .venv-demo .venv-newest

# Makes the target's folder a virtual environment, with a pip that knows dependency groups.
define new_environment
	$(1) -m venv $(@D)
	$(@D)/bin/pip $(INSTALL) 'pip>=25.1'
endef

# A wheel for Python 3.11 does not claim the stable ABI.
audit_abi = find $(1) -maxdepth 1 -name '*-abi3-*.whl' -exec build/packaging/bin/abi3audit --strict {} +

.venv-demo/requirements: pyproject.toml
	$(call new_environment,$(PYTHON))
	$(@D)/bin/pip $(INSTALL) --group demo $(if $(HAS_GPU),'jax[cuda13]')
	touch $@

.venv-demo/installed: .venv-demo/requirements $(SOURCES)
	JAXCONV_CUDA=$(if $(HAS_GPU),ON,OFF) $(@D)/bin/pip install .
	touch $@

# The oldest JAX that we support, since the build pins its jaxlib.
.venv/requirements: pyproject.toml
	$(call new_environment,$(PYTHON))
	$(@D)/bin/pip $(INSTALL) scikit-build-core
	JAXCONV_CUDA=$(WITH_CUDA) $(@D)/bin/python tools/build_requirements.py > $(@D)/build.txt
	$(@D)/bin/pip $(INSTALL) -r $(@D)/build.txt cmake ninja --group test --group lint \
	  $(if $(HAS_GPU),'jax[cuda13]')
	$(call IF_CUDA,$(@D)/bin/pip $(INSTALL) --no-deps --group cuda-tools)
	touch $@

# The tests read the machine code of several cards, whichever one is here.
.venv/installed: .venv/requirements $(SOURCES)
	PATH="$(CURDIR)/$(@D)/bin:$$PATH" JAXCONV_CUDA=$(WITH_CUDA) JAXCONV_EMULATOR=ON \
	  CUDAARCHS="75-real;80-real;90" $(@D)/bin/pip install --no-build-isolation --no-deps -Cbuild-dir=build/dev -Cinstall.strip=false .
	touch $@

# XLA's compiler for GPUs. In .venv, it would complain to every process that finds no card.
build/described-card/installed: .venv/requirements
	rm -rf $(@D)
	.venv/bin/pip $(INSTALL) --no-deps --target $(@D) --group described-card
	touch $@

# Only the emulator is built this way. Ahead of the installed one on the path, it takes its place.
build/sanitized/built: export PATH := $(CURDIR)/.venv/bin:$(PATH)
build/sanitized/built: .venv/requirements $(CXX_FILES)
	cmake -S . -B $(@D) -G Ninja -DJAXCONV_CUDA=OFF -DJAXCONV_EMULATOR=ON -DJAXCONV_SANITIZE=ON \
	  -DPython_EXECUTABLE="$(CURDIR)/.venv/bin/python" \
	  -Dnanobind_DIR="$$(.venv/bin/python -m nanobind --cmake_dir)" \
	  -DCMAKE_LIBRARY_OUTPUT_DIRECTORY="$(CURDIR)/$(@D)/site/_jaxconv"
	cmake --build $(@D) --target emulator
	touch $@

build/packaging/requirements: pyproject.toml
	$(call new_environment,$(NEWER_PYTHON))
	$(@D)/bin/pip $(INSTALL) --group audit
	touch $@

# The wheel is built from the sdist, so it shows that the sdist is whole.
build/dist/built: build/packaging/requirements $(SOURCES)
	rm -rf $(@D)
	JAXCONV_CUDA=OFF $(<D)/bin/python -m build --sdist --outdir $(@D)
	mkdir $(@D)/source && tar -xf $(@D)/*.tar.gz -C $(@D)/source --strip-components=1
	JAXCONV_CUDA=OFF $(<D)/bin/python -m build --wheel --outdir $(@D) -Cbuild-dir=build/dev $(@D)/source
	touch $@

.venv-newest/installed: build/dist/built
	$(NEWER_PYTHON) -c 'import sys; sys.version_info >= (3, 12) or sys.exit("set NEWER_PYTHON to Python 3.12 or newer")'
	$(call new_environment,$(NEWER_PYTHON))
	$(@D)/bin/pip $(INSTALL) --group newest build/dist/*.whl
	$(@D)/bin/pip $(INSTALL) --force-reinstall --no-deps build/dist/*.whl
	$(@D)/bin/pip $(INSTALL) --upgrade --no-deps --target $(@D)/for-nnx --group newest-for-nnx
	touch $@
