//! What the module does with the frames and threads that it is told of, and what it leaves alone.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};

use aho_corasick::AhoCorasick;
use integration::exec::compile;
use integration::signer::Daemon;
use integration::{Stream, built, observe_in_lab, role, sh};
use lab::{Lab, request_image};

use crate::assert_refused;

#[test]
#[ignore = "test-lab"]
fn it_spares_what_others_use_keeps_a_limit_and_wipes_saved_registers() {
    if role().is_some() {
        return inside();
    }
    let prepare = |lab: &mut Lab| {
        (lab.key_module, lab.memory_mib) = (true, 512);
        compile(&lab.folder, "holder", &[]);
    };
    let mut found = BTreeMap::new();
    observe_in_lab(prepare, |label, ram, _| {
        let secret = Vec::from_iter((0..16).map(|at| label.as_bytes()[0] + at * at % 101));
        let search = AhoCorasick::new([secret]).unwrap();
        let copies = search.find_iter(&std::fs::read(ram).unwrap()).count();
        found.insert(label.to_owned(), copies);
    });
    println!("{found:?}");
    assert!(
        found["a alive"] >= 32 && found["b killed"] > 0,
        "the controls"
    );
    assert_eq!(found["a killed"], 0);
}

fn inside() {
    for (how, letter) in [("held", "a"), ("unheld", "b")] {
        let mut command = Command::new("./holder");
        let mut holder = Daemon::start(command.args([how, letter]).stdout(Stdio::piped()));
        Stream::collect(holder.child.stdout.take().unwrap()).until(&".".repeat(32));
        request_image(&format!("{letter} alive")).unwrap();
        holder.child.kill().unwrap();
        holder.child.wait().unwrap();
        lab::wait_for_the_key_module().unwrap();
        request_image(&format!("{letter} killed")).unwrap();
    }

    sh("echo 0 >/sys/module/cryptvmm_key/parameters/allowance_percent");
    assert_eq!(sh("./holder"), "passed\n");
    lab::wait_for_the_key_module().unwrap();

    std::fs::write("/run/tiny", integration::tiny::kernel()).unwrap();
    std::fs::copy(&built().binary, "/run/cryptvmm").unwrap();
    sh("chmod 666 /dev/kvm /dev/userfaultfd");
    let mut vm = Command::new("setpriv");
    vm.args(["--reuid=1234", "/run/cryptvmm", "run", "--kernel=/run/tiny"]);
    assert_refused(
        vm.arg("--clear-pages=30000"),
        1,
        &["too large", "ulimit -l"],
    );
}
