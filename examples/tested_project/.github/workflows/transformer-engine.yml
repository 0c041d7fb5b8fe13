name: transformer-engine

on: [push, pull_request]

permissions:
  contents: read

env:
  # A copy of te-compat in this repository. A wheel or a git URL works too.
  TE_COMPAT: ./vendor/te-compat

jobs:
  releases:
    runs-on: ubuntu-latest
    outputs:
      releases: ${{ steps.list.outputs.releases }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install --no-deps "$TE_COMPAT" packaging
      - id: list
        shell: python
        run: |
          import json, os
          from te_compat import testing
          with open(os.environ["GITHUB_OUTPUT"], "a") as output:
              print(f"releases={json.dumps(testing.RELEASES)}", file=output)

  test:
    needs: releases
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        # Or list them yourself, in quotes: YAML reads a bare 2.10 as 2.1.
        release: ${{ fromJSON(needs.releases.outputs.releases) }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install --no-deps "$TE_COMPAT" && pip install nox uv
      - run: nox -s "te(${{ matrix.release }})"
