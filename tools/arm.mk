# Builds for Arm on an x86 Linux. It needs micromamba, and Debian's g++-aarch64-linux-gnu, qemu-user
# and llvm-19.

ARM := $(CURDIR)/build/arm
ARM_PYTHON := $(ARM)/python/bin/python-under-qemu
ARM_PIP := .venv/bin/pip $(INSTALL) --upgrade --target $(ARM)/python/lib/python3.11/site-packages \
           --python-version 3.11 --only-binary=:all: \
           $(foreach each,2014 _2_27 _2_28,--platform manylinux$(each)_aarch64) --platform linux_aarch64
ARM_TESTS ?= tests/cpu/test_operations.py tests/rewrite/test_zero_points.py \
             tests/rewrite/test_training.py

.PHONY: test-arm test-arm-kernels test-macos

test-arm: test-arm-kernels build/arm/installed
	$(ARM_PYTHON) -m jaxconv check --timeout 3600
	XLA_FLAGS="$(QUICK_XLA)" $(ARM_PYTHON) $(PYTEST) $(ARM_TESTS)

# The first processor has neither kind of dot product, and the second has both.
test-arm-kernels: export PATH := $(CURDIR)/.venv/bin:$(PATH)
test-arm-kernels: .venv/installed
	cmake -S tests/native -B build/arm/native -G Ninja -DCMAKE_BUILD_TYPE=Release -DJAXCONV_WERROR=ON \
	  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
	  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
	cmake --build build/arm/native
	for each in cortex-a72 max; do \
	  qemu-aarch64 -cpu $$each -L /usr/aarch64-linux-gnu build/arm/native/exact_cases || exit; done
	python -m pytest --quiet --require=arm_build tests/cpu/test_register_tiles.py -k neon

# The script names itself as the interpreter, so that the processes it starts are emulated too.
build/arm/requirements: .venv/requirements
	micromamba create --yes --quiet --platform linux-aarch64 --prefix $(ARM)/python -c conda-forge python=3.11
	printf '#!/bin/sh\nexec qemu-aarch64 -cpu max,sve=off,pauth=off -L %s -0 "$$0" %s "$$@"\n' \
	  /usr/aarch64-linux-gnu $(ARM)/python/bin/python3.11 > $(ARM_PYTHON)
	chmod +x $(ARM_PYTHON)
	JAXCONV_CUDA=OFF .venv/bin/python tools/build_requirements.py | grep -v '^cmake\|^ninja' > $(@D)/build.txt
	$(ARM_PIP) -r $(@D)/build.txt --group test
	.venv/bin/python -m compileall -qq -j0 $(ARM)/python/lib/python3.11 || true
	touch $@

build/arm/installed: export PATH := $(CURDIR)/.venv/bin:$(PATH)
build/arm/installed: build/arm/requirements $(SOURCES)
	JAXCONV_CUDA=OFF CXX=aarch64-linux-gnu-g++ $(ARM_PYTHON) -m pip wheel --quiet --no-build-isolation \
	  --no-deps --wheel-dir $(@D) -Cbuild-dir=$(@D)/wheel -Ccmake.define.CMAKE_SYSTEM_NAME=Linux \
	  -Ccmake.define.CMAKE_SYSTEM_PROCESSOR=aarch64 .
	$(ARM_PIP) --no-deps $(@D)/*.whl
	touch $@

# Zig carries clang, libc++ and macOS's headers. Nothing can run the result here.
test-macos: export CMAKE_CXX_COMPILER_LAUNCHER :=
test-macos: export PATH := $(CURDIR)/.venv/bin:$(PATH)
test-macos: .venv/requirements
	test -d build/macos/zig || pip $(INSTALL) --target build/macos/zig --group zig
	cmake -S . -B build/macos/cpu -G Ninja -DCMAKE_BUILD_TYPE=Release -DJAXCONV_WERROR=ON \
	  -DCMAKE_SYSTEM_NAME=Darwin -DCMAKE_SYSTEM_PROCESSOR=arm64 \
	  -DCMAKE_CXX_COMPILER="$(CURDIR)/tools/compile_for_macos" \
	  -DCMAKE_AR="$$(command -v llvm-ar-19)" -DCMAKE_RANLIB="$$(command -v llvm-ranlib-19)" \
	  -DPython_EXECUTABLE="$(CURDIR)/.venv/bin/python" \
	  -Dnanobind_DIR="$$(python -m nanobind --cmake_dir)"
	cmake --build build/macos/cpu --target cpu
	llvm-nm-19 --undefined-only build/macos/cpu/cpu*.so > build/macos/undefined.txt
	! grep jaxconv build/macos/undefined.txt
