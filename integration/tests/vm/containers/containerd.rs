//! A static Go program, alone in its image, under containerd and on a terminal.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use integration::containers::{RUN, install_engines, with_engines};
use integration::{PATIENCE, eventually, role, run_in_lab, sh, stdout_of};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::{assert_nothing_is_left, outcome};

const CTR_RUN: &str =
    "ctr run --runc-binary /usr/bin/cryptvmm-oci --annotation cryptvmm.ephemeral=/";

/// Runs `body` in a lab whose podman and containerd have the image `localhost/go:latest`.
pub(super) fn with_containerd_in_lab(body: impl FnOnce()) {
    if role().is_none() {
        return run_in_lab("lab", |lab| {
            with_engines(lab);
            let mut go = Command::new("go");
            go.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("go-sdk/static"));
            go.env("CGO_ENABLED", "0").args(["build", "-o"]);
            stdout_of(go.arg(lab.folder.join("report")).arg("main.go"));
        });
    }
    install_engines();
    let config = include_str!("../../../../packaging/containerd.toml");
    let for_the_lab = "[plugins.\"io.containerd.grpc.v1.cri\"]\nsandbox_image = \"localhost/go:latest\"\n\
                       disable_apparmor = true\ncni.bin_dir = \"/usr/lib/cni\"\n";
    fs::write(
        "/etc/containerd/config.toml",
        format!("{config}\n{for_the_lab}"),
    )
    .unwrap();
    let log = File::create("containerd.log").unwrap();
    let mut daemon = Command::new("containerd").stderr(log).spawn().unwrap();
    sh(
        "tar -c report | podman import -q --change 'CMD [\"/report\"]' - go; podman save -q -o /run/go.tar go",
    );
    eventually("containerd", || {
        assert!(
            daemon.try_wait().unwrap().is_none(),
            "{}",
            sh("cat containerd.log")
        );
        (outcome("ctr version").0 == 0).then_some(())
    });
    body();
    assert_nothing_is_left();
    daemon.kill().and_then(|()| daemon.wait()).unwrap();
}

/// A command whose controlling terminal has 30 rows of 90.
struct OnTerminal {
    child: Child,
    master: File,
    seen: String,
}

impl OnTerminal {
    fn start(script: &str) -> Self {
        let pty = nix::pty::openpty(None, None).unwrap();
        let mut command = Command::new("setsid");
        command.args([
            "--ctty",
            "sh",
            "-c",
            &format!("stty rows 30 cols 90; exec {script}"),
        ]);
        let [input, output, errors] = [(); 3].map(|()| Stdio::from(pty.slave.try_clone().unwrap()));
        let child = command
            .stdin(input)
            .stdout(output)
            .stderr(errors)
            .spawn()
            .unwrap();
        Self {
            child,
            master: pty.master.into(),
            seen: String::new(),
        }
    }

    fn expect(&mut self, text: &str) {
        while !self.seen.contains(text) {
            let (mut byte, patience) = ([0], PollTimeout::try_from(PATIENCE).unwrap());
            let readable = PollFd::new(self.master.as_fd(), PollFlags::POLLIN);
            assert!(
                poll(&mut [readable], patience) == Ok(1)
                    && self.master.read_exact(&mut byte).is_ok(),
                "no {text:?} in {:?}",
                self.seen
            );
            self.seen.push(byte[0].into());
        }
    }

    fn check(mut self, terminate: &str) {
        // An engine may set the size only after the start.
        self.expect("<started: terminal true");
        self.expect(", 30x90>\r");
        stdout_of(
            Command::new("stty")
                .args(["rows", "41", "cols", "101"])
                .stdin(self.master.try_clone().unwrap()),
        );
        self.expect("<window changed: terminal true, 41x101>");
        self.master.write_all(b"tyx\x7fped\r").unwrap();
        self.expect("<typed: terminal true");
        self.master.write_all(b"\x03").unwrap();
        self.expect("<interrupt: ");
        sh(terminate);
        self.expect("<terminated: ");
        assert_eq!(self.child.wait().unwrap().code(), Some(7));
    }
}

#[test]
#[ignore = "test-full"]
fn a_static_go_program_has_its_terminal_and_signals_under_either_engine() {
    with_containerd_in_lab(|| {
        OnTerminal::start(&format!("{RUN} --rm -it --name one go"))
            .check("podman kill -s TERM one");
        sh("ctr image import /run/go.tar");
        OnTerminal::start(&format!("{CTR_RUN} --rm -t localhost/go:latest two"))
            .check("ctr task kill two");

        sh(&format!(
            "{CTR_RUN} -d --log-uri file:///run/three localhost/go:latest three"
        ));
        let has_started = || sh("cat /run/three").contains("<started: terminal false");
        eventually("its output", || has_started().then_some(()));
        let exec = OnTerminal::start("ctr task exec -t --exec-id second three /report");
        exec.check("ctr task kill --exec-id second three");
        sh("ctr task pause three; ctr task resume three; ctr task ps three");
        sh("cryptvmm ctl --container three resize 4096; ctr task kill -s KILL three");
        eventually("its end", || {
            sh("ctr task ls").contains("STOPPED").then_some(())
        });
        assert!(outcome("ctr task rm three").2.contains("exit code 137"));

        let mount = "--mount type=bind,src=/etc,dst=/shared,options=rbind:rw";
        let (status, _, said) =
            outcome(&format!("{CTR_RUN} --rm {mount} localhost/go:latest four"));
        assert!(
            status != 0 && said.contains("\"/shared\" is refused"),
            "{said}"
        );
    });
}
