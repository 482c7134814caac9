name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: mamba-org/setup-micromamba@v2
      - name: Install llama.cpp, which the GGUF tests compare with
        run: |
          micromamba create -y -p "$RUNNER_TEMP/llama" -c conda-forge 'llama.cpp=*=cpu*'
          echo "$RUNNER_TEMP/llama/bin" >> "$GITHUB_PATH"
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install torch without its gigabytes of CUDA libraries
        run: |
          python -m venv .venv
          .venv/bin/pip install --constraint constraints.txt --no-deps \
            --index-url https://download.pytorch.org/whl/cpu torch
      - run: .ci/run
