//! What the copy calls in place of libc. Memory outside the model's window is the real kernel's.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::fd::BorrowedFd;
use std::time::Duration;

use ::libc::{EAGAIN, EEXIST, ENOMEM, PROT_READ, PROT_WRITE, c_long};
use fastrand::Rng;
use linux_raw_sys::general::uffd_msg;
use linux_raw_sys::ioctl::{UFFDIO_COPY, UFFDIO_REGISTER, UFFDIO_UNREGISTER, UFFDIO_WAKE};

use crate::kernel::{Kernel, span};
use crate::policy::budget::Budget;
use crate::sys::mapping::Mapping;
use crate::threads::Threads;
use crate::{PAGE_SIZE, ResizeError, SetupError};

const UFFDIO_MOVE: u32 = 0xC028_AA05;

/// All that is outside the pager.
pub struct World {
    pub kernel: Kernel,
    pub threads: Threads,
    pub rng: Rng,
    pub now: Duration,
    /// The rounds that are left to the pager's loop.
    pub turns: usize,
    /// A call that is to fail, by its number and its first five arguments.
    pub doomed: Option<(c_long, [usize; 5])>,
    /// What kills the pager, after so many more of its steps.
    pub killer: Option<(usize, Box<dyn FnOnce()>)>,
    /// While this is false, the killer waits.
    pub may_kill: bool,
    /// No call does anything any more.
    pub is_over: bool,
}

thread_local! {
    pub static WORLD: RefCell<Option<World>> = const { RefCell::new(None) };
    static MAPS_IN_THE_MODEL: Cell<bool> = const { Cell::new(false) };
}

pub fn world<T>(work: impl FnOnce(&mut World) -> T) -> T {
    WORLD.with_borrow_mut(|world| work(world.as_mut().unwrap()))
}

fn is_in_the_model<T>(address: *const T) -> bool {
    let has = |world: &World| {
        world
            .kernel
            .window()
            .contains(&(address.addr() / PAGE_SIZE))
    };
    WORLD.with_borrow(|world| world.as_ref().is_some_and(has))
}

/// The program may run here, and the pager may be killed.
pub fn switch() {
    let killer = world(|world| {
        while world.rng.bool() {
            world.threads.step(&mut world.kernel, &mut world.rng);
        }
        let (steps, _) = world.killer.as_mut().filter(|_| world.may_kill)?;
        *steps -= 1;
        world.killer.take_if(|(steps, _)| *steps == 0)
    });
    killer.into_iter().for_each(|(_, kill)| kill());
}

/// One indivisible step of the kernel's, with a result as libc gives it.
fn step(work: impl FnOnce(&mut World) -> Result<usize, i32>) -> c_long {
    if world(|world| world.is_over) {
        return 0;
    }
    switch();
    let result = world(work);
    switch();
    result.map_or_else(
        |errno| {
            unsafe { *::libc::__errno_location() = errno };
            -1
        },
        |value| value as c_long,
    )
}

pub fn call(number: c_long, arguments: [usize; 6]) -> c_long {
    step(|world| {
        match world
            .doomed
            .take_if(|it| it.0 == number && it.1 == arguments[..5])
        {
            Some(_) => Err(ENOMEM),
            None => world.kernel.call(number, arguments),
        }
    })
}

/// Each of these requests is a row of words.
pub unsafe fn ioctl(request: u32, words: *mut usize) -> i32 {
    let word = |nth| unsafe { *words.add(nth) };
    step(|World { kernel, rng, .. }| {
        let range = || span(word(0), word(1));
        let one = match request {
            UFFDIO_REGISTER => {
                return kernel
                    .change(range(), |it| it.is_watched = true)
                    .map(|()| 0);
            }
            UFFDIO_UNREGISTER => {
                return kernel
                    .change(range(), |it| it.is_watched = false)
                    .map(|()| 0);
            }
            UFFDIO_WAKE => return Ok((kernel.wake(range()), 0).1),
            UFFDIO_MOVE => Kernel::move_one,
            UFFDIO_COPY => Kernel::copy_one,
            _ => panic!("the model has no ioctl {request:#x}"),
        };
        let [to, from, len] = [0, 1, 2].map(|nth| word(nth) / PAGE_SIZE);
        one(kernel, from, to, len)?;
        // It may stop short anywhere.
        let more = |&nth: &usize| rng.u8(..4) > 0 && one(kernel, from + nth, to + nth, 1).is_ok();
        let done = 1 + (1..len).take_while(more).count();
        // Some kernels misreport a move.
        if request == UFFDIO_MOVE && rng.u8(..16) == 0 {
            return Err(EEXIST);
        }
        kernel.wake(to..to + done);
        unsafe { *words.add(4) = done * PAGE_SIZE };
        if done < len { Err(EAGAIN) } else { Ok(0) }
    }) as i32
}

pub fn handshake() -> Result<(File, u64), SetupError> {
    Ok((File::open("/dev/null").unwrap(), u64::MAX))
}

