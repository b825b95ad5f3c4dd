# Slipway's settings. Every key is optional.
# Write a size as 4, 4G, 4GB or 4 GiB. All units are powers of two, and a bare number is GiB.

# The number of CPUs, from 1 to 64. The default is the host's CPU count, up to 4.
#cpus: 4

# The guest's memory, from 512MiB to the host's memory.
# The default is half the host's memory, at least 1GiB and at most 4GiB.
# The guest takes memory only as it uses it, and returns the memory that it frees.
#memory: 1GiB

# The size of the sparse data disk, which holds images, containers and volumes. It can grow, but not
# shrink.
#disk: 100GiB

# The virtualization backend: auto, kvm, vz or qemu. auto uses vz on a Mac, and kvm on Linux with
# hardware virtualization. Otherwise it uses qemu, which emulates the CPU.
#backend: auto

# How many times slower the guest's clock runs, from 1 to 32. A slower clock keeps timeouts from
# expiring in an emulated guest. It applies only to the qemu backend on x86-64. auto uses 1 without
# a cluster, and 4 or more with one.
#clock_slowdown: auto

# On Apple silicon, whether amd64 images run under Rosetta, if it is installed. Otherwise they run
# under QEMU, which is slower.
#rosetta: true

# On a Mac, whether a sync in the guest also flushes the drive's write cache. With false, a sync is
# many times faster, but a power loss can damage the machine's disk. Sandboxes never flush the
# cache.
#full_sync: true

# The guest's kernel. `debian` is Debian's cloud kernel. `generic` is Debian's kernel with all
# drivers, such as PPP and vcan. On Linux, you can also give the directory of a custom kernel.
#kernel: debian

# The container engine: docker, podman, podman-rootless or containerd.
#engine: docker

# For containerd: tar archives of programs that replace the pinned nerdctl, BuildKit and crictl.
#containerd_tools:
#  - url: https://example.com/nerdctl.tar.gz
#    sha256: 22857b373edea479a4534ba62cae1c77f2af38f0aac4c91c1c68cf09e29d6f9e

# Images to pull, or archives to load, into the engine. Each sandbox of `run` starts with them.
#load: [busybox]

# Keys of Docker's daemon.json.
#docker:
#  features: {buildkit: true}

# Your home directory is shared with the guest at the same path. These entries add or restrict
# shares: :ro is read-only, and :off is not shared. For example, ["~:off", ~/code] shares only
# ~/code. With :any-owner, your files appear to be owned by the user who accesses them.
# Containers can also mount from /tmp and $TMPDIR, unless ~ is :ro or :off.
#mounts: [/tmp:ro, ~/.ssh:off]

# Environment variables for the engine, SSH sessions and provision scripts. The host's proxy
# variables are added automatically.
#env:
#  TZ: Europe/Lisbon

# Scripts that `up` runs once per boot, after the engine is ready. `system` scripts run as root, and
# `user` scripts run as the guest's user.
#provision:
#  - mode: system
#    script: sysctl vm.swappiness=10

# Whether the host's SSH agent is forwarded to SSH sessions. Containers can mount $SSH_AUTH_SOCK
# unless you set this to false.
#forward_agent: false

# Port forwarding. With `published`, the LAN can reach the ports that you publish with -p.
# With `open`, it can also reach every port that a program in the guest listens on.
# With `loopback`, only the host can reach the ports. With `none`, no port is forwarded.
#ports: published

# Whether http://NAME.slipway.localhost reaches a container or a Service. A number sets the port,
# which is otherwise 7780 for the default profile. Slipway also uses ports 80 and 443 if it can.
#names: true

# How long a machine stays awake with no running container and no client, such as 5m. The next
# client wakes it. With clusters_sleep, the machine also sleeps while clusters run, which pauses
# their pods.
#idle_sleep: false
#clusters_sleep: false

# Additional destinations that a sandbox may reach. `host` is the host's loopback, and `host:PORT`
# is one port on it. `lan` is every private address. `link-local` is the range where cloud metadata
# services serve credentials. A name or a network allows only that destination.
# A sandbox reads this key from a project's file or from -f, but not from the profile's file.
#sandbox_allows: ["host:3128", 10.1.0.0/16, git.corp.example]

# A sandbox's egress allowlist: the only public destinations that it may reach. Without this key, it
# may reach any public destination.
#allow: [crates.io, "*.npmjs.org:443", 203.0.113.0/24]

# Additional `allow` entries for the run that prepares a sandbox's snapshot.
#allow_preparing: ["*.docker.io", "*.docker.com"]

# Host environment variables that a sandbox can send to these servers in an HTTP header. The sandbox
# never sees their values.
#secrets:
#  GITHUB_TOKEN: {hosts: [api.github.com]}

# Directories in a sandbox whose contents persist between runs.
#cache: [/var/cache/build]

# CA certificates, in PEM or DER, that Slipway's downloads, the engine and the nodes trust.
# CA certificates that an administrator has added to the host are always trusted.
#ca_certificates: [office-ca.pem]

# DNS servers to use. By default, names are resolved by the host's resolver.
#dns: [192.0.2.53]

# Custom DNS names for containers and pods. Each maps to an IP address or to another name.
#dns_hosts:
#  api.test: host.docker.internal

# Whether the engine and containers on the host network can reach the host's servers at 127.0.0.1.
# This is always off in a sandbox.
#host_loopback: true

# A Kubernetes cluster, created by kind. `kubernetes: true` uses the defaults.
#kubernetes:
#  enabled: true
#  # The default is the newest version that this release of Slipway knows.
#  version: "1.34"
#  # A kind configuration file. Paths are relative to this file.
#  kind_config: kind.yaml
#  # The default is kind's published image. `assembled` builds one locally, with no registry.
#  node_image: assembled
#  # For `assembled`: Kubernetes binaries of that version, to use instead of conda-forge's.
#  binaries: kubernetes/server/bin
#  # Images or archives to load into the nodes.
#  load: [busybox]
#  # Whether pods use the engine's images in preference to a registry's.
#  engine_images: true
#  # Whether the nodes pull each layer once, through a cache that outlives the cluster.
#  image_cache: true
#  # Installs Traefik, for Ingress and the Gateway API. ingress_image replaces the pinned image.
#  ingress: true
#  ingress_image: traefik:v3.7.1
#  # Installs metrics-server, for `kubectl top` and autoscalers. metrics_image replaces the pinned image.
#  metrics: true
#  metrics_image: registry.k8s.io/metrics-server/metrics-server:v0.8.0

# Additional clusters, by name. Each takes the same keys as `kubernetes`.
#clusters:
#  older:
#    version: "1.33"

# A local registry that the host, the engine and the nodes all reach at localhost:5001. A number
# sets another port.
#registry: true

# Registry mirrors, which the engine and the nodes try before the registry itself.
#registry_mirrors:
#  docker.io: [https://mirror.example.com]

# Package mirrors. Every package is verified against a locked hash.
#mirrors:
#  debian: http://deb.debian.org/debian
#  # The default is the `debian` URL with -security appended.
#  debian_security: http://deb.debian.org/debian-security
#  debian_snapshot: http://snapshot.debian.org/archive/debian
#  conda_forge: https://conda.anaconda.org/conda-forge
