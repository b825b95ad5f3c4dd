name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - {runner: ubuntu-24.04, target: x86_64-unknown-linux-musl, qemu: qemu-system-x86, images: amd64}
          - {runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-musl, qemu: qemu-system-arm, images: arm64}
          - {runner: macos-15-intel, target: x86_64-apple-darwin}
          - {runner: macos-15, target: aarch64-apple-darwin}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v5
      - name: Check that the tag is the version
        run: grep -Fx "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - run: rustup update stable && rustup default stable && rustup target add "$TARGET"
      - if: matrix.qemu
        env:
          QEMU: ${{ matrix.qemu }}
        run: |
          sudo apt-get update
          sudo apt-get install --yes musl-tools ipxe-qemu "$QEMU"
          echo "CC_${TARGET//-/_}=musl-gcc" >>"$GITHUB_ENV"
          [ ! -e /dev/kvm ] || sudo chmod 666 /dev/kvm
      - run: packaging/archive "$TARGET"
      # They serve Macs too.
      - name: Build the images
        if: matrix.images
        env:
          ARCHITECTURE: ${{ matrix.images }}
        run: |
          echo 'containerd_tools: []' >slipway.yaml
          for engine in docker podman containerd; do
            "target/$TARGET/release/slipway" image export --engine "$engine" \
              "dist/slipway-${GITHUB_REF_NAME#v}-$engine-$ARCHITECTURE.tar.zst"
          done
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: dist/*

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          path: dist
          merge-multiple: true
      - run: packaging/recipes "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
      - run: gh release create "$GITHUB_REF_NAME" --generate-notes dist/*
        env:
          GH_TOKEN: ${{ github.token }}
