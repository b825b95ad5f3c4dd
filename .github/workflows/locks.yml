name: Refresh the locks

on:
  schedule:
    - cron: "17 5 * * 1,4"
  workflow_dispatch:

permissions:
  contents: write
  pull-requests: write

jobs:
  refresh:
    runs-on: ubuntu-24.04
    # For Debian's present keyring.
    container: rust:1-trixie
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - run: apt-get update && apt-get install --yes --no-install-recommends gpgv gh
      - run: >-
          cargo run --locked --package slipway-images --bin slipway-lock
          images/recipes/packages.toml tests/fixtures/packages.toml tests/fixtures/oldest-qemu.toml tests/fixtures/stack.toml tests/fixtures/hosts.toml
          tests/fixtures/suites.toml tests/fixtures/file-servers.toml tests/fixtures/file-suites.toml
      - name: Propose the change, if a package has changed
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          git config --global --add safe.directory "$PWD"
          git diff | grep -q '^[-+]path = ' || exit 0
          git switch --create refresh-locks
          git -c user.name='github-actions[bot]' -c user.email='github-actions[bot]@users.noreply.github.com' \
            commit --all --message "Refresh the locked packages"
          git push --force origin refresh-locks
          [ -n "$(gh pr list --head refresh-locks --json number --jq '.[].number')" ] || gh pr create --head refresh-locks --fill
