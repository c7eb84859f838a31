//! A Kubernetes cluster with one node, which is the lab.
//!
//! The control plane, a registry and `kubectl` run on this machine, on loopback alone.

mod node;

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{Write, stderr};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Output};
use std::thread;
use std::time::Duration;

use lab::Ports;
use tempfile::TempDir;

use crate::containers::with_engines;
use crate::{eventually, lab_for, role, stdout_of};

/// The variables that give the scripts their ports.
const PORTS: [&str; 6] = ["API", "REGISTRY", "ORDERS", "KUBELET", "ETCD", "PEERS"];
const SERVERS: [&str; 5] = ["etcd", "registry", "api", "scheduler", "controllers"];
const SCRIPT: &str = include_str!("cluster.sh");

/// A process that ends with this.
pub struct Background(Child);

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// This machine's side of it.
struct Outside {
    folder: TempDir,
    environment: Vec<(OsString, OsString)>,
}

impl Outside {
    fn shell(&self, script: &str) -> Command {
        let mut shell = Command::new("sh");
        shell.args(["-ec", script, "sh"]).current_dir(&self.folder);
        shell.envs(self.environment.clone());
        shell
    }

    fn start(&self, command: &mut Command, log: &str) -> Background {
        let log = File::create(self.folder.path().join(log)).expect("a log");
        command.stdout(log.try_clone().expect("a log")).stderr(log);
        images::tool::end_with_this_thread(command);
        Background(command.spawn().expect("a shell"))
    }
}

/// The node is ready, and `packaging/runtime-class.yaml` is applied.
pub struct Cluster {
    outside: Outside,
    node: TcpStream,
}

impl Cluster {
    /// Runs `body` on this machine. `own` is the command that brings the caller to this call in the lab.
    pub fn run(own: Vec<OsString>, memory_mib: u64, body: impl FnOnce(&Self)) {
        if role().is_some() {
            return node::serve();
        }
        let programs = lab::kubernetes().unwrap_or_else(|error| panic!("{error}"));
        let listeners = PORTS.map(|_| TcpListener::bind("127.0.0.1:0").expect("a port"));
        let ports = listeners
            .each_ref()
            .map(|it| it.local_addr().expect("a port").port());
        let orders = listeners.into_iter().nth(2).expect("a listener");
        let mut lab = lab_for(own, "node");
        with_engines(&mut lab);
        let folder = tempfile::tempdir().expect("a folder");
        (lab.folder, lab.memory_mib, lab.retries) = (folder.path().into(), memory_mib, 0);
        lab.timeout = Duration::from_secs(3 * 3600);
        lab.modules.push("virtio_net".into());
        let (outward, inward) = (ports[..3].into(), vec![ports[3]]);
        lab.ports = Some(Ports { outward, inward });

        let numbers = PORTS.into_iter().zip(ports.map(|it| it.to_string().into()));
        let places: [(_, PathBuf); 5] = [
            ("PROGRAMS", programs),
            ("IMAGES", lab::container_images().expect("the images")),
            ("HOME", folder.path().into()),
            ("INSIDE", Ports::INSIDE.into()),
            ("OUTSIDE", Ports::OUTSIDE.into()),
        ];
        let all = numbers.chain(places.clone());
        let mut environment = Vec::from_iter(all.map(|(name, it)| (name.into(), it.into())));
        lab.environment.extend(
            environment
                .iter()
                .filter(|(name, _)| name != "HOME")
                .cloned(),
        );
        let mut path = places[0].1.clone().into_os_string();
        path.push(":/usr/bin:/bin");
        environment.extend([
            ("PATH".into(), path),
            (
                "KUBECONFIG".into(),
                folder.path().join("outside.conf").into(),
            ),
        ]);
        let outside = Outside {
            folder,
            environment,
        };

        stdout_of(outside.shell(SCRIPT).arg("prepare"));
        let _servers = SERVERS
            .map(|name| outside.start(outside.shell(SCRIPT).arg(name), &format!("{name}.log")));
        thread::scope(|scope| {
            let lab = scope.spawn(|| lab.run(&mut stderr(), &mut stderr()).expect("the lab"));
            orders.set_nonblocking(true).expect("a listener");
            let (node, _) = eventually("the node", || {
                assert!(!lab.is_finished(), "the node has ended");
                orders.accept().ok()
            });
            let cluster = Self { outside, node };
            cluster.finish_starting();
            body(&cluster);
            cluster.node.shutdown(Shutdown::Write).expect("the node");
            assert_eq!(lab.join().expect("the lab"), 0);
        });
    }

    fn finish_starting(&self) {
        self.until("curl -fsS 127.0.0.1:$REGISTRY/v2/; kubectl get serviceaccount default");
        stdout_of(self.outside.shell(SCRIPT).arg("push"));
        self.until("kubectl wait --for=condition=Ready node/localhost");
        self.apply(include_str!("../../../packaging/runtime-class.yaml"));
    }

    /// Runs a script that has `kubectl`, and must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        eprintln!("$ {script}");
        stdout_of(&mut self.outside.shell(script))
    }

    /// The same, until it does.
    #[track_caller]
    pub fn until(&self, script: &str) -> String {
        eprintln!("$ until {script}");
        eventually(script, || {
            let Output { status, stdout, .. } = self.outside.shell(script).output().expect("sh");
            // The node has little time to spare.
            thread::sleep(Duration::from_secs((!status.success()).into()));
            status
                .success()
                .then(|| String::from_utf8_lossy(&stdout).into())
        })
    }

    /// The same, in the background, with its output in the file `log`.
    pub fn start(&self, script: &str, log: &str) -> Background {
        self.outside.start(&mut self.outside.shell(script), log)
    }

    /// Gives the cluster the objects in `yaml`.
    pub fn apply(&self, yaml: &str) {
        fs::write(self.outside.folder.path().join("objects.yaml"), yaml).expect("a file");
        self.sh("kubectl apply -f objects.yaml");
    }

    /// Runs a script as root on the node, where it must succeed.
    #[track_caller]
    pub fn on_node(&self, script: &str) -> String {
        eprintln!("# {script}");
        writeln!(&self.node, "{}", serde_json::json!(script)).expect("the node");
        let mut answers = serde_json::Deserializer::from_reader(&self.node).into_iter();
        let (has_succeeded, said): (bool, String) =
            answers.next().expect("the node").expect("an answer");
        assert!(has_succeeded, "{script}: {said}");
        said
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let state =
            "kubectl get pods -A -o wide; kubectl get events -A | tail -60; tail -n 15 *.log";
        if thread::panicking()
            && let Ok(it) = self.outside.shell(state).output()
        {
            eprintln!("{}", String::from_utf8_lossy(&it.stdout));
        }
    }
}
