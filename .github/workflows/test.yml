name: test

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    # The soft-RoCE guest boots Debian's kernel.
    container:
      image: rust:1-bookworm
      # The tests create namespaces, and pin memory through io_uring.
      options: --privileged
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: ci/test
