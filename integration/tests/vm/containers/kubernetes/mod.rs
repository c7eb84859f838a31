//! Kubernetes itself, through `kubectl`.

use integration::cluster::Cluster;
use integration::this_test;
use serde_json::{Value, json};

const SIDECAR: &str = "kubectl exec -i deploy/web -c sidecar --";
const DB: &str = "kubectl exec db-0 --";
const WAIT: &str = "kubectl wait --timeout=15m";
const WEB: &str = "pod -l app=web";

#[test]
#[ignore = "test-full"]
fn a_cluster_runs_its_usual_workloads() {
    Cluster::run(this_test(), 4096, |cluster| {
        cluster.on_node("mkdir /var/lib/claims/db");
        cluster.apply(include_str!("objects.yaml"));
        cluster.sh("kubectl rollout status --timeout=15m deploy/web statefulset/db");
        let token = cluster.sh(&format!("{DB} cat /token/token"));
        a_pod_is_one_vm_that_another_reaches(cluster);
        logs_cp_and_port_forward_work(cluster);
        the_probes_decide(cluster);
        each_container_has_its_own_figures(cluster);
        limits_hold(cluster);
        memory_sub_paths_and_last_words_are_as_under_runc(cluster);
        settings_are_renewed(cluster);
        a_locked_node_says_why_and_resumes(cluster);
        a_rolling_update_replaces_the_pod(cluster);
        cluster.until(&format!(
            "new=$({DB} cat /token/token); [ $new != {token} ]"
        ));
        a_claim_outlives_a_drain_as_ciphertext(cluster);
    });
}

fn address_of(cluster: &Cluster, pod: &str) -> String {
    cluster.sh(&format!("kubectl get {pod} -o jsonpath={{..status.podIP}}"))
}

fn page_from_another_pod(cluster: &Cluster) -> String {
    cluster.until(&format!("{DB} wget -qO- {}", address_of(cluster, WEB)))
}

fn node_metrics(cluster: &Cluster) -> String {
    let pod = "-n kube-system pod -l app=cryptvmm";
    cluster.sh(&format!("{WAIT} --for=condition=Ready {pod}"));
    cluster.on_node(&format!(
        "curl -fsS {}:9477/metrics",
        address_of(cluster, pod)
    ))
}

/// The values of the samples that have this name and these `words`.
fn samples(page: &str, name: &str, words: &str) -> Vec<f64> {
    let is_it = |line: &&str| line.split(['{', ' ']).next() == Some(name) && line.contains(words);
    let value = |line: &str| line.split(' ').nth(1).unwrap().parse().unwrap();
    page.lines().filter(is_it).map(value).collect()
}

fn a_pod_is_one_vm_that_another_reaches(cluster: &Cluster) {
    assert_eq!(page_from_another_pod(cluster), "one\n");
    assert_eq!(
        cluster.sh(&format!("{SIDECAR} wget -qO- 127.0.0.1")),
        "one\n"
    );
    let db = address_of(cluster, "pod/db-0");
    cluster.sh(&format!(
        "{DB} sh -c 'echo a secret row >/data/row; grep Seccomp:.2 /proc/self/status'"
    ));
    assert_eq!(
        cluster.sh(&format!("{SIDECAR} wget -qO- {db}/row")),
        "a secret row\n"
    );
    let page = node_metrics(cluster);
    assert_eq!(samples(&page, "cryptvmm_up", ""), [1.0; 2], "{page}");
    assert_eq!(samples(&page, "cryptvmm_host_locked", ""), [0.0]);
    assert!(samples(&page, "cryptvmm_clear_crypt", "db-0")[0] > 1000.0);
    cluster.on_node("grep kubepods /proc/$(cryptvmm status --json | jq .members[0].pid)/cgroup");
}

