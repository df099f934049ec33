name: Drift

on:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:
    inputs:
      build:
        description: A version of flashinfer-python, or --all
        default: latest

permissions:
  contents: read

jobs:
  drift:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # The probe needs no torch. The last two let pip read the 0.4.1 sdist, for --all.
      - run: pip install --no-deps . && pip install nox packaging pyyaml filelock "setuptools>=77" apache-tvm-ffi
      - run: nox -s drift -- "$BUILD"
        env:
          BUILD: ${{ inputs.build || 'latest' }}

  engines:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        engine: [vllm, sglang]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -e ".[dev]"
      - run: nox -s "newest_engine($ENGINE)"
        env:
          ENGINE: ${{ matrix.engine }}
