//! How the program's threads ask the pager for something. It lies in memory that is not paged.

use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard};

use memory_backend::space::Source;

use crate::message::Line;
use crate::sys::{self, Glibc, RequestPage, Stack, room, word};

/// Ranges are an address and a length. Both copies of the library are one build, so they agree on
/// the layout.
#[derive(Clone, Copy)]
pub enum Request {
    Mmap([usize; 4]),
    Munmap(usize, usize),
    Mremap([usize; 5]),
    Madvise(usize, usize, i32),
    Brk(usize),
    Mseal(usize, usize),
    /// Answered with the address of the range's first page that `mseal` protects, if there is one.
    FirstImmutable(usize, usize),
    /// Answered with 0 if any of the range is paged.
    Overlaps(usize, usize),
    /// Answered with the size of Clear.
    ClearPages,
    Adopt(usize, usize, Source),
    BeforeUnloading,
    Unloaded(usize, usize),
    /// An address, and the thread whose end releases it. It may be answered with `EAGAIN`.
    Keep(usize, Option<usize>),
    /// The same, for a thread that can ask again later.
    KeepEarly(usize, usize),
    /// Pass on [`Mailbox::line`], which the user has seen already if this is true.
    Report(bool),
    /// Once it has answered 0, the pager stands still until it is told the [`Mailbox::fork_outcome`].
    Fork,
    /// Never answered.
    Exit(i32),
}

enum Exchange {
    Asked(Request),
    /// A system call's result, or `None` if no paged memory is involved.
    Answered(Option<isize>),
}

pub const FORKING: u32 = 0;
pub const FORKED: u32 = 1;
pub const NOT_FORKED: u32 = 2;

pub struct Mailbox {
    /// 0 when free, 1 when held, 2 when also waited for. The pager never takes it.
    lock: AtomicU32,
    /// These three are for the holder of a [`Turn`], and for the pager while that holder waits.
    exchange: Mutex<Exchange>,
    line: Mutex<Line>,
    fork_stack: Mutex<Stack>,
    pub request_page: RequestPage,
    /// The process that the pager is in. A child of `vfork` shares the mailbox.
    pub owner: AtomicUsize,
    /// Whether the pager has a seccomp filter of its own.
    pub is_confined: AtomicBool,
    /// Whether the kernel reaps wipers by itself.
    pub wipers_vanish: AtomicBool,
    pub fork_outcome: AtomicU32,
    fork: extern "C" fn() -> isize,
}

/// The sole use of the mailbox. Signals are blocked, since a handler might want it too.
pub struct Turn<'mailbox> {
    mailbox: &'mailbox Mailbox,
    mask: u64,
}

impl Mailbox {
    pub fn new(fork: extern "C" fn() -> isize, fork_stack: Stack) -> Self {
        Self {
            lock: 0.into(),
            exchange: Exchange::Answered(None).into(),
            line: Line::default().into(),
            request_page: RequestPage::default(),
            owner: 0.into(),
            is_confined: false.into(),
            wipers_vanish: false.into(),
            fork_outcome: FORKING.into(),
            fork,
            fork_stack: fork_stack.into(),
        }
    }

    pub fn turn(&self) -> Turn<'_> {
        let mask = sys::mask_signals(u64::MAX);
        if self.lock.compare_exchange(0, 1, SeqCst, SeqCst).is_err() {
            while self.lock.swap(2, SeqCst) != 0 {
                sys::wait(&self.lock, 2);
            }
        }
        Turn {
            mailbox: self,
            mask,
        }
    }

    pub fn ask(&self, request: Request) -> Option<isize> {
        let _turn = self.turn();
        self.send(request)
    }

    /// For a thread that has a [`Turn`].
    pub fn send(&self, request: Request) -> Option<isize> {
        *take(&self.exchange) = Exchange::Asked(request);
        while self.request_page.touch() {
            if let Ok(&Exchange::Answered(answer)) = self.exchange.try_lock().as_deref() {
                return answer;
            }
        }
        let cause = "a seccomp filter forbids madvise, by which the pager is reached";
        Line::error(cause).write_to(2);
        sys::exit(1)
    }

    pub fn report(&self, line: &Line, user_has_seen_it: bool) {
        let _turn = self.turn();
        *take(&self.line) = *line;
        self.send(Request::Report(user_has_seen_it));
    }

    /// Forks, and returns in the child only once that has a pager.
    pub fn fork(&self, glibc: &Glibc) -> isize {
        let _turn = self.turn();
        glibc.fork(&mut take(&self.fork_stack), self.fork)
    }

    /// Answers the request, if there is one. The pager never waits for a thread that holds the
    /// exchange, which may itself be waiting for a page.
    pub fn answer(&self, with: impl FnOnce(Request) -> Option<isize>) {
        if let Ok(mut exchange) = self.exchange.try_lock()
            && let Exchange::Asked(request) = *exchange
        {
            *exchange = Exchange::Answered(with(request));
        }
    }

    /// That of a [`Request::Report`].
    pub fn line(&self) -> Line {
        *take(&self.line)
    }
}

/// It is free, or held for a moment by the pager. To sleep for it would go through libc and `errno`.
fn take<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    loop {
        match mutex.try_lock() {
            Ok(guard) => return guard,
            Err(_) => std::hint::spin_loop(),
        }
    }
}

impl room::Paging for Mailbox {
    fn map(&self, len: usize) -> isize {
        let access = word(libc::PROT_READ | libc::PROT_WRITE);
        let flags = word(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let start = self.ask(Request::Mmap([0, len, access, flags]));
        start.unwrap_or(sys::failure(libc::ENOMEM))
    }

    fn unmap(&self, start: usize, len: usize) {
        self.ask(Request::Munmap(start, len));
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if self.mailbox.lock.swap(0, SeqCst) == 2 {
            sys::wake(&self.mailbox.lock);
        }
        sys::mask_signals(self.mask);
    }
}
