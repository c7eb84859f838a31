//! `make demo-container`: nginx under podman, on encrypted RAM, in the lab.

use std::io::{stderr, stdout};
use std::process::{Command, ExitCode};

use integration::containers::{RUN, import, install_engines, once_up, with_engines};
use integration::{lab_for, role, sh};

fn main() -> ExitCode {
    if role().is_some() {
        tour();
        return ExitCode::SUCCESS;
    }
    let folder = tempfile::tempdir().expect("a temporary folder");
    let mut lab = lab_for(
        vec![std::env::current_exe().expect("own path").into()],
        "demo",
    );
    lab.folder = folder.path().into();
    with_engines(&mut lab);
    println!("Starting an emulated host with Debian's podman. Nothing is installed on this one.");
    lab.run(&mut stdout(), &mut stderr())
        .expect("the lab")
        .into()
}

fn show(script: &str) {
    println!("\n$ {script}");
    let status = Command::new("sh").args(["-ec", script]).status();
    assert!(status.expect("sh").success());
}

fn tour() {
    install_engines();
    import("nginx", &["CMD [\"nginx\"]"]);
    show(&format!(
        "{RUN} -d --rm --name web -p 8080:80 --annotation cryptvmm.clear_pages=4096 nginx"
    ));
    let fetch = "curl -fsS http://localhost:8080/";
    once_up("web", fetch);
    show(fetch);
    show("podman exec web ps");
    let id = sh("podman inspect -f '{{.Id}}' web");
    let ctl = format!("cryptvmm ctl --container {}", &id[..12]);
    show(&format!("{ctl} resize 2048"));
    show(fetch);
    show(&format!("{ctl} status"));
    show("podman stop --time 120 web");
}
