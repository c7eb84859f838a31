//! Locks or wipes all of the caller's members at once, and for root the keyring too.

use std::cell::RefCell;
use std::collections::HashSet;
use std::thread;
use std::time::{Duration, Instant};

use control::host::{HostRecipients, Kind, is_set_up};
use control::{ClientError, fan_out};
use rustix::process::geteuid;

use crate::error::Error;
use crate::handle;
use crate::members::{Member, Search, module_users};

/// How long a process that the key module still lists may take to end, or to make its socket.
const STRAGGLERS: Duration = Duration::from_secs(2);
const GLANCE: Duration = Duration::from_millis(10);
/// Only a host that keeps starting members needs as many.
const ROUNDS: usize = 20;
pub(crate) const KEYRING: &str = "the keyring";

/// What has become of one member, or of the keyring.
#[derive(Debug)]
pub struct Outcome {
    /// Such as `VM web`.
    pub name: String,
    /// Such as `locked`, or why it was missed.
    pub result: Result<&'static str, Error>,
}

/// Does `work` to all of `members` at once. One that has ended meanwhile is not missed.
pub(crate) fn on_each(
    members: Vec<Member>,
    patience: Duration,
    work: impl Fn(&Member) -> Result<&'static str, Error> + Send + Sync + 'static,
    mut report: impl FnMut(&Member, Outcome),
) {
    let work = move |member: Member| match work(&member) {
        Err(Error::Member(ClientError::Unreachable { .. } | ClientError::BadReply))
            if member.has_ended() =>
        {
            Ok("ended")
        }
        result => result,
    };
    fan_out(members.clone(), patience, work, |place, result| {
        let (name, result) = (
            members[place].to_string(),
            result.unwrap_or_else(|it| Err(it.into())),
        );
        report(&members[place], Outcome { name, result });
    });
}

/// Locks everything, and reports each outcome as it comes. If the caller `is_paged` by `cryptvmm exec`,
/// its own program comes last, since that stops it.
pub fn lock(patience: Duration, is_paged: bool, report: impl FnMut(Outcome)) {
    reach_all(patience, is_paged, lock_one, report);
}

/// Wipes everything in the same way, and locks the keyring. What is on the disks stays.
pub fn wipe(patience: Duration, is_paged: bool, report: impl FnMut(Outcome)) {
    let wipe = |member: &Member| Ok(member.client().wipe().map(|()| "wiped")?);
    reach_all(patience, is_paged, wipe, report);
}

fn lock_one(member: &Member) -> Result<&'static str, Error> {
    let client = member.client();
    let locked = client.lock().or_else(|refusal| {
        // One in a jail cannot read the host's recipients.
        let lacks_them = geteuid().is_root()
            && matches!(refusal, ClientError::Refused(_))
            && client.status().is_ok_and(|status| !status.can_lock);
        match lacks_them.then(HostRecipients::read) {
            Some(Ok(Some(all))) => client.set_recipients(&all).and_then(|()| client.lock()),
            _ => Err(refusal),
        }
    });
    Ok(locked.map(|()| "locked")?)
}

/// Those of a program. Any other member is one process.
fn processes(member: &Member) -> Vec<u32> {
    let report = (member.kind == Kind::Program).then(|| member.client().report().ok());
    let program = report
        .flatten()
        .and_then(|it| it.program)
        .unwrap_or_default();
    program.processes.iter().map(|it| it.pid).collect()
}

fn reach_all(
    patience: Duration,
    is_paged: bool,
    work: fn(&Member) -> Result<&'static str, Error>,
    mut report: impl FnMut(Outcome),
) {
    // The processes of the members that have been named as missed.
    let (mut search, named, mut own) =
        (Search::default(), RefCell::new(HashSet::new()), Vec::new());
    let unnamed = || module_users(|id| named.borrow().contains(&id));
    let mut reach = |mut members: Vec<Member>, report: &mut dyn FnMut(Outcome)| {
        own.extend(members.extract_if(.., |it| {
            is_paged && processes(it).contains(&std::process::id())
        }));
        on_each(members, patience, work, |member, outcome| {
            let mut named = named.borrow_mut();
            named.extend(outcome.result.is_err().then_some(member.pid));
            if let Err(Error::Member(ClientError::Refused(_))) = outcome.result {
                named.extend(processes(member));
            }
            report(outcome);
        });
    };
    thread::scope(|scope| {
        let lock_keyring = move || handle::lock(patience).map(|()| "locked");
        let has_keyring = geteuid().is_root() && is_set_up();
        let keyring = has_keyring.then(|| thread::Builder::new().spawn_scoped(scope, lock_keyring));
        reach(search.nearby(), &mut report);
        if let Some(thread) = keyring {
            let joined = thread.ok().and_then(|thread| thread.join().ok());
            let (name, result) = (KEYRING.into(), joined.unwrap_or_else(lock_keyring));
            report(Outcome { name, result });
        }
    });
    // Whatever has got a key from the keyring had its socket by then.
    let (start, mut rounds) = (Instant::now(), 0);
    while rounds < ROUNDS {
        let mut late = search.nearby();
        late.extend(search.in_jails());
        if !late.is_empty() {
            rounds += 1;
            reach(late, &mut report);
        } else if is_paged || start.elapsed() > STRAGGLERS || unnamed().is_empty() {
            break;
        } else {
            thread::sleep(GLANCE);
        }
    }
    for member in search.nearby() {
        let cause = std::io::Error::other("it has started during the command");
        let (name, result) = (member.to_string(), Err(cause.into()));
        report(Outcome { name, result });
    }
    // The last look comes before the caller's own program, after which it runs only once all is unlocked.
    named.borrow_mut().extend(
        own.iter()
            .flat_map(|it| processes(it).into_iter().chain([it.pid])),
    );
    for name in unnamed() {
        let result = Err(Error::Unlisted);
        report(Outcome { name, result });
    }
    on_each(own, patience, work, |_, outcome| report(outcome));
}