pub fn read_faults(messages: &mut [u8]) -> io::Result<usize> {
    let count = step(|world| {
        let untold = world.kernel.faults.iter_mut().filter(|(_, told)| !**told);
        let pairs = messages.chunks_mut(size_of::<uffd_msg>()).zip(untold);
        let told = pairs.map(|(message, (page, is_told))| {
            *is_told = true;
            let address = &mut message[offset_of!(uffd_msg, arg.pagefault.address)..][..8];
            address.copy_from_slice(&(page * PAGE_SIZE).to_ne_bytes());
        });
        Ok(told.count())
    });
    Ok(count as usize * size_of::<uffd_msg>())
}

/// There may be faults for as long as the pager has turns. Then the other file is readable.
pub fn wait_for(files: [Option<BorrowedFd<'_>>; 2], _: Duration) -> io::Result<[bool; 2]> {
    world(|world| {
        let goes_on = world.turns > 0 && files[0].is_some();
        world.turns -= usize::from(goes_on);
        Ok([goes_on, !goes_on])
    })
}

/// Far below the floor, so that a few pages race for the frames.
pub fn budget(frames: usize) -> Result<Budget, ResizeError> {
    let mut budget = Budget::tiny(frames, 4);
    budget.is_for_a_process = true;
    Ok(budget)
}

#[derive(Clone, Copy)]
pub struct Instant(Duration);

impl Instant {
    /// The model of a region has no world, and its clock stands still.
    pub fn now() -> Self {
        Self(WORLD.with_borrow(|world| world.as_ref().map_or(Duration::ZERO, |it| it.now)))
    }

    pub fn elapsed(self) -> Duration {
        Self::now().0 - self.0
    }
}

pub fn sleep(time: Duration) {
    world(|world| world.now += time);
    switch();
}

pub fn wait_until(patience: Duration, mut done: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !done() {
        if start.elapsed() >= patience {
            return false;
        }
        sleep(Duration::from_micros(100));
    }
    true
}

pub fn in_the_model<T>(map: fn(usize) -> T, pages: usize) -> T {
    MAPS_IN_THE_MODEL.set(true);
    map(pages)
}

pub fn anonymous(pages: usize) -> io::Result<Mapping> {
    in_the_model(Mapping::anonymous, pages)
}

fn touch(start: *const u8, len: usize, access: i32) {
    if is_in_the_model(start) && !world(|world| world.is_over) {
        world(|world| world.kernel.touch(span(start.addr(), len), access));
    }
}

pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    touch(from, len, PROT_READ);
    touch(to, len, PROT_WRITE);
    unsafe { std::ptr::copy(from, to, len) }
}

pub unsafe fn borrow<'a>(start: *mut u8, len: usize) -> &'a mut [u8] {
    touch(start, len, PROT_WRITE);
    unsafe { std::slice::from_raw_parts_mut(start, len) }
}

/// For `Mapping`.
pub mod libc {
    pub use ::libc::*;

    use super::{MAPS_IN_THE_MODEL, PAGE_SIZE, call, is_in_the_model, span, step, touch};

    macro_rules! on_a_range {
        ($name:ident, $number:ident $(, $last:ident: $type:ty)?) => {
            pub unsafe fn $name(start: *mut c_void, len: usize $(, $last: $type)?) -> i32 {
                match is_in_the_model(start) {
                    true => call($number, [start.addr(), len, 0 $(+ $last as usize)?, 0, 0, 0]) as i32,
                    false => unsafe { ::libc::$name(start, len $(, $last)?) },
                }
            }
        };
    }

    on_a_range!(madvise, SYS_madvise, advice: i32);
    on_a_range!(mlock2, SYS_mlock2, flags: u32);
    on_a_range!(munlock, SYS_munlock);
    on_a_range!(munmap, SYS_munmap);

    pub unsafe fn mmap(
        at: *mut c_void,
        len: usize,
        access: i32,
        flags: i32,
        file: i32,
        offset: i64,
    ) -> *mut c_void {
        match MAPS_IN_THE_MODEL.take() {
            true => step(|world| Ok(world.kernel.map_own(len / PAGE_SIZE))) as *mut c_void,
            false => unsafe { ::libc::mmap(at, len, access, flags, file, offset) },
        }
    }

    pub unsafe fn mincore(start: *mut c_void, len: usize, out: *mut u8) -> i32 {
        if !is_in_the_model(start) {
            return unsafe { ::libc::mincore(start, len, out) };
        }
        step(|world| {
            for (nth, page) in span(start.addr(), len).enumerate() {
                world.kernel.pages.get(&page).ok_or(ENOMEM)?;
                unsafe { *out.add(nth) = world.kernel.frames.contains_key(&page).into() };
            }
            Ok(0)
        }) as i32
    }

    pub unsafe fn explicit_bzero(start: *mut c_void, len: usize) {
        touch(start.cast(), len, PROT_WRITE);
        unsafe { ::libc::explicit_bzero(start, len) }
    }
}
