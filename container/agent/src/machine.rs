//! The life of the guest: boot, serve the host, and halt.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::sync::Arc;
use std::thread;

use container_protocol::{Halt, Machine, ON_DEMAND, PORT, receive, send};
use rustix::io::Errno;
use rustix::mount::MountFlags;
use rustix::system;

use crate::error::{Answer, During};
use crate::pod::Pod;
use crate::sys::{self, Listener};
use crate::{cgroup, files, network, places};

pub fn run() -> Answer<()> {
    boot()?;
    let listener = Listener::bind().during("listen on vsock")?;
    let host = sys::connect_to_host(PORT).during("reach the host")?;
    let machine: Machine = receive(&host).during("hear from the host")?;
    let made =
        network::configure(&machine.network).and_then(|()| files::set_sysctls(&machine.sysctls));
    send(&host, &made).during("answer the host")?;

    let pod = Arc::new(Pod::default());
    let served = Arc::clone(&pod);
    thread::spawn(move || {
        while let Ok(connection) = listener.accept() {
            let pod = Arc::clone(&served);
            // With no thread to be had, the connection closes, and the host says so.
            let _ = thread::Builder::new().spawn(move || pod.serve(connection));
        }
    });
    let Halt = receive(&host).during("hear from the host")?;
    send(&host, &pod.halt()).during("answer the host")?;
    loop {
        thread::park();
    }
}

/// What is the same in every VM.
fn boot() -> Answer<()> {
    for (kind, path) in [
        ("proc", "/proc"),
        ("sysfs", "/sys"),
        ("devtmpfs", "/dev"),
        ("cgroup2", "/sys/fs/cgroup"),
        ("tmpfs", places::ALL),
    ] {
        files::mount_new(kind, kind, path, MountFlags::empty(), "")?;
    }
    sys::set_limit(libc::RLIMIT_NOFILE, 1 << 20, 1 << 20).during("raise the limit on files")?;
    // The guest has little more RAM than the container's limit. The limit should be what stops it.
    fs::write("/proc/sys/vm/overcommit_memory", "1").during("allow overcommitting")?;
    let modules = fs::read_dir("/modules").during("list the modules")?;
    let mut modules: Vec<_> = modules.flatten().map(|entry| entry.path()).collect();
    modules.sort();
    for path in modules {
        let module = File::open(&path).during("open a module")?;
        match system::finit_module(module, c"", 0) {
            // It is for a CPU of another kind.
            Err(Errno::NODEV) => {}
            loaded => loaded.during(format_args!("load {}", path.display()))?,
        }
        fs::remove_file(path).during("free a module")?;
    }
    provide_modules().and_then(|()| cgroup::prepare())
}

/// From then on, the kernel loads the others when it needs them.
fn provide_modules() -> Answer<()> {
    files::mount_new("erofs", "/dev/vda", "/served", MountFlags::RDONLY, "")?;
    let folder = format!("/served/{ON_DEMAND}");
    symlink(format!("{folder}/lib/modules"), "/lib/modules")
        .and_then(|()| fs::write("/proc/sys/kernel/modprobe", format!("{folder}/modprobe")))
        .during("provide the modules")
}
