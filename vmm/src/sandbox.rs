//! Confines the threads that a guest can influence: seccomp for their system calls, and Landlock
//! for files, ports and other processes. They work on descriptors that are open already, but for
//! the thread of a shared folder, which opens files in that folder alone.
//!
//! A forbidden call fails with EPERM. Killing the process would leave Clear and the keys unwiped,
//! whereas a thread that meets an error ends the VM in the orderly way.

use std::collections::BTreeMap;
use std::io;
use std::sync::Once;

use landlock::{
    ABI, Access, AccessFs, AccessNet, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr,
    RulesetError, RulesetStatus, Scope, make_bitflags,
};
use libc::c_long;
use seccompiler::SeccompCmpArgLen::Dword;
use seccompiler::SeccompCmpOp::{self, Eq, MaskedEq};
use seccompiler::{
    BackendError, BpfProgram, SeccompAction, SeccompCondition, SeccompFilter, SeccompRule,
    TargetArch,
};
use virtio_devices::Place;

/// The allocator, locks, clocks, signals, the log, and a thread's end.
const ANY_THREAD: &[c_long] = &[
    libc::SYS_brk,
    libc::SYS_clock_gettime,
    libc::SYS_clock_nanosleep,
    libc::SYS_close,
    libc::SYS_exit,
    libc::SYS_exit_group,
    libc::SYS_futex,
    libc::SYS_getpid,
    libc::SYS_getrusage,
    libc::SYS_gettid,
    libc::SYS_madvise,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_nanosleep,
    libc::SYS_restart_syscall,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_sched_yield,
    libc::SYS_sigaltstack,
    libc::SYS_timer_create,
    libc::SYS_timer_delete,
    libc::SYS_timer_settime,
    libc::SYS_write,
];
/// Opening and sealing pages, with a TPM and an arena file, and the wipe after a failure.
const PAGING: &[c_long] = &[
    libc::SYS_fallocate,
    libc::SYS_getrandom,
    libc::SYS_mincore,
    libc::SYS_mlock,
    libc::SYS_pipe2,
    libc::SYS_poll,
    libc::SYS_ppoll,
    libc::SYS_pread64,
    libc::SYS_pwrite64,
    libc::SYS_read,
    libc::SYS_vmsplice,
];
const DISK: &[c_long] = &[
    libc::SYS_fdatasync,
    libc::SYS_ftruncate,
    libc::SYS_io_destroy,
    libc::SYS_io_getevents,
    libc::SYS_io_setup,
    libc::SYS_io_submit,
    libc::SYS_lseek,
];
const READING_FILES: &[c_long] = &[
    libc::SYS_dup,
    libc::SYS_fdatasync,
    libc::SYS_fstatfs,
    libc::SYS_fsync,
    libc::SYS_getdents64,
    libc::SYS_getxattr,
    libc::SYS_listxattr,
    libc::SYS_lseek,
    libc::SYS_newfstatat,
    libc::SYS_openat,
    libc::SYS_preadv,
    libc::SYS_readlinkat,
    libc::SYS_statx,
    libc::SYS_umask,
];
const CHANGING_FILES: &[c_long] = &[
    libc::SYS_fchmod,
    libc::SYS_fchmodat,
    libc::SYS_fchownat,
    libc::SYS_ftruncate,
    libc::SYS_linkat,
    libc::SYS_mkdirat,
    libc::SYS_mknodat,
    libc::SYS_pwritev,
    libc::SYS_removexattr,
    libc::SYS_renameat2,
    libc::SYS_setxattr,
    libc::SYS_symlinkat,
    libc::SYS_syncfs,
    libc::SYS_unlinkat,
    libc::SYS_utimensat,
];
const PASST: &[c_long] = &[libc::SYS_recvfrom];
const SOCKETS: &[c_long] = &[
    libc::SYS_accept4,
    libc::SYS_connect,
    libc::SYS_epoll_ctl,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_wait,
    libc::SYS_pipe2,
    libc::SYS_recvfrom,
    libc::SYS_sendto,
    libc::SYS_shutdown,
    libc::SYS_splice,
];

const KVM_RUN: u64 = 0xAE80;
const KVM_GET_DIRTY_LOG: u64 = 0x4010_AE42;
const DERIVE_KEY: u64 = memory_backend::host::KEY_DEVICE_IOCTL as u64;
const HOLD_FRAMES: u64 = memory_backend::host::HOLD_IOCTL as u64;
const TUNSETOFFLOAD: u64 = 0x4004_54D0;
const UFFDIO_WAKE: u64 = 0x8010_AA02;
const UFFDIO_COPY: u64 = 0xC028_AA03;
const UFFDIO_MOVE: u64 = 0xC028_AA05;
const UFFDIO_WRITEPROTECT: u64 = 0xC018_AA06;
const UFFDIO_CONTINUE: u64 = 0xC020_AA07;

