# A wheel works with one Torch, so there is one for each version, in an artifact of that name.
name: Wheels

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.11", "2.12", "2.13", "2.14", "2.15", "2.16"]
        python: ["3.11", "3.12", "3.13"]
    runs-on: ubuntu-24.04
    # For nvcc. The wheels then need that system's glibc, 2.39, or a newer one.
    container: nvidia/cuda:13.0.2-devel-ubuntu24.04
    timeout-minutes: 60
    steps:
      - name: Install the compiler and the harness's headers
        run: |
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends ca-certificates g++ git libboost-dev libcli11-dev libfmt-dev

      - uses: actions/checkout@v6
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}

      - name: Build
        env:
          TORCH: ${{ matrix.torch }}
          CMAKE_BUILD_PARALLEL_LEVEL: 3
        run: |
          python -m pip install --no-cache-dir "torch==$TORCH.*" scikit-build-core cmake ninja
          python -m pip wheel --no-build-isolation --no-deps --wheel-dir dist .

      - name: Install it, and verify two families
        run: |
          python -m pip install --no-cache-dir "$(echo dist/*.whl)[harness]"
          cd "$RUNNER_TEMP"
          python -c 'import torch_assay; assert torch_assay.built_with_cuda()'
          assay verify sampling stats

      - uses: actions/upload-artifact@v6
        with:
          name: wheel-torch${{ matrix.torch }}-python${{ matrix.python }}
          path: dist/*.whl
          if-no-files-found: error
