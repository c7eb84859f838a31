//! `make demo-container`: nginx and PostgreSQL under Docker Compose, on encrypted RAM, in the lab.

use std::io::{stderr, stdout};
use std::process::{Command, ExitCode};

use integration::containers::{install_engines, set_up_host, with_engines};
use integration::docker::{COMPOSE, Docker, STACK};
use integration::{lab_for, role};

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
    println!("Starting an emulated host with Debian's Docker. Nothing is installed on this one.");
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
    set_up_host();
    let docker = Docker::start();
    docker.prepare_stack();
    println!("\nThe stack's file:\n\n{STACK}");
    let ask = |query| show(&format!("docker exec shop_db_1 psql -h db -c \"{query}\""));
    show(&format!("{COMPOSE} up -d"));
    show("curl -fsS --retry 100 --retry-delay 2 --retry-all-errors http://localhost:8080/");
    ask("create table orders as select 'two pencils' as item");
    show("cryptvmm status");
    show(&format!("{COMPOSE} down"));
    show("ls /var/lib/docker/volumes/shop_rows/_data");
    show(&format!("{COMPOSE} up -d db"));
    show(
        "docker exec shop_db_1 sh -c 'until psql -h db -c select >/dev/null 2>&1; do sleep 1; done'",
    );
    ask("select * from orders");
    show(&format!("{COMPOSE} down"));
}
