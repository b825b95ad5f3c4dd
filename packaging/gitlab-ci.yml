# An example for .gitlab-ci.yml. It needs no privileged runner and no Docker in Docker. Without
# `devices = ["/dev/kvm"]` in the runner's configuration, QEMU emulates the machine, slowly.
test:
  image: debian:trixie
  variables:
    # Set SLIPWAY_ARCHIVE to the URL of a release's archive, and SLIPWAY_SHA256 to its hash.
    SLIPWAY_CACHE: $CI_PROJECT_DIR/.slipway-cache
  cache:
    key: slipway-$SLIPWAY_SHA256
    paths: [.slipway-cache/images]
  before_script:
    - apt-get update && apt-get install --yes --no-install-recommends ca-certificates curl docker-cli kubectl make qemu-system-x86
    - curl --fail --location --output /tmp/slipway.tar.gz "$SLIPWAY_ARCHIVE"
    - echo "$SLIPWAY_SHA256  /tmp/slipway.tar.gz" | sha256sum --check
    - tar -xf /tmp/slipway.tar.gz -C /usr/local/bin --strip-components 1 --wildcards '*/slipway'
  script:
    - slipway run --kubernetes --timeout 30m --logs logs -- make test
  artifacts:
    when: on_failure
    paths: [logs]