/// What a thread is for.
#[derive(Clone, Copy)]
pub(crate) enum Role<'a> {
    Vcpu,
    Device,
    /// A device that also connects to Unix sockets.
    Vsock,
    /// A device that also opens the files of a share.
    Share(&'a [Place<'a>]),
    /// The memory's own threads.
    Pager,
}

#[derive(Clone, Copy)]
pub(crate) struct Sandbox {
    pub(crate) seccomp: bool,
    pub(crate) landlock: bool,
}

impl Sandbox {
    /// Confines the calling thread, for good.
    pub(crate) fn enter(self, role: Role<'_>) -> io::Result<()> {
        static WARNING: Once = Once::new();
        if self.landlock && !deny_everything_but(role)? {
            WARNING.call_once(|| tracing::warn!("this kernel has no Landlock, so it is not used"));
        }
        if self.seccomp {
            let filter = filter(role).map_err(io::Error::other)?;
            seccompiler::apply_filter(&filter).map_err(|error| {
                io::Error::other(format!("seccomp: {error}. --no-seccomp does without it."))
            })?;
        }
        Ok(())
    }
}

/// Returns false if the kernel has no Landlock.
fn deny_everything_but(role: Role<'_>) -> io::Result<bool> {
    const KNOWN: ABI = ABI::V6;
    let reading = make_bitflags!(AccessFs::{ReadFile | ReadDir});
    let never = make_bitflags!(AccessFs::{Execute | IoctlDev | MakeBlock | MakeChar});
    let places = match role {
        Role::Share(places) => places,
        _ => &[],
    };
    // For a file, the crate leaves out the rights that only a folder can have.
    let places = places.iter().map(|&(place, read_only)| {
        let rights = if read_only {
            reading
        } else {
            AccessFs::from_all(KNOWN) & !never
        };
        Ok::<_, RulesetError>(PathBeneath::new(place, rights))
    });
    let restrict = || {
        let rules = Ruleset::default().handle_access(AccessFs::from_all(KNOWN))?;
        let rules = rules.handle_access(AccessNet::from_all(KNOWN))?;
        rules
            .scope(Scope::from_all(KNOWN))?
            .create()?
            .add_rules(places)?
            .restrict_self()
    };
    let status = restrict().map_err(|error| {
        io::Error::other(format!("Landlock: {error}. --no-landlock does without it."))
    })?;
    Ok(status.ruleset != RulesetStatus::NotEnforced)
}

