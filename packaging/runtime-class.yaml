# A pod with "runtimeClassName: cryptvmm" runs on a node that has packaging/containerd.toml, and the
# label below.
apiVersion: node.k8s.io/v1
kind: RuntimeClass
metadata:
  name: cryptvmm
handler: cryptvmm
overhead:
  podFixed:
    memory: 192Mi
scheduling:
  nodeSelector:
    cryptvmm: "true"
