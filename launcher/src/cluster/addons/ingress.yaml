apiVersion: v1
kind: Namespace
metadata: {name: slipway-ingress}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: traefik, namespace: slipway-ingress}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: slipway-ingress}
rules:
  - apiGroups: ["", discovery.k8s.io, networking.k8s.io]
    resources: [configmaps, endpointslices, ingressclasses, ingresses, namespaces, nodes, pods, secrets, services]
    verbs: [get, list, watch]
  - apiGroups: [gateway.networking.k8s.io]
    resources: ["*"]
    verbs: [get, list, watch]
  - apiGroups: [gateway.networking.k8s.io, networking.k8s.io]
    resources: ["*/status"]
    verbs: [update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: slipway-ingress}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: slipway-ingress}
subjects: [{kind: ServiceAccount, name: traefik, namespace: slipway-ingress}]
---
apiVersion: networking.k8s.io/v1
kind: IngressClass
metadata:
  name: slipway
  annotations: {ingressclass.kubernetes.io/is-default-class: "true"}
spec: {controller: traefik.io/ingress-controller}
---
apiVersion: v1
kind: Service
metadata: {name: traefik, namespace: slipway-ingress}
spec:
  selector: {app.kubernetes.io/name: traefik}
  ports: [{name: web, port: 80}, {name: websecure, port: 443}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: traefik, namespace: slipway-ingress}
spec:
  selector: {matchLabels: {app.kubernetes.io/name: traefik}}
  template:
    metadata: {labels: {app.kubernetes.io/name: traefik}}
    spec:
      serviceAccountName: traefik
      tolerations: [{key: node-role.kubernetes.io/control-plane, effect: NoSchedule}]
      securityContext:
        runAsUser: 65532
        sysctls: [{name: net.ipv4.ip_unprivileged_port_start, value: "0"}]
      containers:
        - name: traefik
          image: "IMAGE"
          args:
            - --global.checknewversion=false
            - --ping
            - --entrypoints.web.address=:80
            # The host's proxy says which scheme the browser has used.
            - --entrypoints.web.forwardedheaders.insecure
            - --entrypoints.websecure.address=:443
            - --entrypoints.websecure.http.tls
            - --providers.kubernetesingress.ingressendpoint.hostname=localhost
            # GATEWAY PROVIDER
          readinessProbe: {httpGet: {path: /ping, port: 8080}, periodSeconds: 2, timeoutSeconds: 5}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            readOnlyRootFilesystem: true
