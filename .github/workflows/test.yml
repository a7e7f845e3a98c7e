name: test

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
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        debian: ["12", "13"]
    container:
      image: debian:${{ matrix.debian }}
      # Labs make network namespaces and cgroups, and leave orphans for an init to reap.
      options: --privileged --init --cgroupns=host
    steps:
      - name: Install git and make
        run: apt-get update && apt-get install -y --no-install-recommends ca-certificates git make
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: make test
