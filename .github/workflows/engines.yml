# Tries the plug-in on the newest vLLM and SGLang, which CI's pins can't see.
name: Newest engines

on:
  schedule:
    - cron: "0 4 * * 1,4"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  plugin:
    runs-on: ubuntu-latest
    container: python:3.12-bookworm
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      # The checkout belongs to the runner's user, and the container runs as root.
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: tools/test_engines.sh
        env:
          ENGINES: vllm sglang
