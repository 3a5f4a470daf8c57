name: Test

on: [push, pull_request]

permissions:
  contents: read

env:
  UV_PYTHON: "3.15"

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v10.3.2
      - run: uv sync --all-extras
      - run: uv run pytest

  check:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v10.3.2
      - run: uv sync --all-extras --group check
      - run: uv run ruff check
      - run: uv run ruff format --check
      - run: uv run mypy --platform linux
      - run: uv run mypy --platform darwin
      - run: uv run mypy --platform win32
