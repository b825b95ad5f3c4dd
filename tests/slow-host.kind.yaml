# The time limits that would expire under emulation are raised, and there is less to do when idle.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
kubeadmConfigPatches:
  - |
    kind: ClusterConfiguration
    apiServer:
      timeoutForControlPlane: 30m
      extraArgs: {watch-cache: "false", enable-priority-and-fairness: "false"}
    etcd:
      local:
        extraArgs: {heartbeat-interval: "1000", election-timeout: "10000"}
    controllerManager:
      extraArgs: {leader-elect: "false", node-monitor-grace-period: 10m}
    scheduler:
      extraArgs: {leader-elect: "false"}
  - |
    kind: InitConfiguration
    # Only the assembled node image has this directory.
    patches: {directory: /kind/patient-probes}
    nodeRegistration:
      kubeletExtraArgs: {housekeeping-interval: 2m}
  - |
    kind: JoinConfiguration
    patches: {directory: /kind/patient-probes}
    discovery: {timeout: 30m}
    nodeRegistration:
      kubeletExtraArgs: {housekeeping-interval: 2m}
  - |
    kind: KubeletConfiguration
    runtimeRequestTimeout: 20m