fn filter(role: Role<'_>) -> Result<BpfProgram, BackendError> {
    let for_bouncing = &[
        UFFDIO_MOVE,
        UFFDIO_WAKE,
        UFFDIO_WRITEPROTECT,
        DERIVE_KEY,
        HOLD_FRAMES,
    ];
    let (calls, requests): (&[&[c_long]], &[u64]) = match role {
        Role::Vcpu => (&[ANY_THREAD], &[KVM_RUN]),
        // A device moves frames for a packet, and to wipe Clear if it finds a bad tag.
        Role::Device => (
            &[ANY_THREAD, PAGING, DISK, PASST],
            &[
                UFFDIO_MOVE,
                UFFDIO_CONTINUE,
                UFFDIO_COPY,
                UFFDIO_WAKE,
                UFFDIO_WRITEPROTECT,
                DERIVE_KEY,
                HOLD_FRAMES,
                TUNSETOFFLOAD,
            ],
        ),
        Role::Vsock => (&[ANY_THREAD, PAGING, SOCKETS], for_bouncing),
        Role::Share(places) if places.iter().all(|&(_, read_only)| read_only) => {
            (&[ANY_THREAD, PAGING, READING_FILES], for_bouncing)
        }
        Role::Share(_) => (
            &[ANY_THREAD, PAGING, READING_FILES, CHANGING_FILES],
            for_bouncing,
        ),
        Role::Pager => (
            &[ANY_THREAD, PAGING],
            &[
                UFFDIO_MOVE,
                UFFDIO_CONTINUE,
                UFFDIO_COPY,
                UFFDIO_WAKE,
                UFFDIO_WRITEPROTECT,
                KVM_GET_DIRTY_LOG,
                DERIVE_KEY,
                HOLD_FRAMES,
            ],
        ),
    };
    let only_if = |argument, comparison: SeccompCmpOp, value| {
        SeccompRule::new(vec![SeccompCondition::new(
            argument, Dword, comparison, value,
        )?])
    };
    let always = |call: c_long| (call, Vec::new());
    let mut rules: BTreeMap<_, _> = calls.concat().into_iter().map(always).collect();
    let requests = requests.iter().map(|&request| only_if(1, Eq, request));
    rules.insert(libc::SYS_ioctl, requests.collect::<Result<_, _>>()?);
    for call in [libc::SYS_mmap, libc::SYS_mprotect] {
        let executable = libc::PROT_EXEC.cast_unsigned().into();
        rules.insert(call, vec![only_if(2, MaskedEq(executable), 0)?]);
    }
    if let Role::Vsock = role {
        let unix = libc::AF_UNIX.cast_unsigned().into();
        rules.insert(libc::SYS_socket, vec![only_if(0, Eq, unix)?]);
    }
    if let Role::Share(_) = role {
        let own_umask = libc::CLONE_FS.cast_unsigned().into();
        rules.insert(libc::SYS_unshare, vec![only_if(0, Eq, own_umask)?]);
    }
    // A debug build asks whether a descriptor is open before it closes it. Pipes hold frames.
    let commands = [libc::F_GETFD, libc::F_SETPIPE_SZ].into_iter();
    let commands = commands.map(|command| only_if(1, Eq, command.cast_unsigned().into()));
    rules.insert(libc::SYS_fcntl, commands.collect::<Result<_, _>>()?);

    let refuse = SeccompAction::Errno(libc::EPERM.cast_unsigned());
    SeccompFilter::new(rules, refuse, SeccompAction::Allow, TargetArch::x86_64)?.try_into()
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::net::UnixDatagram;
    use std::process::Command;

    use virtio_devices::share::Share;

    use super::*;

    /// Whether a thread in `sandbox` can open a file, run a program, make a socket, use an ioctl
    /// and start a thread.
    fn abilities(sandbox: Sandbox, role: Role<'static>) -> [bool; 5] {
        let socket = UnixDatagram::unbound().unwrap();
        let attempt = move || {
            sandbox.enter(role).unwrap();
            [
                File::open("/proc/self/status").is_ok(),
                Command::new("/bin/true").status().is_ok(),
                UnixDatagram::unbound().is_ok(),
                socket.set_nonblocking(true).is_ok(),
                std::thread::Builder::new().spawn(|| {}).is_ok(),
            ]
        };
        std::thread::spawn(attempt).join().unwrap()
    }

    #[test]
    fn seccomp_alone_denies_all_that_an_exploit_would_want() {
        let with = |seccomp| Sandbox {
            seccomp,
            landlock: false,
        };
        for role in [Role::Vcpu, Role::Device, Role::Pager] {
            assert_eq!(abilities(with(true), role), [false; 5]);
            assert_eq!(abilities(with(false), role), [true; 5], "the control");
        }
    }

    #[test]
    fn the_vsock_thread_gains_only_unix_sockets() {
        let sandbox = Sandbox {
            seccomp: true,
            landlock: false,
        };
        assert_eq!(
            abilities(sandbox, Role::Vsock),
            [false, false, true, false, false]
        );
        let has_ip = || std::net::UdpSocket::bind("127.0.0.1:0").is_ok();
        let confined = move || sandbox.enter(Role::Vsock).map(|()| has_ip()).unwrap();
        assert!(has_ip() && !std::thread::spawn(confined).join().unwrap());
    }

    /// Not every kernel has Landlock, but a lab test shows that it is in force on Debian's.
    #[test]
    fn landlock_alone_denies_files_exactly_where_it_says_that_it_is_in_force() {
        let is_in_force = std::thread::spawn(|| deny_everything_but(Role::Device))
            .join()
            .unwrap()
            .unwrap();
        println!("Landlock is in force: {is_in_force}");
        let sandbox = Sandbox {
            seccomp: false,
            landlock: true,
        };
        assert_eq!(abilities(sandbox, Role::Device)[..2], [!is_in_force; 2]);

        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("file");
        File::create(&file).unwrap();
        for (path, read_only) in [(folder.path(), true), (folder.path(), false), (&file, true)] {
            let (name, path) = (Some("a".into()), path.into());
            let share = Share::open(
                "tag",
                &[crate::Export {
                    name,
                    path,
                    read_only,
                }],
            )
            .unwrap();
            let attempt = || {
                sandbox
                    .enter(Role::Share(&Vec::from_iter(share.places())))
                    .unwrap();
                let outside = File::open("/etc/passwd");
                [File::open(&file), File::create(&file), outside].map(|it| it.is_ok())
            };
            let can = std::thread::scope(|scope| scope.spawn(attempt).join().unwrap());
            assert_eq!(can, [true, !(is_in_force && read_only), !is_in_force]);
        }
    }
}
