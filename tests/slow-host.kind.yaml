# One node, with the time limits that would expire under emulation raised.
kind: Cluster
apiVersion: kind.x-k8s.io/v1alpha4
kubeadmConfigPatches:
  - |
    kind: ClusterConfiguration
    apiServer:
      timeoutForControlPlane: 30m
    controllerManager:
      extraArgs: {leader-elect: "false", node-monitor-grace-period: 10m}
    scheduler:
      extraArgs: {leader-elect: "false"}
  - |
    kind: KubeletConfiguration
    runtimeRequestTimeout: 20m
