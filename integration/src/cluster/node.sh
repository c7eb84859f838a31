#!/bin/sh
# Makes the lab a node that has yet to hear of cryptvmm.
set -eu
ip address add "$INSIDE/24" dev eth0
ip link set eth0 up
ip route add default via "$OUTSIDE"
# In the place of kube-proxy, for the API server's Service.
iptables -t nat -A PREROUTING -d 10.78.0.1 -p tcp -j DNAT --to-destination "$OUTSIDE:$API"
iptables -t nat -A POSTROUTING -o eth0 -j MASQUERADE
mount --make-rshared /
mkdir -p /mnt
for folder in /var/lib/kubelet /var/lib/claims /var/log; do
    mkdir -p $folder
    mount -t tmpfs tmpfs $folder
done
ln -s "$PROGRAMS/kubelet" /usr/bin/kubelet

cat >/etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "pause:1"
disable_apparmor = true
enable_unprivileged_ports = true
cni.bin_dir = "/usr/lib/cni"
registry.mirrors."docker.io".endpoint = ["http://$OUTSIDE:$REGISTRY"]
# The lab's root is no mount that a container could leave.
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = { NoPivotRoot = true }
END
rm -f /etc/cni/net.d/*
cat >/etc/cni/net.d/10-pods.conflist <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp",
  "ipam": {"type": "host-local", "subnet": "10.77.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
cat >/etc/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
port: $KUBELET
authentication: {x509: {clientCAFile: $PWD/all.crt}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
tlsCertFile: $PWD/all.crt
tlsPrivateKeyFile: $PWD/all.key
cgroupDriver: cgroupfs
runtimeRequestTimeout: 15m
makeIPTablesUtilChains: false
localStorageCapacityIsolation: false
evictionHard: {memory.available: 1Mi}
crashLoopBackOff: {maxContainerRestartPeriod: 20s}
featureGates: {KubeletCrashLoopBackOffMax: true}
END
