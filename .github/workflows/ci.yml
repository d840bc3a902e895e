name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      PIP_NO_CACHE_DIR: "1" # PyTorch and nvcc nearly fill the runner's disk
    steps:
      - uses: actions/checkout@v4
      # The last one is `python3`, which runs the oldest JAX that we support.
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.12
            3.11
      - run: sudo apt-get update && sudo apt-get install --yes ccache g++-aarch64-linux-gnu qemu-user llvm-19
      - name: Install actionlint
        run: |
          go install github.com/rhysd/actionlint/cmd/actionlint@latest
          echo "$(go env GOPATH)/bin" >> "$GITHUB_PATH"
      - run: .ci/run

  arm:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, ubuntu-24.04-arm]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install --upgrade pip
      - run: JAXCONV_CUDA=OFF pip install . jax==0.10.2 --group test
      - run: python -m jaxconv check
      - run: python -m pytest --quiet -n auto