fn logs_cp_and_port_forward_work(cluster: &Cluster) {
    assert_eq!(
        cluster.sh("kubectl logs deploy/web -c sidecar"),
        "sidecar is up\n"
    );
    assert_eq!(
        cluster.sh(&format!(
            "echo typed | {SIDECAR} sh -c 'cat; echo >>/etc/hosts && exit 7' || echo $?"
        )),
        "typed\n7\n"
    );
    cluster.sh("pod=$(kubectl get pod -l app=web -o jsonpath={..metadata.name}); head -c 1M /dev/urandom >big
        kubectl cp big $pod:/srv/big -c sidecar; kubectl cp $pod:/srv/big back -c nginx; cmp big back");
    let _forward = cluster.start(
        "exec kubectl port-forward --address 127.0.0.1 deploy/web :80 :81",
        "forward.log",
    );
    let fetch = |port, path| {
        format!(
            "to=$(grep -e '-> {port}' forward.log | cut -d ' ' -f 3); [ $to ]; curl -fsS $to/{path}"
        )
    };
    cluster.until(&format!("{} | cmp - big", fetch(80, "big")));
    assert_eq!(cluster.until(&fetch(81, "colour")), "red");
    // What listens on loopback alone stays out of others' reach.
    cluster.on_node(&format!(
        "curl {}:81 || [ $? = 7 ]",
        address_of(cluster, WEB)
    ));
}

fn the_probes_decide(cluster: &Cluster) {
    let restarts = "jsonpath={..containerStatuses[*].restartCount}";
    assert_eq!(
        cluster.sh(&format!("kubectl get {WEB} -o '{restarts}'")),
        "0 0"
    );
    cluster.sh(&format!(
        "{SIDECAR} rm /srv/ready; {WAIT} --for=condition=Ready=false {WEB}
        {SIDECAR} mv /srv/alive /srv/ready"
    ));
    cluster.until(&format!("kubectl get {WEB} -o '{restarts}' | grep '0 1'"));
    cluster.sh(&format!("{WAIT} --for=condition=Ready {WEB}"));
}

/// These are what `kubectl top` shows, by way of the metrics server.
fn each_container_has_its_own_figures(cluster: &Cluster) {
    let script = "dd if=/dev/zero of=/dev/shm/held bs=1M count=20; head -1 /sys/fs/cgroup/cpu.stat";
    let used = cluster.sh(&format!("{SIDECAR} sh -c '{script}'"));
    let used: f64 = used
        .trim()
        .trim_start_matches("usage_usec ")
        .parse()
        .unwrap();
    let page = cluster.until(
        "curl -fsS --cacert all.crt --cert all.crt --key all.key https://127.0.0.1:$KUBELET/metrics/resource >figures
        grep -q 'container=.sidecar' figures; grep -q 'container=.nginx' figures; cat figures",
    );
    let of = |name, container| samples(&page, name, &format!("container=\"{container}\""))[0];
    let mib = |container| of("container_memory_working_set_bytes", container) / f64::from(1 << 20);
    assert!(
        (20.0..30.0).contains(&mib("sidecar")) && (0.1..15.0).contains(&mib("nginx")),
        "{page}"
    );
    assert!(
        of("container_cpu_usage_seconds_total", "sidecar") >= used / 1e6,
        "{page}"
    );
    let id = cluster.sh("kubectl get pod/db-0 -o jsonpath={..containerID} | cut -d / -f 3");
    let stats = cluster.on_node(&format!(
        "cryptvmm-oci --root /run/containerd/runc/k8s.io events --stats {id}"
    ));
    let stats: Value = serde_json::from_str(&stats).unwrap();
    assert_eq!(stats["data"]["memory"]["usage"]["limit"], 100 << 20);
}

/// With no `node`, the scheduler chooses.
fn pod(name: &str, node: Option<&str>, container: Value) -> String {
    let mut all = json!([container]);
    (all[0]["name"], all[0]["image"]) = (json!(name), json!("busybox:1.37"));
    let spec = json!({"runtimeClassName": "cryptvmm", "nodeName": node, "restartPolicy": "Never", "containers": all});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}).to_string()
}

fn limits_hold(cluster: &Cluster) {
    let limits = cluster.sh(&format!(
        "{DB} sh -c 'cd /sys/fs/cgroup; cat memory.max cpu.max'"
    ));
    assert_eq!(limits, "104857600\n90000 100000\n");
    let resources = json!({"limits": {"memory": "64Mi"}});
    cluster.apply(&pod(
        "greedy",
        None,
        json!({"command": ["tail", "/dev/zero"], "resources": resources}),
    ));
    let end = cluster.sh(&format!(
        "{WAIT} --for=jsonpath={{.status.phase}}=Failed pod/greedy >&2
        kubectl get pod/greedy -o jsonpath='{{..terminated.reason}} {{..terminated.exitCode}}'"
    ));
    assert_eq!(end, "OOMKilled 137");
}

fn memory_sub_paths_and_last_words_are_as_under_runc(cluster: &Cluster) {
    let under = |name: &str, class: &str| {
        let pod = include_str!("parts.yaml").replace("NAME", name);
        cluster.apply(&pod.replace("CLASS", class));
        cluster.until(&format!(
            "kubectl get pod/{name} -o jsonpath={{.status.phase}} | grep -e Succeeded -e Failed"
        ));
        let seen = cluster.sh(&format!(
            "kubectl logs {name} -c main; kubectl get pod/{name} -o jsonpath={{..terminated.message}}"
        ));
        cluster.sh(&format!("kubectl delete pod/{name} --timeout 15m"));
        seen
    };
    let ours = under("parts", "cryptvmm");
    assert!(ours.ends_with("last words\n"), "{ours}");
    assert_eq!(ours, under("plain-parts", "null"));
}

fn settings_are_renewed(cluster: &Cluster) {
    let read = format!("{SIDECAR} cat /settings/colour /secret/password");
    assert_eq!(cluster.sh(&read), "redfirst");
    cluster.sh(
        r#"kubectl patch configmap settings -p '{"data": {"colour": "blue"}}'
        kubectl patch secret password -p '{"stringData": {"password": "second"}}'"#,
    );
    cluster.until(&format!("sleep 5; {read} | grep bluesecond"));
}

