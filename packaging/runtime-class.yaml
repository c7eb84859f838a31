# All that a cluster needs, once its nodes have the package and are set up.
# A pod then says "runtimeClassName: cryptvmm".
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: cryptvmm
handler: cryptvmm
overhead:
  podFixed:
    # The guest's kernel, the largest Clear, and the processes on the host.
    memory: 256Mi
# If only some nodes have the package, label them, and add this:
#   scheduling: {nodeSelector: {cryptvmm: "true"}}
---
# Serves each node's metrics, with the node's own program.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: cryptvmm-metrics
  namespace: kube-system
spec:
  selector:
    matchLabels: {app: cryptvmm-metrics}
  template:
    metadata:
      labels: {app: cryptvmm-metrics}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9477"
    spec:
      automountServiceAccountToken: false
      # It tells the VMs apart by their pids.
      hostPID: true
      terminationGracePeriodSeconds: 5
      containers:
        - name: metrics
          image: busybox:1.37
          command: [chroot, /host, cryptvmm, metrics, --listen, "0.0.0.0:9477"]
          ports: [{name: metrics, containerPort: 9477}]
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [SYS_CHROOT, DAC_OVERRIDE]}
          volumeMounts: [{name: host, mountPath: /host, readOnly: true}]
      volumes: [{name: host, hostPath: {path: /}}]
