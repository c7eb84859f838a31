//! The first process of a container's VM. It makes the containers that the host describes, and runs
//! their processes. Started again by itself, it becomes one of them.

#[forbid(unsafe_code)]
mod archive;
#[forbid(unsafe_code)]
mod bays;
#[forbid(unsafe_code)]
mod cgroup;
#[forbid(unsafe_code)]
mod changes;
#[forbid(unsafe_code)]
mod copy;
#[forbid(unsafe_code)]
mod covered;
#[forbid(unsafe_code)]
mod disks;
#[forbid(unsafe_code)]
mod enter;
#[forbid(unsafe_code)]
mod errands;
#[forbid(unsafe_code)]
mod error;
#[forbid(unsafe_code)]
mod ext4;
#[forbid(unsafe_code)]
mod files;
#[forbid(unsafe_code)]
mod kubelet;
mod look;
#[forbid(unsafe_code)]
mod machine;
#[forbid(unsafe_code)]
mod merge;
#[forbid(unsafe_code)]
mod network;
#[forbid(unsafe_code)]
mod places;
#[forbid(unsafe_code)]
mod pod;
#[forbid(unsafe_code)]
mod processes;
#[forbid(unsafe_code)]
mod resolver;
#[forbid(unsafe_code)]
mod root;
#[forbid(unsafe_code)]
mod streams;
mod sys;

use std::process::ExitCode;

fn main() -> ExitCode {
    let argument = std::env::args().nth(1);
    if argument.as_deref() == Some(enter::ARGUMENT) {
        enter::run();
    } else if argument.as_deref() == Some(processes::PAUSE) {
        sys::leave_no_zombies();
        loop {
            std::thread::park();
        }
    } else if std::process::id() != 1 {
        eprintln!("this program only runs as the first process of a container's VM");
    } else if let Err(error) = machine::run() {
        eprintln!("agent: {error}");
    }
    ExitCode::FAILURE
}
