# All that a cluster of Kubernetes 1.30 or later needs, once its nodes have the package and are set up.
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
# If only some nodes have the package, label them, and add this. Give the DaemonSet that nodeSelector too.
#   scheduling: {nodeSelector: {cryptvmm: "true"}}
---
# With each node's own program, it serves the node's metrics, and taints the node while that is locked.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: cryptvmm, namespace: kube-system}
spec:
  selector:
    matchLabels: {app: cryptvmm}
  template:
    metadata:
      labels: {app: cryptvmm}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9477"
    spec:
      serviceAccountName: cryptvmm
      automountServiceAccountToken: false
      # It tells the VMs apart by their pids.
      hostPID: true
      terminationGracePeriodSeconds: 5
      tolerations: [{effect: NoSchedule, operator: Exists}]
      containers:
        - name: metrics
          image: busybox:1.37
          command: [chroot, /host, cryptvmm, metrics, --listen, "0.0.0.0:9477"]
          ports: [{name: metrics, containerPort: 9477}]
          resources:
            requests: {cpu: 10m, memory: 32Mi}
          securityContext: &confined
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [SYS_CHROOT, DAC_OVERRIDE]}
          volumeMounts: [{name: host, mountPath: /host, readOnly: true}]
        - name: taint
          image: busybox:1.37
          command: [chroot, /host, cryptvmm, taint-node, $(NODE), --account, /mnt]
          env: [{name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
          resources:
            requests: {cpu: 1m, memory: 16Mi}
          securityContext: *confined
          volumeMounts:
            - {name: host, mountPath: /host, readOnly: true}
            - {name: account, mountPath: /host/mnt, readOnly: true}
      volumes:
        - {name: host, hostPath: {path: /}}
        - name: account
          projected:
            sources:
              - serviceAccountToken: {path: token, expirationSeconds: 600}
              - configMap: {name: kube-root-ca.crt}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: cryptvmm, namespace: kube-system}
---
# A node may be seized, so its token changes nothing but that node's own taint.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: cryptvmm}
spec:
  matchConstraints:
    resourceRules: [{apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}]
  matchConditions:
    - name: ours
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:cryptvmm'
  validations:
    - message: this token is another node's
      expression: request.userInfo.extra[?'authentication.kubernetes.io/node-name'] == optional.of([object.metadata.name])
    - message: only the taint cryptvmm/locked may change
      expression: >-
        ['labels', 'annotations', 'ownerReferences', 'finalizers'].all(it, dyn(object.metadata)[?it] == dyn(oldObject.metadata)[?it])
        && [object, oldObject].all(node, dyn(node.spec).all(it, it == 'taints' || dyn(object.spec)[?it] == dyn(oldObject.spec)[?it]))
        && object.spec.?taints.orValue([]).filter(it, it.key != 'cryptvmm/locked' || it.effect != 'NoSchedule')
        == oldObject.spec.?taints.orValue([]).filter(it, it.key != 'cryptvmm/locked' || it.effect != 'NoSchedule')
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: cryptvmm}
spec: {policyName: cryptvmm, validationActions: [Deny]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: cryptvmm}
rules: [{apiGroups: [""], resources: [nodes], verbs: [get, patch]}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: cryptvmm}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cryptvmm}
subjects: [{kind: ServiceAccount, name: cryptvmm, namespace: kube-system}]
