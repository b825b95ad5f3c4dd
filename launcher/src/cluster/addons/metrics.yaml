apiVersion: v1
kind: Namespace
metadata: {name: slipway-metrics}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: metrics-server, namespace: slipway-metrics}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: slipway-metrics}
rules:
  - {apiGroups: [""], resources: [nodes/metrics], verbs: [get]}
  - {apiGroups: [""], resources: [nodes, pods], verbs: [get, list, watch]}
  # The API server delegates its clients' authentication and authorization.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [extension-apiserver-authentication], verbs: [get, list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: slipway-metrics}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: slipway-metrics}
subjects: [{kind: ServiceAccount, name: metrics-server, namespace: slipway-metrics}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: slipway-metrics-reader
  labels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}
rules: [{apiGroups: [metrics.k8s.io], resources: [nodes, pods], verbs: [get, list, watch]}]
---
apiVersion: v1
kind: Service
metadata: {name: metrics-server, namespace: slipway-metrics}
spec:
  selector: {app.kubernetes.io/name: metrics-server}
  ports: [{port: 443, targetPort: 10250}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: metrics-server, namespace: slipway-metrics}
spec:
  selector: {matchLabels: {app.kubernetes.io/name: metrics-server}}
  template:
    metadata: {labels: {app.kubernetes.io/name: metrics-server}}
    spec:
      serviceAccountName: metrics-server
      tolerations: [{key: node-role.kubernetes.io/control-plane, effect: NoSchedule}]
      securityContext: {runAsUser: 1000}
      volumes: [{name: certificates, emptyDir: {}}]
      containers:
        - name: metrics-server
          image: "IMAGE"
          args:
            - --cert-dir=/certificates
            - --secure-port=10250
            - --metric-resolution=15s
            - --kubelet-preferred-address-types=InternalIP
            # kind's kubelets have self-signed certificates.
            - --kubelet-insecure-tls
          volumeMounts: [{name: certificates, mountPath: /certificates}]
          readinessProbe: {httpGet: {path: /readyz, port: 10250, scheme: HTTPS}, periodSeconds: 2, timeoutSeconds: 5}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
