# .ci/run covers Linux. This runs the tests on macOS and Windows, through Metal and DX12 too.
name: platforms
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
        include:
          - { os: macos-latest, backend: metal }
          - { os: windows-latest, backend: dx12 }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    env:
      WGPU_BACKEND: ${{ matrix.backend }}
    steps:
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - run: rustup update stable --no-self-update
      - run: cargo test --locked
      - run: cargo run --locked -- check --device wgpu --no-speed
      # The tests that are left out need Python.
      - run: cargo test --locked --tests -- --ignored wgpu --skip cases --skip transformers
