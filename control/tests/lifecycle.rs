//! Locks, unlocks, pings and signals, against a subject that can be told to miss a part.

mod mock;

use std::process::Command;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;
use std::{io, thread};

use control::{Lifecycle, LifecycleError, LockSettings, Signals};
use memory_backend::ActionError;
use mock::{PATIENCE, Rig, Trouble};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const SOON: Duration = Duration::from_millis(1);

fn trouble(result: Result<(), LifecycleError>) -> Trouble {
    match result {
        Err(LifecycleError::Subject(failure)) => *failure.downcast().unwrap(),
        other => panic!("{other:?}"),
    }
}

fn is_wrong_key(result: Result<(), LifecycleError>) -> bool {
    matches!(result, Err(LifecycleError::Memory(ActionError::WrongKey)))
}

fn is_locked(rig: &Rig) -> bool {
    rig.life.report().unwrap().clear.locked
}

/// With all that the host is told.
fn recorded(ping_period: Option<Duration>) -> (Rig, Receiver<Option<String>>) {
    let (tell, told) = channel();
    let on_lock = move |key: Option<&str>| tell.send(key.map(Into::into)).map_err(io::Error::other);
    let settings = LockSettings {
        ping_period,
        on_lock: Some(Box::new(on_lock)),
        recipients: None,
    };
    (Rig::new(settings), told)
}

#[test]
fn what_was_not_set_up_is_refused_before_the_subject_hears_of_it() {
    let rig = Rig::new(LockSettings::default());
    let life = Lifecycle::new(rig.mock.clone(), LockSettings::default());
    assert!(matches!(
        life.lock(),
        Err(LifecycleError::NoRecipient("mock"))
    ));
    assert!(matches!(life.ping(), Err(LifecycleError::NoDeadline(_))));
    assert!(matches!(
        life.unlock(&[0; 32]),
        Err(LifecycleError::NotLocked(_))
    ));
    assert!(!life.report().unwrap().clear.can_lock && rig.calls_so_far().is_empty());
}

#[test]
fn a_lock_that_is_refused_leaves_no_key_and_no_record() {
    let (rig, told) = recorded(None);
    *rig.mock.refuses.lock() = true;
    assert_eq!(trouble(rig.life.lock()), Trouble::Refused);
    assert!(rig.life.wrapped_key().is_none() && told.try_recv().is_err());
}

#[test]
fn a_further_lock_takes_what_was_missed_and_only_the_first_key_unlocks() {
    let (rig, told) = recorded(None);
    rig.mock.parts.lock()[1].is_deaf = true;
    assert_eq!(trouble(rig.life.lock()), Trouble::Missed);
    let wrapped_key = rig.life.wrapped_key();
    assert!(wrapped_key.is_some() && !is_locked(&rig));
    assert_eq!(
        told.try_recv().unwrap(),
        wrapped_key,
        "a part is recorded too"
    );

    rig.mock.parts.lock()[1].is_deaf = false;
    rig.life.lock().unwrap();
    assert!(is_locked(&rig) && rig.life.wrapped_key() == wrapped_key);
    let later_key = rig.mock.parts.lock()[1].key.clone().unwrap();
    assert!(is_wrong_key(rig.life.unlock(&later_key)));
    assert_eq!(rig.calls_so_far(), ["lock", "lock"]);

    rig.life.unlock(&rig.key()).unwrap();
    assert!(!is_locked(&rig) && rig.life.wrapped_key().is_none());
    assert_eq!(told.try_iter().last(), Some(None));
}

#[test]
fn a_key_that_was_sent_opens_no_later_lock_even_one_that_seals_nothing() {
    for deaf_parts in [1, 2] {
        let (rig, told) = recorded(None);
        rig.life.lock().unwrap();
        let sent = rig.key();
        let set_deaf = |is_deaf| {
            let parts = &mut rig.mock.parts.lock()[..deaf_parts];
            parts.iter_mut().for_each(|part| part.is_deaf = is_deaf);
        };
        set_deaf(true);
        assert_eq!(trouble(rig.life.unlock(&sent)), Trouble::Missed);
        set_deaf(false);
        rig.life.lock().unwrap();
        assert_eq!(told.try_iter().last(), Some(rig.life.wrapped_key()));
        assert!(is_wrong_key(rig.life.unlock(&sent)));
        rig.life.unlock(&rig.key()).unwrap();
    }
}

