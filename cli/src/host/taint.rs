//! `cryptvmm taint-node`, which keeps Kubernetes' scheduler away from a locked node.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use keyring::KeyringState;
use serde_json::{Value, json};
use ureq::tls::{PemItem, TlsConfig, parse_pem};
use ureq::{Agent, http};

const TAINT: &str = "cryptvmm/locked";
/// How often it asks the keyring.
const LOOK: Duration = Duration::from_secs(2);
/// How often it asks the cluster while nothing changes here.
const RECHECK: Duration = Duration::from_secs(300);
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// The node's name in the cluster
    node: String,
    /// The folder that has a service account's `token` and `ca.crt`
    #[arg(long, value_name = "FOLDER")]
    account: PathBuf,
    /// The API server's address
    #[arg(long, env = "KUBERNETES_SERVICE_HOST")]
    address: IpAddr,
    /// Its port
    #[arg(long, env = "KUBERNETES_SERVICE_PORT")]
    port: u16,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let mut told = None::<(bool, Instant)>;
    loop {
        if let Some(is_locked) = KeyringState::now().is_locked()
            && told.is_none_or(|(was, at)| was != is_locked || at.elapsed() > RECHECK)
        {
            let failed = |error: &_| tracing::error!("cannot set the taint {TAINT}: {error:#}");
            let outcome = args.tell(is_locked).inspect_err(failed);
            told = outcome.ok().map(|()| (is_locked, Instant::now()));
        }
        thread::sleep(LOOK);
    }
}

impl Args {
    fn tell(&self, is_locked: bool) -> Result<()> {
        if let Some(patch) = patch_for(&self.call("GET", String::new())?, is_locked) {
            self.call("PATCH", patch.to_string())?;
            tracing::info!(
                "the node {} the taint {TAINT}",
                if is_locked { "has" } else { "no longer has" }
            );
        }
        Ok(())
    }

    /// It reads the account each time, since the kubelet renews that.
    fn call(&self, method: &str, body: String) -> Result<Value> {
        let read = |name| {
            let path = self.account.join(name);
            fs::read_to_string(&path).with_context(|| path.display().to_string())
        };
        let (token, authorities) = (read("token")?, read("ca.crt")?);
        let roots = parse_pem(authorities.as_bytes()).filter_map(|item| match item {
            Ok(PemItem::Certificate(it)) => Some(it),
            _ => None,
        });
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(roots.into()).build())
            .proxy(None)
            .http_status_as_error(false)
            .timeout_global(Some(PATIENCE));
        let server = SocketAddr::new(self.address, self.port);
        let request = http::Request::builder()
            .method(method)
            .uri(format!("https://{server}/api/v1/nodes/{}", self.node))
            .header("authorization", format!("Bearer {}", token.trim()))
            .header("content-type", "application/merge-patch+json");
        let (head, body) = config
            .build()
            .new_agent()
            .run(request.body(body)?)?
            .into_parts();
        let reply: Value = serde_json::from_reader(body.into_reader())?;
        ensure!(head.status.is_success(), "{}", reply["message"]);
        Ok(reply)
    }
}

/// What the `node` needs, if anything. With its version in it, nobody else's change is undone.
fn patch_for(node: &Value, is_locked: bool) -> Option<Value> {
    let ours = json!({"key": TAINT, "effect": "NoSchedule"});
    let all = node["spec"]["taints"].as_array().into_iter().flatten();
    let (found, mut taints): (Vec<_>, Vec<_>) = all.partition(|it| it["key"] == TAINT);
    taints.extend(is_locked.then_some(&ours));
    let version = &node["metadata"]["resourceVersion"];
    (found.is_empty() == is_locked)
        .then(|| json!({"metadata": {"resourceVersion": version}, "spec": {"taints": taints}}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_taint_comes_and_goes() {
        let open =
            json!({"metadata": {"resourceVersion": "7"}, "spec": {"taints": [{"key": "gpu"}]}});
        let locked = patch_for(&open, true).unwrap();
        assert_eq!(locked["spec"]["taints"][1]["key"], TAINT);
        assert_eq!(
            (patch_for(&open, false), patch_for(&locked, true)),
            (None, None)
        );
        assert_eq!(patch_for(&locked, false), Some(open));
    }
}
