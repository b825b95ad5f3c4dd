# Slipway's settings. Every key may be left out.
# Sizes may be written 4, 4G, 4GB or 4 GiB: all are powers of two, and a bare number is GiB.

# From 1 to 64. The default is the host's number, up to 4.
#cpus: 4

# From 512MiB to the host's memory. The default is half of that, from 1GiB to 4GiB.
# The guest takes memory only as it uses it, and gives back what it frees.
#memory: 1GiB

# The data disk, for images, containers and volumes. It is sparse. It can grow, but not shrink.
#disk: 100GiB

# auto, kvm, vz or qemu. auto takes vz on a Mac, kvm on Linux with hardware virtualization, and else emulates.
#backend: auto

# On the qemu backend on x86-64, how many times slower the guest's clock runs, from 1 to 32, so that
# time limits in the guest suit its speed. auto takes 1 without a cluster, and 4 or more with one.
#clock_slowdown: auto

# On Apple silicon, whether Rosetta runs amd64 images if it is installed. Otherwise QEMU does, more slowly.
#rosetta: true

# On a Mac, whether a sync in the guest also empties the drive's own cache. Without that a sync is many
# times faster, but a loss of the Mac's power can damage the machine's disk. Sandboxes never do it.
#full_sync: true

# Debian's kernel for clouds; `generic` for its kernel with all drivers, such as PPP and vcan; or, on Linux, the
# directory of a kernel of your own.
#kernel: debian

# docker, podman, podman-rootless or containerd.
#engine: docker

# For containerd: tar archives of programs, in place of the pinned nerdctl, BuildKit and crictl.
#containerd_tools:
#  - url: https://example.com/nerdctl.tar.gz
#    sha256: 22857b373edea479a4534ba62cae1c77f2af38f0aac4c91c1c68cf09e29d6f9e

# Images to pull, or archives to load, into the engine. Each sandbox of `run` starts with them.
#load: [busybox]

# Keys of Docker's daemon.json.
#docker:
#  features: {buildkit: true}

# The home directory is shared, at the same path. These add to that, or narrow it: :ro is read-only,
# and :off is not shared. So ["~:off", ~/code] shares only ~/code. With :any-owner, your files there
# belong to whoever looks. Containers can mount from /tmp and $TMPDIR too, unless ~ is :ro or :off.
#mounts: [/tmp:ro, ~/.ssh:off]

# Variables for the engine, SSH sessions and provision scripts. The host's proxy variables are added.
#env:
#  TZ: Europe/Lisbon

# Scripts that `up` runs once in each boot, when the engine answers. `system` runs as root, and
# `user` as the guest's user.
#provision:
#  - mode: system
#    script: sysctl vm.swappiness=10

# Whether SSH sessions get the host's SSH agent. A container can mount $SSH_AUTH_SOCK unless you write false here.
#forward_agent: false

# Which ports the LAN reaches: those that are `published` with -p, with `open` also all that programs
# of the guest listen on, and with `loopback` none. `none` does not forward them to the host at all.
#ports: published

# Whether http://NAME.slipway.localhost reaches a container or a Service. A number is the port for
# that, which is otherwise 7780 for the default profile. Ports 80 and 443 are taken too if they can be.
#names: true

# How long a machine with no running container and no client stays awake, such as 5m. The next
# client wakes it. With clusters_sleep it also sleeps while clusters run, and their pods stand still.
#idle_sleep: false
#clusters_sleep: false

# What a sandbox may also reach: `host` is the host's loopback, `host:PORT` one port of it, `lan` every
# private address, and `link-local` where clouds serve their credentials. A name or a network opens only that.
# A sandbox takes this key from a project's file or from -f, and not from the profile's file.
#sandbox_allows: ["host:3128", 10.1.0.0/16, git.corp.example]

# The only public places that a sandbox reaches. Without this key it reaches all.
#allow: [crates.io, "*.npmjs.org:443", 203.0.113.0/24]

# Further ones, for the run that prepares its snapshot.
#allow_preparing: ["*.docker.io", "*.docker.com"]

# Variables of the host that a sandbox can send to these servers, in a header, and never sees.
#secrets:
#  GITHUB_TOKEN: {hosts: [api.github.com]}

# Directories of a sandbox's guest whose contents last from one run to the next.
#cache: [/var/cache/build]

# Certificate authorities, in PEM or DER, for Slipway's downloads, the engine and the nodes to trust.
# Those that the host's administrator has added are trusted anyway.
#ca_certificates: [office-ca.pem]

# Name servers to ask. The default is to resolve names as the host does.
#dns: [192.0.2.53]

# Names of your own for containers and pods, each with an address or with the name that it stands for.
#dns_hosts:
#  api.test: host.docker.internal

# Whether the engine, and a container on the host network, reach the host's servers at 127.0.0.1. Never in a sandbox.
#host_loopback: true

# A cluster, made by kind. `kubernetes: true` takes the defaults.
#kubernetes:
#  enabled: true
#  # The default is the newest that this Slipway knows.
#  version: "1.34"
#  # kind's own configuration. Paths are relative to this file.
#  kind_config: kind.yaml
#  # The default is kind's published image. `assembled` builds one here, and needs no registry.
#  node_image: assembled
#  # For `assembled`: Kubernetes binaries of that version, in place of conda-forge's.
#  binaries: kubernetes/server/bin
#  # Images or archives to load into the nodes.
#  load: [busybox]
#  # Whether pods get the engine's images before those of a registry.
#  engine_images: true
#  # Whether the nodes pull each layer once, through a cache that outlasts the cluster.
#  image_cache: true
#  # Installs Traefik, for Ingress and the Gateway API, from this image in place of the pinned one.
#  ingress: true
#  ingress_image: traefik:v3.7.1

# Further clusters by name, each with the keys of `kubernetes`.
#clusters:
#  older:
#    version: "1.33"

# A registry that the host, the engine and the nodes all know as localhost:5001, or at this port.
#registry: true

# Where the engine and the nodes try first for a registry's images.
#registry_mirrors:
#  docker.io: [https://mirror.example.com]

# Where packages come from. Each is checked against a locked hash.
#mirrors:
#  debian: http://deb.debian.org/debian
#  # The default is `debian` with -security at its end.
#  debian_security: http://deb.debian.org/debian-security
#  debian_snapshot: http://snapshot.debian.org/archive/debian
#  conda_forge: https://conda.anaconda.org/conda-forge