#[test]
fn a_record_that_cannot_be_kept_fails_the_lock_and_undoes_nothing() {
    let (rig, _) = recorded(None);
    assert!(matches!(rig.life.lock(), Err(LifecycleError::Record(_))));
    assert!(is_locked(&rig));
}

#[test]
fn no_status_and_no_wipe_waits_for_a_lock() {
    let rig = Rig::new(LockSettings::default());
    let (stuck, life) = (rig.mock.locks.write(), rig.life.clone());
    let lock = thread::spawn(move || life.lock());
    rig.wait_for("lock");
    assert!(!is_locked(&rig));
    rig.life.wipe().unwrap();
    drop(stuck);
    lock.join().unwrap().unwrap();
}

#[test]
fn an_overdue_lock_is_tried_until_it_is_whole_whatever_pings_come() {
    // Longer than the time between two tries, so that a ping which counted would prevent the next.
    let (rig, told) = recorded(Some(Duration::from_secs(1)));
    rig.mock.parts.lock()[1].is_deaf = true;
    let _dead_man = rig.life.watch_for_pings().unwrap();
    rig.wait_for("complain");
    assert!(matches!(rig.life.ping(), Err(LifecycleError::LatePing(_))));
    rig.mock.parts.lock()[1].is_deaf = false;
    let start = std::time::Instant::now();
    while !is_locked(&rig) {
        assert!(start.elapsed() < PATIENCE);
        rig.life.ping().unwrap_err();
        thread::sleep(SOON);
    }

    // An unlock starts the time again.
    rig.life.unlock(&rig.key()).unwrap();
    while told.recv_timeout(PATIENCE).unwrap().is_some() {}
    assert!(told.recv_timeout(PATIENCE).unwrap().is_some());
}

#[test]
fn a_dead_man_that_panics_wipes() {
    let (rig, _told) = recorded(Some(SOON));
    *rig.mock.panics.lock() = true;
    let _dead_man = rig.life.watch_for_pings().unwrap();
    rig.wait_for("wipe");
}

#[test]
fn a_dead_man_that_is_dropped_lets_go_of_its_subject() {
    let (
        Rig {
            mock, life, calls, ..
        },
        _told,
    ) = recorded(Some(PATIENCE));
    drop((life.watch_for_pings().unwrap(), life, Arc::into_inner(mock)));
    let end = calls.recv_timeout(PATIENCE / 2);
    assert_eq!(end, Err(std::sync::mpsc::RecvTimeoutError::Disconnected));
}

#[test]
fn sigusr1_locks_and_any_other_signal_wipes_without_waiting_for_that() {
    const NAME: &str = "sigusr1_locks_and_any_other_signal_wipes_without_waiting_for_that";
    if std::env::var_os("IS_THE_CHILD").is_none() {
        // The harness's own threads must block them too.
        let mut child = Command::new("env");
        child.args(["--block-signal=USR1,USR2,TERM", "IS_THE_CHILD=1"]);
        child.arg(std::env::current_exe().unwrap());
        let said = child.args(["--exact", NAME]).output().unwrap();
        let text = String::from_utf8_lossy(&said.stdout);
        return assert!(text.contains("1 passed"), "{said:?}");
    }
    let rig = Rig::new(LockSettings::default());
    Signals::block().unwrap().obey(&rig.life).unwrap();
    let _stuck = rig.mock.locks.write();
    for (signal, call) in [
        (Signal::SIGUSR1, "lock"),
        (Signal::SIGUSR2, "wipe"),
        (Signal::SIGTERM, "wipe"),
    ] {
        kill(Pid::this(), signal).unwrap();
        assert_eq!(rig.calls.recv_timeout(PATIENCE), Ok(call));
    }
}
