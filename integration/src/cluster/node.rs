//! The lab's side of the cluster: containerd, the kubelet, and a shell for the other side.

use std::io::Write;
use std::net::TcpStream;
use std::process::Command;

use lab::Ports;

use crate::containers::{install_engines, set_up_host};
use crate::sh;

pub(super) fn serve() {
    install_engines();
    sh(include_str!("node.sh"));
    set_up_host();
    // Their logs are on this side's disk, so that they can be read after a failure.
    sh("setsid containerd >containerd.log 2>&1 &
        until ctr version; do sleep 1; done
        setsid kubelet --config /etc/kubelet.yaml --kubeconfig inside.conf \
            --hostname-override localhost --node-ip $INSIDE >kubelet.log 2>&1 &");
    let port = std::env::var("ORDERS").expect("a port");
    let outside = TcpStream::connect(format!("{}:{port}", Ports::OUTSIDE)).expect("the other side");
    for script in serde_json::Deserializer::from_reader(&outside).into_iter::<String>() {
        let script = format!("exec 2>&1; {}", script.expect("a script"));
        let output = Command::new("sh")
            .args(["-ec", &script])
            .output()
            .expect("sh");
        let said = String::from_utf8_lossy(&output.stdout);
        let answer = serde_json::json!([output.status.success(), said]).to_string();
        (&outside)
            .write_all(answer.as_bytes())
            .expect("the other side");
    }
}
