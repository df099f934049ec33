name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  sessions:
    runs-on: ubuntu-latest
    outputs:
      list: ${{ steps.read.outputs.list }}
    steps:
      - uses: actions/checkout@v4
      - id: read
        name: Read matrix.yaml
        run: |
          list=$(yq -o=json matrix.yaml | jq -c '["lint", "unit", "package", "oldest_triton"]
            + [.builds[] | "matrix(\(.version))"]
            + [.builds[] | select(.launcher) | "launcher(\(.version))"]
            + [.engines[] | "some_engines(\(.name)-\(.version)+\((.ci // [])[]))"]')
          echo "list=$list" >> "$GITHUB_OUTPUT"

  nox:
    needs: sessions
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        session: ${{ fromJSON(needs.sessions.outputs.list) }}
    name: ${{ matrix.session }}
    # The launcher level needs nvcc.
    container: ${{ startsWith(matrix.session, 'launcher') && 'nvidia/cuda:13.0.1-devel-ubuntu24.04' || '' }}
    env:
      FI_COMPAT_RIG_CACHE: /tmp/rig
      SESSION: ${{ matrix.session }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - uses: actions/cache@v4
        with:
          path: /tmp/rig
          key: rig-${{ matrix.session }}-${{ hashFiles('matrix.yaml', 'tests/rig/native/*', 'tests/engines/requirements/*') }}
      - run: pip install -e ".[dev]"
      - run: nox -s "$SESSION"
