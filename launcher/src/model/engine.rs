//! The container engines by name.

use super::scalar::choice;

choice!(/// A container engine.
EngineKind, "an engine", {
    Docker = "docker", Podman = "podman", PodmanRootless = "podman-rootless", Containerd = "containerd",
});
