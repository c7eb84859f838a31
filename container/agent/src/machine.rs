//! The life of the guest: boot, make the container, serve the host, and stop.

use std::fs::{self, File};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;

use container_protocol::{Container, PORT, Request, Stop, receive, send};
use rustix::io::Errno;
use rustix::mount::MountFlags;
use rustix::system;

use crate::error::{Answer, During};
use crate::processes::Processes;
use crate::sys::{self, Listener};
use crate::{cgroup, disks, files, network};

pub fn run() -> Answer<()> {
    boot()?;
    let listener = Listener::bind().during("listen on vsock")?;
    let host = sys::connect_to_host(PORT).during("reach the host")?;
    let container: Container = receive(&host).during("hear from the host")?;
    let made = make(&container);
    send(&host, &made).during("answer the host")?;

    let processes = Arc::new(Processes::new(container.clone()));
    thread::spawn(move || {
        while let Ok(connection) = listener.accept() {
            let processes = Arc::clone(&processes);
            // With no thread to be had, the connection closes, and the host says so.
            let _ = thread::Builder::new().spawn(move || serve(&processes, connection));
        }
    });
    let Stop = receive(&host).during("hear from the host")?;
    let stopped = cgroup::kill_all().and_then(|()| disks::write_out(&container));
    send(&host, &stopped).during("answer the host")?;
    loop {
        thread::park();
    }
}

/// What is the same for every container.
fn boot() -> Answer<()> {
    for (kind, path) in [
        ("proc", "/proc"),
        ("sysfs", "/sys"),
        ("devtmpfs", "/dev"),
        ("cgroup2", "/sys/fs/cgroup"),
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
        let name = path.to_string_lossy();
        let is_needless = ["fuse", "virtiofs"].iter().any(|it| name.contains(it)) && !has_a_share();
        let module = File::open(&path).during("open a module")?;
        match if is_needless {
            Ok(())
        } else {
            system::finit_module(module, c"", 0)
        } {
            // It is for a CPU of another kind.
            Err(Errno::NODEV) => {}
            loaded => loaded.during(format_args!("load {}", path.display()))?,
        }
        fs::remove_file(path).during("free a module")?;
    }
    disks::format_new()
}

fn has_a_share() -> bool {
    let mut devices = fs::read_dir("/sys/bus/virtio/devices")
        .into_iter()
        .flatten()
        .flatten();
    devices.any(|it| fs::read(it.path().join("device")).is_ok_and(|kind| kind == b"0x001a\n"))
}

fn make(container: &Container) -> Answer<()> {
    system::sethostname(container.hostname.as_bytes()).during("set the host name")?;
    let domain = container.domainname.as_deref().unwrap_or("(none)");
    system::setdomainname(domain.as_bytes()).during("set the domain name")?;
    // What follows may need a module from there.
    disks::mount_served()?;
    network::configure(&container.network)?;
    for (name, value) in &container.sysctls {
        fs::write(format!("/proc/sys/{name}"), value).during(format_args!("set sysctl {name}"))?;
    }
    cgroup::make(&container.limits)?;
    disks::mount_all(container)
}

fn serve(processes: &Processes, connection: UnixStream) {
    match receive(&connection) {
        Ok(Request::Run(process)) => processes.run(process, &connection),
        Ok(Request::Attach(number, stream)) => processes.attach(number, stream, connection),
        Ok(Request::List) => _ = send(&connection, &cgroup::list()),
        Ok(Request::Errand(errand)) => processes.run_errand(&errand, &connection),
        Err(_) => {}
    }
}
