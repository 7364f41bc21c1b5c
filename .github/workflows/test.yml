name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    container:
      # Debian 12, whose packages .ci/run installs, with Node.js for the reference MCP servers.
      image: node:22-bookworm
      # bubblewrap and the tests' own Slurm create namespaces. --init reaps the processes that tests orphan.
      options: --privileged --init --shm-size 2g
    env:
      # The project cannot ship the real logs. Their tests and the GPU's skip; a missing program fails.
      NEXTSTATE_TEST_DATA: none
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - name: Install micromamba, which installs llama.cpp
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install Python
        run: apt-get update -qq && apt-get install -y -qq --no-install-recommends python3-dev python3-venv
      - name: Own the checkout, so that a test can install from it with git
        run: chown -R root:root .
      - name: Install the programs, lint and test
        run: .ci/run
