# kind fills in the subnet when it finds these words: would you kindly template this file
# Each node's pod-network service reads this, so the network exists only where kind applies it.
apiVersion: v1
kind: ConfigMap
metadata: {name: slipway-pod-network, namespace: kube-system}
data: {podSubnet: "{{ .PodSubnet }}"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: slipway-pod-network}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [slipway-pod-network], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: slipway-pod-network}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: slipway-pod-network}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}
