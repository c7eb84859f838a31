//! The threads of another process. They come and go: a VMM's `thrash` thread, for one, ends with
//! its warning, at a time that depends on the machine's speed.

use std::fs;

use nix::unistd::Pid;

use crate::eventually;

/// A thread, which may have ended since it was listed.
#[derive(Debug)]
pub struct Thread {
    /// Its id.
    pub id: Pid,
    status: String,
}

impl Thread {
    /// A value from its `status` file, such as that of `Name` or `State`.
    #[track_caller]
    pub fn field(&self, name: &str) -> &str {
        let mut lines = self.status.lines();
        let value = lines.find_map(|line| line.strip_prefix(name)?.strip_prefix(":\t"));
        value.unwrap_or_else(|| panic!("no {name} in {}", self.status))
    }
}

/// Waits until no thread of `process` is running or about to. It has then done all that it was asked
/// and is going to do, however slow the machine.
pub fn until_at_rest(process: u32) {
    let sleeps = || {
        let count = |thread: Thread| {
            let is_asleep = !thread.field("State").starts_with('R');
            is_asleep.then(|| thread.field("voluntary_ctxt_switches").to_owned())
        };
        let counts = threads_of(process).into_iter().map(count);
        counts.collect::<Option<Vec<_>>>()
    };
    // A listing takes time, in which one thread can hand its work to another.
    eventually("the threads to rest", || {
        (sleeps()? == sleeps()?).then_some(())
    });
}

/// Every thread of `process`.
pub fn threads_of(process: u32) -> Vec<Thread> {
    let ids = || -> Vec<i32> {
        let entries = fs::read_dir(format!("/proc/{process}/task")).expect("the process exists");
        let id = |entry: fs::DirEntry| entry.file_name().to_str()?.parse().ok();
        entries.flatten().filter_map(id).collect()
    };
    let describe = |&id: &i32| {
        let status = fs::read_to_string(format!("/proc/{process}/task/{id}/status")).ok()?;
        let id = Pid::from_raw(id);
        Some(Thread { id, status })
    };
    // One that ends during a listing can make the kernel leave out another, so it is taken twice.
    eventually("the threads to hold still", || {
        let listed = ids();
        let threads = listed.iter().map(describe).collect::<Option<_>>()?;
        (ids() == listed).then_some(threads)
    })
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::thread;
    use std::time::Duration;

    use super::*;

    #[test]
    fn threads_that_end_meanwhile_hide_none_that_stays() {
        for _ in 0..5 {
            let start = &Barrier::new(201);
            thread::scope(|scope| {
                for turn in 0..200 {
                    scope.spawn(move || {
                        start.wait();
                        thread::sleep(Duration::from_micros(100) * turn);
                    });
                }
                start.wait();
                let threads = threads_of(std::process::id());
                let own = threads.iter().find(|it| it.id == nix::unistd::gettid());
                assert_eq!(own.unwrap().field("State"), "R (running)");
            });
        }
    }
}
