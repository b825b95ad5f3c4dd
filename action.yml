name: Set up Slipway
description: Installs Slipway, lets it use KVM where the runner has that, and caches its images.

inputs:
  flags:
    description: Flags of `slipway up` that choose the images, such as `--engine podman`.
    default: ""

runs:
  using: composite
  steps:
    - id: source
      shell: bash
      run: |
        key=$(cd "$GITHUB_ACTION_PATH" && find . -type f ! -path './.git/*' ! -path './target/*' -print0 |
          sort -z | xargs -0 shasum -a 256 | shasum -a 256)
        echo "key=${key%% *}" >>"$GITHUB_OUTPUT"
        echo "$HOME/.slipway-action/bin" >>"$GITHUB_PATH"
        echo "SLIPWAY_CACHE=$HOME/.slipway-action/cache" >>"$GITHUB_ENV"
    - uses: actions/cache@v4
      with:
        path: |
          ~/.slipway-action/bin
          ~/.slipway-action/cache/images
        key: slipway-${{ runner.os }}-${{ runner.arch }}-${{ steps.source.outputs.key }}-${{ inputs.flags }}-${{ hashFiles('slipway.yaml', 'slipway.lock') }}
    - shell: bash
      env:
        FLAGS: ${{ inputs.flags }}
      run: |
        if ! command -v slipway >/dev/null; then
          rustup toolchain install stable --profile minimal
          cargo +stable install --locked --path "$GITHUB_ACTION_PATH/launcher" --root ~/.slipway-action
        fi
        if [ -e /dev/kvm ]; then
          sudo chmod 666 /dev/kvm
        elif [ "$RUNNER_OS" = Linux ]; then
          sudo apt-get update
          sudo apt-get install --yes ipxe-qemu "qemu-system-$([ "$RUNNER_ARCH" = ARM64 ] && echo arm || echo x86)"
        fi
        read -ra flags <<<"$FLAGS"
        slipway image build "${flags[@]}"
