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
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: | # the last one is the default
            3.10
            3.11
      - name: Make room for three installations of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run
        env:
          PIP_NO_CACHE_DIR: "1"
