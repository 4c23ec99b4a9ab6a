name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
    inputs:
      target:
        description: The make target that runs the tests.
        type: string
        required: true

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: ${{ inputs.target == 'test-full' && 180 || 60 }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: actions/setup-node@v6
        with:
          node-version: "26"
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run "$TARGET"
        env:
          TARGET: ${{ inputs.target || 'test' }}
