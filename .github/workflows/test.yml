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

  # Debian has no BMv2, so the job above tests only the embedded switch.
  ptf-on-bmv2:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    container:
      image: p4lang/behavioral-model:latest
      options: --privileged --init
    env:
      DEBIAN_FRONTEND: noninteractive
      SWITCH: bmv2 # fails, instead of falling back, if the image lacks simple_switch_grpc
    steps:
      - name: Install what the suite needs
        run: >-
          apt-get update && apt-get install -y --no-install-recommends
          ca-certificates ethtool git iproute2 python3-venv util-linux
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: python3 -m venv .venv && .venv/bin/pip install --editable '.[test]'
      - run: .venv/bin/pytest tests/ptf
