//! Adds up what the pagers and the kernel say of each process.

use std::cmp::Reverse;
use std::io;
use std::ops::Range;

use control::{ProcessStatus, ProgramStatus};
use memory_backend::{KeyRoot, PAGE_SIZE, SECTION_PAGES, Stats};
use process::launch::link::{self, Answer, Task};

use crate::accounts::{Account, SharedFiles};
use crate::census::Process;
use crate::links::{Miss, Outcome};
use crate::program::Program;

impl Program {
    /// A process that does not answer is given its last counters, and the most that the kernel's allow.
    pub(crate) fn status(&self) -> io::Result<(Stats, ProgramStatus)> {
        let processes = self.processes()?;
        let linked = self.links.processes();
        let linked = Vec::from_iter(processes.iter().filter(|p| linked.contains(&p.id)).cloned());
        let mut outcomes = self.links.ask(&linked, Task::Status);

        let (mut files, mut all_stats) = (SharedFiles::default(), Vec::new());
        let mut accounts = Vec::new();
        let has_memory = |process: &&Process| process.is_still_there() && !process.borrows_memory();
        for process in processes.iter().filter(has_memory) {
            let has_answered = matches!(outcomes.get(&process.id), Some(Ok(_)));
            let mut stats = self.links.stats_of(process.id).unwrap_or_default();
            let reported = has_answered.then_some(stats.resident);
            let count = |addresses| has_answered.then(|| self.count_present(process, addresses))?;
            let mut account = Account::of(process, reported, &mut files, &count);
            account.paged = account.paged.max(reported.unwrap_or(0));
            if !has_answered {
                (stats.resident, stats.peak) = (account.paged, stats.peak.max(account.paged));
                stats.crypt = account.pagers;
                if self.first.key_root != KeyRoot::Cpu && !self.is_known_to_be_locked(process) {
                    stats.exposed = stats.crypt;
                    stats.warm_keys = stats.warm_keys.max(stats.crypt.div_ceil(SECTION_PAGES));
                }
            }
            all_stats.push(stats);
            accounts.push((process, account));
        }

        let mut status = ProgramStatus::default();
        (status.unprotected, status.errors) = (files.total(), self.links.complaints());
        for (process, account) in accounts {
            status.resident_total += account.paged;
            let has_pager = || process.threads().iter().any(Process::is_a_pager);
            if !outcomes.contains_key(&process.id) && has_pager() {
                outcomes.insert(process.id, Err(Miss::NoLink));
            }
            status.unprotected += account.private.values().sum::<usize>();
            status.processes.push(describe(
                process,
                account,
                &files,
                outcomes.get(&process.id),
            ));
        }
        let mut stats = link::combine(all_stats);
        let range = self.links.clear_pages();
        stats.pages = stats.pages.max(range.least());
        // A nested `cryptvmm exec` has a size of its own.
        let most = stats.most_pages;
        range.count_into(&mut stats);
        stats.most_pages = stats.most_pages.max(most);
        Ok((stats, status))
    }

    fn count_present(&self, process: &Process, addresses: Range<usize>) -> Option<usize> {
        let task = Task::CountPresent {
            address: addresses.start,
            len: addresses.len(),
        };
        let mut outcomes = self.links.ask(std::slice::from_ref(process), task);
        match outcomes.remove(&process.id)? {
            Ok(Answer::Present(pages)) => Some(pages),
            _ => None,
        }
    }
}

fn describe(
    process: &Process,
    account: Account,
    files: &SharedFiles,
    outcome: Option<&Outcome>,
) -> ProcessStatus {
    let mut kinds = account.private;
    for (file, kind) in account.shared {
        *kinds.entry(kind).or_default() += files.pages_of(file);
    }
    let mut kinds = Vec::from_iter(kinds.into_iter().filter(|&(_, pages)| pages > 0));
    kinds.sort_by_key(|&(_, pages)| Reverse(pages));
    let why = kinds
        .iter()
        .map(|(kind, pages)| format!("{} in {}", size(*pages), kind.words()));

    let mut status = ProcessStatus::default();
    (status.pid, status.command) = (process.id, process.command.clone());
    status.resident = account.paged;
    status.unprotected = kinds.iter().map(|(_, pages)| pages).sum();
    status.why = Vec::from_iter(why).join("; ");
    status.trouble = outcome
        .and_then(|outcome| outcome.as_ref().err())
        .map(|miss| format!("it {miss}"));
    status
}

fn size(pages: usize) -> String {
    match pages * (PAGE_SIZE >> 10) {
        kib @ ..1024 => format!("{kib} KiB"),
        kib => format!("{:.1} MiB", kib as f64 / 1024.0),
    }
}
