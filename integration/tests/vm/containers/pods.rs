//! A pod under containerd, with this test in the place of the kubelet.

use std::fs;

use integration::containers::import;
use integration::{eventually, sh};
use serde_json::json;

use super::containerd::with_containerd_in_lab;

const ADDRESS: &str = "10.77.0.2";

/// A field of a protocol buffer that holds text or a message. The numbers are those of the
/// Container Runtime Interface, `runtime.v1`.
fn field(number: u8, value: impl AsRef<[u8]>) -> Vec<u8> {
    let (mut bytes, mut len) = (vec![number << 3 | 2], value.as_ref().len());
    while len > 0x7f {
        bytes.push(len.to_le_bytes()[0] | 0x80);
        len >>= 7;
    }
    bytes.push(len.to_le_bytes()[0]);
    [&bytes, value.as_ref()].concat()
}

fn message(number: u8, fields: &[Vec<u8>]) -> Vec<u8> {
    field(number, fields.concat())
}

/// The reply's first field, which must be short text, or else the reply's headers.
fn call(method: &str, fields: &[Vec<u8>]) -> Result<String, String> {
    let body = fields.concat();
    let len = u32::try_from(body.len()).unwrap().to_be_bytes();
    fs::write("/run/request", [&[0], &len[..], &body].concat()).unwrap();
    let headers = sh(&format!(
        ": >/run/reply; curl -sS --http2-prior-knowledge --unix-socket /run/containerd/containerd.sock \
         -H 'content-type: application/grpc' -H 'te: trailers' --data-binary @/run/request \
         -D - -o /run/reply http://localhost/runtime.v1.RuntimeService/{method}"
    ));
    match &fs::read("/run/reply").unwrap()[..] {
        _ if !headers.contains("grpc-status: 0") => Err(headers),
        [_, _, _, _, _, 0x0a, len, rest @ ..] => {
            Ok(String::from_utf8_lossy(&rest[..usize::from(*len)]).into())
        }
        _ => Ok(String::new()),
    }
}

fn start_pod() -> (String, Vec<u8>) {
    let addresses = json!({"type": "host-local", "subnet": "10.77.0.0/24"});
    let bridge = json!({"type": "bridge", "bridge": "pods", "isGateway": true, "ipam": addresses});
    let network = json!({"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]});
    fs::write("/etc/cni/net.d/10-pods.conflist", network.to_string()).unwrap();
    fs::create_dir("/run/logs").unwrap();
    let config = [
        message(1, &[field(1, "pod"), field(2, "uid"), field(3, "default")]),
        field(2, "host-name"),
        field(3, "/run/logs"),
        message(7, &[field(1, "cryptvmm.clear_pages"), field(2, "9000")]),
        // Linux, with a security context that has the usual namespaces.
        field(8, field(2, field(1, ""))),
    ];
    let pod = call(
        "RunPodSandbox",
        &[message(1, &config), field(2, "cryptvmm")],
    );
    (pod.unwrap(), config.concat())
}

#[test]
#[ignore = "test-full"]
fn a_pod_runs_an_init_container_and_then_two_more_in_one_vm() {
    with_containerd_in_lab(|| {
        import("nginx", &[]);
        sh("podman save -q -o /run/nginx.tar nginx
            for image in go nginx; do ctr -n k8s.io image import /run/$image.tar; done");
        let (pod, pod_config) = start_pod();
        let start = |program: &str| {
            let config = [
                field(1, field(1, program)),
                field(2, field(1, "localhost/nginx:latest")),
                field(3, program),
                field(11, program),
            ];
            let request = [field(1, &pod), message(2, &config), field(3, &pod_config)];
            let id = call("CreateContainer", &request).unwrap();
            call("StartContainer", &[field(1, &id)]).map(|_| id)
        };

        let first = start("hostname").unwrap();
        eventually("the first container's end", || {
            (!sh("ctr -n k8s.io task ls").contains(&first)).then_some(())
        });
        assert!(sh("cat /run/logs/hostname").contains(" stdout F host-name\n"));

        let vm = || sh("cryptvmm status --json | jq -e '.members[].pid'");
        let vm_of_the_first = vm();

        let id = start("nginx").unwrap();
        let fetch = format!("curl -fsS --retry 100 --retry-connrefused http://{ADDRESS}/");
        assert!(sh(&fetch).starts_with("Served by nginx"));
        let status = sh("cryptvmm ctl --container pod status --json");
        let status: serde_json::Value = serde_json::from_str(&status).unwrap();
        assert_eq!(status["pages"], 9000);
        let probe = call("ExecSync", &[field(1, &id), field(2, "whoami")]);
        assert_eq!(probe.unwrap(), "root\n");
        let sidecar = start("top").unwrap();
        let words = ["wget", "-qO-", "http://127.0.0.1/"].map(|word| field(2, word));
        let page = call("ExecSync", &[&[field(1, &sidecar)], &words[..]].concat());
        assert!(page.unwrap().starts_with("Served by nginx"));
        assert_eq!(vm(), vm_of_the_first);

        for method in ["StopPodSandbox", "RemovePodSandbox"] {
            call(method, &[field(1, &pod)]).unwrap();
        }
    });
}
