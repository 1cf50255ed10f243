name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      # Some tests use bedtools as their oracle. .ci/run installs it only as root.
      - run: sudo apt-get update && sudo apt-get install -y bedtools
      - run: bash .ci/run
