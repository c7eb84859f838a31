#!/bin/sh
# The cluster's parts outside the lab. The argument names one.
set -eu

# One certificate stands for every server and client, and signs the tokens.
prepare() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -keyout all.key -out all.crt \
        -subj /O=system:masters/CN=test -addext basicConstraints=CA:FALSE \
        -addext "subjectAltName=IP:127.0.0.1,IP:10.78.0.1,IP:$OUTSIDE,DNS:localhost"
    for side in outside:127.0.0.1 "inside:$OUTSIDE"; do
        cat >"${side%:*}.conf" <<END
{"apiVersion": "v1", "kind": "Config", "current-context": "test",
 "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
 "clusters": [{"name": "test", "cluster": {"server": "https://${side#*:}:$API", "certificate-authority": "all.crt"}}],
 "users": [{"name": "test", "user": {"client-certificate": "all.crt", "client-key": "all.key"}}]}
END
    done
    cat >registry.yaml <<END
version: 0.1
storage: {filesystem: {rootdirectory: $PWD/images}}
http: {addr: "127.0.0.1:$REGISTRY"}
END
}

# Uploads the file $2 to the repository $1, and prints its descriptor, with the media type $3.
blob() {
    digest=sha256:$(sha256sum <"$2" | cut -c-64)
    place=$(curl -fsS -X POST -w '%header{location}' "$1/blobs/uploads/")
    curl -fsS -T "$2" -H 'content-type: application/octet-stream' "$place&digest=$digest"
    printf '{"mediaType": "application/vnd.oci.image.%s", "digest": "%s", "size": %s}' "$3" "$digest" "$(wc -c <"$2")"
}

# Pushes the root file system $1 as the image $2 with the tag $3 and the command $4.
image() {
    to=http://127.0.0.1:$REGISTRY/v2/library/$2
    tar -C "$IMAGES/$1" --owner=0 --group=0 -cf layer.tar .
    printf '{"architecture": "amd64", "os": "linux", "config": {"Cmd": %s, "Env": ["PATH=/usr/local/bin:/usr/bin:/bin"]}, "rootfs": {"type": "layers", "diff_ids": ["sha256:%s"]}}' \
        "$4" "$(sha256sum <layer.tar | cut -c-64)" >image.json
    config=$(blob "$to" image.json config.v1+json)
    layer=$(blob "$to" layer.tar layer.v1.tar)
    curl -fsS -X PUT -H 'content-type: application/vnd.oci.image.manifest.v1+json' "$to/manifests/$3" \
        -d "{\"schemaVersion\": 2, \"config\": $config, \"layers\": [$layer]}"
}

case $1 in
prepare) prepare ;;
push)
    image busybox pause 1 '["sleep", "9999999"]'
    image busybox busybox 1.37 '["sh"]'
    image nginx nginx 1 '["nginx"]'
    ;;
registry) exec docker-registry serve registry.yaml ;;
etcd)
    exec etcd --data-dir etcd --listen-peer-urls "http://127.0.0.1:$PEERS" \
        --listen-client-urls "http://127.0.0.1:$ETCD" --advertise-client-urls "http://127.0.0.1:$ETCD"
    ;;
api)
    exec kube-apiserver --etcd-servers "http://127.0.0.1:$ETCD" --bind-address 127.0.0.1 --secure-port "$API" \
        --advertise-address "$OUTSIDE" --endpoint-reconciler-type none --service-cluster-ip-range 10.78.0.0/24 \
        --tls-cert-file all.crt --tls-private-key-file all.key --client-ca-file all.crt --authorization-mode RBAC \
        --service-account-key-file all.crt --service-account-signing-key-file all.key --service-account-issuer https://test \
        --kubelet-client-certificate all.crt --kubelet-client-key all.key --kubelet-preferred-address-types Hostname \
        --kubelet-timeout 120s
    ;;
scheduler) exec kube-scheduler --kubeconfig outside.conf --secure-port 0 --leader-elect=false ;;
controllers)
    until kubectl get --raw /readyz; do sleep 1; done
    exec kube-controller-manager --kubeconfig outside.conf --secure-port 0 --leader-elect=false \
        --root-ca-file all.crt --node-monitor-grace-period 15m --flex-volume-plugin-dir "$PWD/plugins"
    ;;
esac
