//! How the program's threads ask the pager for something. It lies in memory that is not paged.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst};

use memory_backend::space::Source;

use crate::message::Line;
use crate::sys::{self, PAGE_SIZE, word};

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
    exchange: UnsafeCell<Exchange>,
    /// For the holder of a [`Turn`].
    pub line: UnsafeCell<Line>,
    /// The page whose fault tells the pager of a request.
    pub request_page: AtomicUsize,
    /// The process that the pager is in. A child of `vfork` shares the mailbox.
    pub owner: AtomicUsize,
    /// Whether the pager has a seccomp filter of its own.
    pub is_confined: AtomicBool,
    /// Whether the kernel reaps wipers by itself.
    pub wipers_vanish: AtomicBool,
    pub fork_outcome: AtomicU32,
    /// Forks, and returns in the child only once that has a pager. Call it with a [`Turn`], on
    /// `fork_stack`.
    pub fork: extern "C" fn() -> isize,
    pub fork_stack: usize,
}

// SAFETY: the cells are used by the holder of the lock, and by the pager while that holder waits.
unsafe impl Sync for Mailbox {}

/// The sole use of the mailbox. Signals are blocked, since a handler might want it too.
pub struct Turn<'mailbox> {
    mailbox: &'mailbox Mailbox,
    mask: u64,
}

impl Mailbox {
    pub fn new(fork: extern "C" fn() -> isize, fork_stack: usize) -> Self {
        Self {
            lock: 0.into(),
            exchange: Exchange::Answered(None).into(),
            line: Line::default().into(),
            request_page: 0.into(),
            owner: 0.into(),
            is_confined: false.into(),
            wipers_vanish: false.into(),
            fork_outcome: FORKING.into(),
            fork,
            fork_stack,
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
        // SAFETY: it is this thread's turn.
        unsafe { self.send(request) }
    }

    /// # Safety
    /// The calling thread has a [`Turn`].
    pub unsafe fn send(&self, request: Request) -> Option<isize> {
        let page = self.request_page.load(SeqCst);
        let drop_it = [page, PAGE_SIZE, word(libc::MADV_DONTNEED_LOCKED)];
        // SAFETY: the page is for this alone, and the pager is done with the exchange when the read
        // of it ends. The assembly orders the accesses.
        unsafe {
            self.exchange.get().write(Exchange::Asked(request));
            loop {
                if sys::call(libc::SYS_madvise, drop_it) != 0 {
                    let cause = "a seccomp filter forbids madvise, by which the pager is reached";
                    Line::error(cause).write_to(2);
                    sys::exit(1);
                }
                std::arch::asm!("cmp byte ptr [{}], 0", in(reg) page, options(nostack));
                if let Exchange::Answered(answer) = self.exchange.get().read() {
                    return answer;
                }
            }
        }
    }

    /// Answers the request, if there is one.
    ///
    /// # Safety
    /// A thread waits at the request page.
    pub unsafe fn answer(&self, with: impl FnOnce(Request) -> Option<isize>) {
        // SAFETY: that is the thread that wrote the request.
        unsafe {
            if let Exchange::Asked(request) = self.exchange.get().read() {
                self.exchange.get().write(Exchange::Answered(with(request)));
            }
        }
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
