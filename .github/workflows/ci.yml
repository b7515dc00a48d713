name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  # A push gets the stages and samples of its turn. These two get them all.
  schedule:
    - cron: "0 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 150
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      # The checkout belongs to the runner's user, and the container runs as root.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run ${{ contains('schedule workflow_dispatch', github.event_name) && 'all' || '' }}

  # Tries the plug-in on the newest vLLM and SGLang, which the pins of `checks` can't see.
  newest-engines:
    if: contains('schedule workflow_dispatch', github.event_name)
    runs-on: ubuntu-latest
    container: python:3.12-bookworm
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: ENGINES="vllm sglang" tools/test_engines.sh

  bundle:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        backend: [cpu, cuda, rocm]
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the GPU toolchains
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - uses: cachix/install-nix-action@v31
      - uses: cachix/cachix-action@v16
        with:
          name: huggingface
      - run: nix build --print-build-logs --max-jobs 1 ".#$OUTPUT.${{ matrix.backend }}"
        env:
          # A whole bundle takes hours, so any other push builds one variant.
          OUTPUT: ${{ github.ref_type == 'tag' && 'backendBundle' || 'backendCi' }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.backend }}
          path: result/
