//! Why a program is not run.

use std::ffi::OsStr;
use std::fmt::Display;
use std::path::Path;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities};

/// Why a program would run with its memory in plaintext.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// It has no loader.
    #[error("it is statically linked, so no library can be loaded into it")]
    Static,
    /// The loader would ignore the library.
    #[error(
        "it is setuid or setgid, or has file capabilities, so the loader would ignore our library. \
         A copy that `cp` makes has none of these, and is protected"
    )]
    Privileged,
    /// The same, for any program.
    #[error("the real and effective ids differ, so the loader would ignore our library")]
    MixedIds,
    /// It is for another machine or another libc.
    #[error("it is not an x86-64 program for glibc")]
    Foreign,
    /// It cannot be examined.
    #[error("it cannot be read, so there is no telling how it is linked")]
    Unreadable,
    /// Its heap would not be paged.
    #[error("it is a Go program without cgo, which maps its heap by system calls of its own")]
    PureGo,
    /// Its children would not be checked.
    #[error("it is a Go program that starts other programs by system calls of its own")]
    GoStartsPrograms,
    /// It would take sealed pages for zeros.
    #[error(
        "it is a Go program, which frees pages unseen unless they are locked (ulimit -l unlimited)"
    )]
    GoWithoutLocking,
}

impl Refusal {
    /// Whether the library does no harm if the program runs all the same. It may then protect a
    /// part of the program, or its children.
    pub fn can_keep_the_library(self) -> bool {
        match self {
            Self::Static | Self::Privileged | Self::MixedIds | Self::PureGo => true,
            Self::GoStartsPrograms => can_lock(),
            Self::Foreign | Self::Unreadable | Self::GoWithoutLocking => false,
        }
    }
}

/// The message for a `program` that is not run, with the ways out.
pub fn will_not_run(program: &OsStr, cause: impl Display) -> impl Display {
    #[derive(thiserror::Error, Debug)]
    #[error("will not run {0} unprotected: {1}. {2}--allow-unprotected runs it as it is")]
    struct Message<Name, Cause>(Name, Cause, &'static str);
    let substitute = match Path::new(program).ends_with("ssh-agent") {
        true => "`cryptvmm signer serve --agent-socket` can take its place. ",
        false => "",
    };
    Message(program.display(), cause, substitute)
}

/// Whether paged memory will be locked. The kernel refuses to free such pages, and Go then asks libc
/// for new ones.
pub(super) fn can_lock() -> bool {
    let has_capability = |sets: CapabilitySets| sets.effective.contains(CapabilitySet::IPC_LOCK);
    getrlimit(Resource::Memlock).current.is_none() || capabilities(None).is_ok_and(has_capability)
}
