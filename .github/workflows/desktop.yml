# .ci/run covers Linux. This builds and tests on the two other systems, with whatever adapter their runners have.
name: desktop

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: rustup update stable
      - run: cargo test --workspace --locked
      - run: cargo run --locked --bin tilewright -- check --device cpu
      - run: cargo run --locked --bin tilewright -- check --device wgpu
      # The other ignored tests of wgpu need Python.
      - run: cargo test --workspace --locked --tests -- --ignored wgpu --skip transformers --skip _cases_
