name: macOS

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
        # GitHub's Apple silicon runners are virtual machines that cannot run a guest. Its Intel ones can.
        runner: [macos-15, macos-15-intel]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - run: rustup update stable && rustup default stable
      - run: cargo clippy --locked --package slipway --package slipway-vz --all-targets -- -D warnings
      - name: Run the tests, and the end-to-end suite if a guest can run here
        run: |
          status=0
          cargo xtask macos || status=$?
          if [ "$status" = 77 ]; then
            echo "::warning::Skipped the end-to-end suite: this runner cannot virtualize."
          else
            exit "$status"
          fi
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: log-${{ matrix.runner }}
          path: target/macos.log