fn a_locked_node_says_why_and_resumes(cluster: &Cluster) {
    let vms = || {
        cluster
            .on_node("cryptvmm status --json | jq '.members[] | select(.name | test(\"late\") | not) | .pid'")
    };
    cluster.until("kubectl get pod/greedy -o jsonpath='{..conditions[?(@.type==\"PodReadyToStartContainers\")].status}' | grep False");
    let before = vms();
    cluster.on_node("cryptvmm lock --timeout 10m");
    cluster.until("kubectl describe node/localhost | grep cryptvmm/locked:NoSchedule");
    for (name, node, why) in [
        ("late", None, "untolerated taint"),
        ("late-here", Some("localhost"), "this host is locked"),
    ] {
        cluster.apply(&pod(name, node, json!({"command": ["true"]})));
        cluster.until(&format!("kubectl describe pod/{name} | grep '{why}'"));
    }
    a_nodes_token_changes_nothing_else(cluster);
    cluster.sh(&format!("{WAIT} --for=condition=Ready=false {WEB}"));
    // The kubelet tries to end the database, whose probe fails.
    cluster.until("grep 'is locked, and to end it would lose' kubelet.log");
    let page = node_metrics(cluster);
    assert_eq!(samples(&page, "cryptvmm_host_locked", ""), [1.0]);
    assert_eq!(samples(&page, "cryptvmm_clear_resident", ""), [0.0; 2]);

    cluster.on_node("cryptvmm unlock --identity /run/key --timeout 10m");
    cluster.sh(&format!("{WAIT} --for=condition=Ready {WEB}; {WAIT} --for=jsonpath={{.status.phase}}=Succeeded pod/late pod/late-here"));
    assert_eq!(
        (vms(), page_from_another_pod(cluster)),
        (before, "one\n".into())
    );
}

fn a_nodes_token_changes_nothing_else(cluster: &Cluster) {
    let spec = json!({"taints": [{"key": "imaginary", "effect": "NoExecute"}]});
    let node =
        json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "other"}, "spec": spec});
    cluster.apply(&node.to_string());
    let token = cluster.sh("pod=$(kubectl get -n kube-system pod --field-selector spec.nodeName=localhost -o jsonpath={.items[0].metadata.name})
        kubectl create -n kube-system token cryptvmm --bound-object-kind Pod --bound-object-name $pod");
    let kubectl = format!(
        "KUBECONFIG=/dev/null kubectl -s https://127.0.0.1:$API --certificate-authority all.crt --token {}",
        token.trim()
    );
    for (change, why) in [
        (
            "taint node other cryptvmm/locked:NoSchedule",
            "another node",
        ),
        (
            "taint node localhost cryptvmm/locked:NoExecute",
            "only the taint",
        ),
        ("label node localhost trusted=yes", "only the taint"),
        ("cordon localhost", "only the taint"),
    ] {
        cluster.sh(&format!("{kubectl} {change} 2>&1 | grep '{why}'"));
    }
    cluster.sh("kubectl delete node other");
}

fn a_rolling_update_replaces_the_pod(cluster: &Cluster) {
    cluster.sh("kubectl set env deploy/web -c init PAGE=two; kubectl rollout status --timeout=15m deploy/web");
    cluster.until(&format!("[ $(kubectl get {WEB} -o name | wc -l) = 1 ]"));
    assert_eq!(page_from_another_pod(cluster), "two\n");
}

fn a_claim_outlives_a_drain_as_ciphertext(cluster: &Cluster) {
    cluster.sh("kubectl scale deploy/web --replicas 0
        kubectl drain localhost --force --ignore-daemonsets --delete-emptydir-data --timeout 15m");
    cluster.on_node("cryptvmm status | grep 'No VM'; ls /var/lib/claims/db/cryptvmm.luks");
    // The volume is huge, and mostly holes.
    let search =
        "cd /var/lib/claims; for it in *; do tar -cS $it | grep -ac 'secret row' || true; done";
    assert_eq!(cluster.on_node(search), "0\n1\n");
    let group = json!({"spec": {"template": {"spec": {"securityContext": {"fsGroup": 3000}}}}});
    cluster.sh(&format!(
        "kubectl patch statefulset/db -p '{group}'; kubectl delete pod/db-0 --ignore-not-found"
    ));
    cluster.until("kubectl get pod/db-0 -o jsonpath={..fsGroup} | grep 3000");
    cluster.sh("kubectl uncordon localhost");
    assert_eq!(
        cluster.until(&format!("{DB} cat /data/row")),
        "a secret row\n"
    );
    assert_eq!(
        cluster.sh(&format!("{DB} stat -c '%g %a' /data/row")),
        "3000 664\n"
    );
    // So a restart of the container changes no mode again.
    cluster.on_node("[ $(stat -c %a /var/lib/claims/db/cryptvmm.luks) = 600 ]");
}
