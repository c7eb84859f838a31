//! What an idle pod costs its node: 20 of them under Kubernetes, in the lab, beside as many under runc.

use std::thread::sleep;
use std::time::{Duration, Instant};

use benches::{Samples, Table};
use integration::cluster::Cluster;
use serde_json::{Value, json};

const PODS: usize = 20;
/// Clear has shrunk by then, and its idle pages are sealed.
const SETTLING: Duration = Duration::from_secs(90);
const WATCHED: Duration = Duration::from_secs(60);

fn main() {
    let own = std::env::current_exe().expect("own path");
    Cluster::run(vec![own.into()], 6144, |cluster| {
        let method =
            format!("{PODS} pods with an idle nginx, each one's share, in the lab: EMULATED");
        let columns = [
            "Runtime",
            "The node's memory, MiB",
            "In the pod's cgroup, MiB",
            "CPU, % of a core",
            "To start, s",
        ];
        let mut table = Table::new("density", &method, &columns);
        cluster.sh("kubectl rollout status -n kube-system daemonset/cryptvmm");
        for (name, class) in [("runc", Value::Null), ("cryptvmm", json!("cryptvmm"))] {
            let cells = measure(cluster, name, &class)
                .map(|it| Samples::from_iter([it / PODS as f64]).into());
            table.row([&[name.into()][..], &cells].concat());
        }
    });
}

fn measure(cluster: &Cluster, name: &str, class: &Value) -> [f64; 4] {
    let number = |script: &str| {
        cluster
            .on_node(script)
            .trim()
            .parse::<f64>()
            .expect("a number")
    };
    let available = || number("awk '/^MemAvailable/ {print $2 / 1024}' /proc/meminfo");
    let of_pods = |file, line| {
        number(&format!(
            "cat /sys/fs/cgroup/kubepods/besteffort/pod*/{file} | awk '/{line}/ {{n += $NF}} END {{printf \"%.0f\", n}}'"
        ))
    };
    let (before, start) = (available(), Instant::now());
    // The lab has one slow core, so they start in turn.
    for index in 0..PODS {
        let spec =
            json!({"spec": {"runtimeClassName": class, "terminationGracePeriodSeconds": 60}});
        cluster.sh(&format!(
            "kubectl run {name}-{index} --image nginx:1 --overrides '{spec}'
            kubectl wait --for=condition=Ready --timeout 15m pod/{name}-{index}"
        ));
    }
    let to_start = start.elapsed().as_secs_f64();
    sleep(SETTLING);
    let (used, start) = (of_pods("cpu.stat", "usage_usec"), Instant::now());
    sleep(WATCHED);
    let share = (of_pods("cpu.stat", "usage_usec") - used) / 1e4 / start.elapsed().as_secs_f64();
    let figures = [
        before - available(),
        of_pods("memory.current", ".") / f64::from(1 << 20),
        share,
        to_start,
    ];
    if class.is_null() {
        cluster.sh("kubectl delete pods --all");
    }
    figures
}
