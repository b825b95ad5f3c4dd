#!/bin/bash
# Makes a directory for each claim that the scheduler gives to this node, and removes it afterwards.
set -euo pipefail
export KUBECONFIG=/etc/kubernetes/kubelet.conf
provisioner=slipway.local/volumes

# No pod runs before there is a pod network, and asking earlier would only slow the cluster's start.
until compgen -G '/etc/cni/net.d/*.conf*' >/dev/null; do sleep 3; done

provide() {
    local uid=$1 namespace=$2 claim=$3 size=$4 modes=$5 class=$6 answer
    install -d -m 0777 "/var/lib/volumes/pvc-$uid"
    answer=$(kubectl create --validate=false -f - 2>&1 <<END
apiVersion: v1
kind: PersistentVolume
metadata:
  name: pvc-$uid
  labels: {slipway.local/node: "$HOSTNAME"}
  annotations: {pv.kubernetes.io/provisioned-by: $provisioner}
spec:
  capacity: {storage: "$size"}
  accessModes: $modes
  storageClassName: "$class"
  persistentVolumeReclaimPolicy: Delete
  claimRef: {namespace: "$namespace", name: "$claim", uid: "$uid"}
  local: {path: /var/lib/volumes/pvc-$uid}
  nodeAffinity:
    required:
      nodeSelectorTerms:
        - matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: ["$HOSTNAME"]}]
END
    ) || [[ $answer == *AlreadyExists* ]] || { echo "$answer" >&2 && false; }
}

follow_claims() {
    local note='.metadata.annotations.volume\.kubernetes\.io' fields
    kubectl get persistentvolumeclaims --all-namespaces --watch -o "jsonpath={.status.phase};\
{$note/storage-provisioner};{$note/selected-node};{.metadata.uid};{.metadata.namespace};\
{.metadata.name};{.spec.resources.requests.storage};{.spec.accessModes};{.spec.storageClassName}{'\n'}" |
        while IFS=';' read -ra fields; do
            [[ ${fields[*]:0:3} != "Pending $provisioner $HOSTNAME" ]] || provide "${fields[@]:3}" || kill $$
        done
}

follow_volumes() {
    kubectl get persistentvolumes -l "slipway.local/node=$HOSTNAME" --watch \
        -o "jsonpath={.metadata.name} {.status.phase} {.spec.persistentVolumeReclaimPolicy}{'\n'}" |
        while read -r name state; do
            [[ $state == "Released Delete" && -d /var/lib/volumes/$name ]] || continue
            kubectl delete persistentvolume "$name" --wait=false --ignore-not-found || kill $$
            rm -rf "/var/lib/volumes/${name:?}"
        done
}

follow_claims &
follow_volumes &
# When either ends, systemd starts both again.
wait -n
