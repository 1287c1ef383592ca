name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  # The parts of `make test`, side by side.
  make:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        targets:
          - unit-jax integration-jax
          - unit-tensorflow integration-tensorflow
          - unit-torch integration-torch
          - lint docs default-flags hub oldest
          - package
          - cards demo
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make -j2 --keep-going --output-sync ${{ matrix.targets }}
        env:
          ALL_RULES: "1"

  versions:
    name: ${{ matrix.versions.end }} ${{ matrix.backend }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        backend: [jax, tensorflow, torch]
        versions:
          - end: oldest
            python: "3.12"
            # Triton 3.6's interpreter fails on the newest NumPy.
            keras: keras==3.13.2 numpy==2.0.2
            jax: jax==0.7.2
            tensorflow: tensorflow-cpu==2.20.0
            torch: torch==2.11.0
          - end: newest
            python: "3.13"
            keras: keras
            jax: jax
            tensorflow: tensorflow-cpu
            torch: torch
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.versions.python }}
      - run: >-
          pip install . scipy pytest pytest-timeout
          ${{ matrix.versions.keras }} ${{ matrix.versions[matrix.backend] }}
      - run: make versions BACKENDS=${{ matrix.backend }}
