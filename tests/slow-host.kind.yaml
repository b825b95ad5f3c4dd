# For a guest of the emulated host, whose clock is not slowed.
# The time limits that would expire are raised, and there is less to do when idle.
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
  - |
    kind: KubeletConfiguration
    runtimeRequestTimeout: 20m
kubeadmConfigPatchesJSON6902:
  # A further control plane has two minutes to start its etcd. Only v1beta4 can raise that, and kind
  # writes v1beta3 for this Kubernetes, in which the kubelet's arguments are a map and not a list.
  - group: kubeadm.k8s.io
    version: v1beta3
    kind: JoinConfiguration
    patch: |
      - {op: replace, path: /apiVersion, value: kubeadm.k8s.io/v1beta4}
      - op: add
        path: /timeouts
        value: {discovery: 30m, etcdAPICall: 30m, kubeletHealthCheck: 30m, kubernetesAPICall: 30m, tlsBootstrap: 30m}
      - op: add
        path: /list
        value: [{name: node-ip}, {name: provider-id}, {name: node-labels}, {name: housekeeping-interval, value: 2m}]
      - {op: move, from: /nodeRegistration/kubeletExtraArgs/node-ip, path: /list/0/value}
      - {op: move, from: /nodeRegistration/kubeletExtraArgs/provider-id, path: /list/1/value}
      - {op: move, from: /nodeRegistration/kubeletExtraArgs/node-labels, path: /list/2/value}
      - {op: move, from: /list, path: /nodeRegistration/kubeletExtraArgs}
