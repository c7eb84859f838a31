//! One run: the program's calls and the operator's actions, in random order, while threads fault.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use fastrand::Rng;
use libc::*;

use crate::kernel::{Kernel, span};
use crate::seams::{WORLD, World, switch, world};
use crate::space::{Answer, Program, Source, Space, Wake};
use crate::threads::{Shadow, Threads};
use crate::{ActionError, Fatal, KeyRoot, PAGE_SIZE, Protection};

const ACTIONS: usize = 80;
const FRAMES: Range<usize> = 6..12;
/// The scratch frame, and the copy that takes a page into a mapping which is not writable.
const RESERVE: usize = 2;
const WRITABLE: usize = (PROT_READ | PROT_WRITE) as usize;
const ANONYMOUS: usize = (MAP_PRIVATE | MAP_ANONYMOUS) as usize;

pub fn check(runs: usize) {
    for seed in 0..runs as u64 {
        eprintln!("schedule {seed}");
        let mut race = Race::new(seed);
        // Only the killer unwinds. A panic ends the process.
        let _ = catch_unwind(AssertUnwindSafe(|| race.run().unwrap()));
        if race.generation > 0 {
            crate::sys::exit_now(0);
        }
        drop(race);
        drop(WORLD.take());
    }
}

struct Race {
    space: Box<Space>,
    rng: Rng,
    actions_left: usize,
    /// The forks between the first process and this one.
    generation: usize,
}

fn bytes(pages: &Range<usize>) -> (usize, usize) {
    (pages.start * PAGE_SIZE, pages.len() * PAGE_SIZE)
}

fn wipe(space: &mut Space) {
    world(|world| (world.threads.are_dead, world.killer) = (true, None));
    space.wipe();
    world(|world| {
        assert!(
            !world.kernel.holds_plaintext(),
            "plaintext is left by a wipe"
        );
        world.is_over = true;
    });
    assert_eq!(space.stats().warm_keys, 0, "a key is left by a wipe");
}

impl Race {
    fn new(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        WORLD.set(Some(World {
            kernel: Kernel::new(),
            threads: Threads::default(),
            rng: rng.fork(),
            now: Duration::ZERO,
            turns: 0,
            doomed: None,
            killer: None,
            may_kill: false,
            is_over: false,
        }));
        let frames = rng.usize(FRAMES);
        world(|world| world.kernel.bound = frames + RESERVE);
        // SAFETY: its calls reach only the model.
        let mut space = Box::new(Space::new(unsafe { Program::new() }, frames).unwrap());
        let mut protection = Protection::with_root(KeyRoot::Memory);
        protection.seal_idle_after = Some(Duration::from_secs(4));
        protection.rekey_after = Duration::from_secs(8);
        space.protect(protection).unwrap();
        Self {
            space,
            rng,
            actions_left: ACTIONS,
            generation: 0,
        }
    }

    fn run(&mut self) -> Result<(), Fatal> {
        self.adopt()?;
        if self.rng.u8(..3) == 0 {
            // As the wiper does, it takes the space in whatever state the pager has left it.
            let space = &raw mut *self.space;
            let kill = move || {
                wipe(unsafe { &mut *space });
                resume_unwind(Box::new(()));
            };
            world(|world| world.killer = Some((self.rng.usize(1..2000), Box::new(kill))));
        }
        while self.actions_left > 0 {
            self.actions_left -= 1;
            world(|world| (world.may_kill, world.doomed) = (true, None));
            self.act()?;
            world(|world| world.threads.busy.clear());
            let turns = self.rng.usize(..6);
            self.serve(turns)?;
        }
        self.read_every_page()?;
        Ok(wipe(&mut self.space))
    }

    fn act(&mut self) -> Result<(), Fatal> {
        match self.rng.u8(..100) {
            0..25 => self.map(),
            25..35 => self.unmap(),
            35..63 => self.remap(),
            63..78 => self.advise(),
            78..80 => self.fork(),
            80..84 => self.lock(),
            84..89 => self.resize(),
            89..91 => self.space.seal().map(drop),
            91..93 => self.space.rekey().map(Result::unwrap),
            93..96 => {
                let page = self.some_pages().start;
                self.space.keep(page * PAGE_SIZE, None).map(drop)
            }
            _ => Ok(world(|world| world.now += Duration::from_secs(2))),
        }
    }

    fn serve(&mut self, turns: usize) -> Result<(), Fatal> {
        (0..4).for_each(|_| switch());
        world(|world| world.turns = turns);
        while !matches!(self.space.serve_until(None)?, Wake::Readable) {}
        Ok(())
    }

    fn read_every_page(&mut self) -> Result<(), Fatal> {
        world(|world| world.threads.are_quiet = true);
        let is_waiting = || world(|world| world.threads.wanted.iter().any(|it| it.1));
        let pages = world(|world| Vec::from_iter(world.threads.shadow.keys().copied()));
        for page in pages.into_iter().chain([0]) {
            for tries in (0..).take_while(|_| is_waiting()) {
                assert!(tries < 1000, "a thread waits for ever");
                self.serve(1)?;
            }
            world(|world| world.threads.wanted[0] = (page, true));
        }
        Ok(())
    }

    fn some_pages(&mut self) -> Range<usize> {
        let (all, len) = (world(|world| world.kernel.programs()), self.rng.usize(1..6));
        // Half of them are next to a pinned page, or on it.
        let pinned = world(|World { kernel, .. }| {
            let mut frames = kernel.frames.range(all.clone());
            frames
                .find(|(_, frame)| kernel.pinned.contains(frame))
                .map(|(page, _)| *page)
        });
        let first = match pinned.filter(|_| self.rng.bool()) {
            Some(page) => page - self.rng.usize(..3),
            None => self.rng.usize(all.clone()),
        };
        let first = first.clamp(all.start, all.end - len);
        first..first + len
    }

    /// Keeps the threads off `pages` until the action ends. It fails if one waits there.
    fn reserve(&self, pages: &Range<usize>) -> bool {
        world(|world| {
            world.threads.busy.extend(pages.clone());
            world.kernel.faults.range(pages.clone()).next().is_none()
        })
    }

    /// Now and then, makes the kernel refuse the program's next call.
    fn may_doom(&mut self, number: c_long, arguments: [usize; 5]) -> bool {
        let is_doomed = self.rng.u8(..5) == 0;
        world(|world| world.doomed = is_doomed.then_some((number, arguments)));
        is_doomed
    }

    fn adopt(&mut self) -> Result<(), Fatal> {
        let (address, len) = world(
            |World {
                 kernel, threads, ..
             }| {
                let arguments = [0, 12 * PAGE_SIZE, WRITABLE, ANONYMOUS, 0, 0];
                let pages = span(kernel.call(SYS_mmap, arguments).unwrap(), arguments[1]);
                pages
                    .clone()
                    .for_each(|page| threads.renew(page, Shadow::default()));
                for page in pages.clone().step_by(3) {
                    kernel.touch(page..page + 1, PROT_WRITE);
                    threads.write(page, page as u64);
                }
                threads.busy.extend(pages.clone());
                bytes(&pages)
            },
        );
        self.space.adopt(address, len, Source::Anonymous)
    }

    fn map(&mut self) -> Result<(), Fatal> {
        let pages = self.some_pages();
        if !self.reserve(&pages) {
            return Ok(());
        }
        let ((address, len), is_fixed) = (bytes(&pages), self.rng.u8(..3) == 0);
        let flags = ANONYMOUS | if is_fixed { MAP_FIXED as usize } else { 0 };
        let is_doomed = self.may_doom(SYS_mmap, [address, len, WRITABLE, flags, usize::MAX]);
        match self.space.mmap([address, len, WRITABLE, flags])? {
            Answer::Done(Ok(start)) => world(|world| {
                span(start, len).for_each(|page| world.threads.renew(page, Shadow::default()));
            }),
            _ => assert!(is_doomed || !is_fixed, "a sound mmap fails"),
        }
        Ok(())
    }

    fn unmap(&mut self) -> Result<(), Fatal> {
        let pages = self.some_pages();
        if !self.reserve(&pages) {
            return Ok(());
        }
        let (address, len) = bytes(&pages);
        let is_doomed = self.may_doom(SYS_munmap, [address, len, 0, 0, 0]);
        match self.space.munmap(address, len)? {
            Answer::Done(Err(_)) => assert!(is_doomed, "a sound munmap fails"),
            _ => world(|world| world.threads.shadow.retain(|page, _| !pages.contains(page))),
        }
        Ok(())
    }

    fn remap(&mut self) -> Result<(), Fatal> {
        let (source, mut target) = (self.some_pages(), self.some_pages());
        let how = [
            0,
            MREMAP_FIXED,
            MREMAP_DONTUNMAP,
            MREMAP_FIXED | MREMAP_DONTUNMAP,
        ];
        let flags = match self.rng.usize(..6) {
            5 => 0,
            nth => MREMAP_MAYMOVE | how[nth % 4],
        };
        if flags & MREMAP_DONTUNMAP != 0 || self.rng.u8(..4) == 0 {
            target.end = target.start + source.len();
        }
        let replaced = if flags & MREMAP_FIXED != 0 {
            target.clone()
        } else {
            0..0
        };
        let fits = target.end <= world(|world| world.kernel.programs().end);
        if !fits || !self.reserve(&source) || !self.reserve(&replaced) {
            return Ok(());
        }
        let ((from, old_len), (to, new_len)) = (bytes(&source), bytes(&target));
        let arguments = [from, old_len, new_len, flags as usize, to];
        self.may_doom(SYS_mremap, arguments);
        // A pinned frame moves before the table knows, so a wipe just then would miss it.
        world(|world| world.may_kill = world.kernel.pinned.is_empty());
        let answer = self.space.mremap(arguments)?;

        world(
            |World {
                 kernel, threads, ..
             }| {
                let cut = source.start + target.len()..source.end;
                let Answer::Done(Ok(start)) = answer else {
                    let may_go = |page: &usize| cut.contains(page) || replaced.contains(page);
                    return threads
                        .shadow
                        .retain(|page, _| !may_go(page) || kernel.pages.contains_key(page));
                };
                let old = Vec::from_iter(source.clone().map(|page| threads.shadow.remove(&page)));
                for (nth, page) in span(start, new_len).enumerate() {
                    match old.get(nth) {
                        Some(shadow) => threads.shadow.extend(shadow.map(|it| (page, it))),
                        // A kernel would take pages that differ for two mappings, and refuse.
                        None if start == from => threads.renew(page, old[0].unwrap()),
                        None => threads.renew(page, old[old.len() - 1].unwrap()),
                    }
                }
                for (page, shadow) in source.zip(old).filter(|_| flags & MREMAP_DONTUNMAP != 0) {
                    threads.renew(page, shadow.unwrap());
                }
            },
        );
        Ok(())
    }

    fn advise(&mut self) -> Result<(), Fatal> {
        let all = [
            MADV_DONTNEED,
            MADV_FREE,
            MADV_WIPEONFORK,
            MADV_KEEPONFORK,
            MADV_DONTFORK,
            MADV_DOFORK,
        ];
        let (pages, advice) = (self.some_pages(), all[self.rng.usize(..8) % all.len()]);
        let (address, len) = bytes(&pages);
        self.reserve(&pages);
        self.space.madvise(address, len, advice)?;
        world(|World { threads, .. }| {
            for page in pages {
                let Some(shadow) = threads.shadow.get_mut(&page) else {
                    continue;
                };
                match advice {
                    MADV_WIPEONFORK | MADV_KEEPONFORK => {
                        shadow.wipe_on_fork = advice == MADV_WIPEONFORK
                    }
                    MADV_DONTFORK | MADV_DOFORK => shadow.dont_fork = advice == MADV_DONTFORK,
                    _ => {
                        let like = *shadow;
                        threads.renew(page, like);
                    }
                }
            }
        });
        Ok(())
    }

    /// The process really forks, so both sides go on, each with a copy of the model.
    fn fork(&mut self) -> Result<(), Fatal> {
        // What is written during a fork to a page that stays in Clear may miss the child.
        world(
            |World {
                 kernel, threads, ..
             }| {
                threads.is_forking = true;
                threads.busy.extend(kernel.frames.keys());
            },
        );
        self.space.prepare_fork()?.unwrap();
        let child = unsafe { fork() };
        world(|world| world.threads.is_forking = false);
        if child == 0 {
            (self.generation, self.actions_left) = (self.generation + 1, self.actions_left.min(12));
            world(|world| {
                world.kernel.become_child();
                world.threads.become_child();
                // It has no wiper yet.
                world.may_kill = false;
            });
            return self.space.take_over();
        }
        let mut status = -1;
        unsafe { waitpid(child, &mut status, 0) };
        assert!(WIFEXITED(status), "a child is killed: {status}");
        if status != 0 {
            // It has said why.
            crate::sys::exit_now(1);
        }
        Ok(self.space.end_fork(true))
    }

    fn lock(&mut self) -> Result<(), Fatal> {
        let key = [self.rng.u8(1..); 32];
        let mut outcome = self.space.lock(&key)?;
        while outcome == Err(ActionError::Pinned) && self.rng.u8(..8) > 0 {
            self.serve(1)?;
            world(|world| world.threads.unpin(&mut world.kernel, &mut world.rng));
            outcome = self.space.finish_lock()?;
        }
        self.serve(2)?;
        if outcome != Err(ActionError::Pinned) {
            assert_eq!(outcome, Ok(()));
            let is_left = world(|world| world.kernel.holds_plaintext());
            assert!(!is_left, "plaintext is left by a lock");
            assert_eq!(self.space.stats().warm_keys, 0, "a key is left by a lock");
        }
        assert_eq!(self.space.unlock(&[0; 32])?, Err(ActionError::WrongKey));
        self.space.unlock(&key).map(Result::unwrap)
    }

    fn resize(&mut self) -> Result<(), Fatal> {
        let frames = self.rng.usize(FRAMES);
        if self.space.resize(frames)?.is_ok() {
            world(|world| {
                world.kernel.bound = frames + RESERVE;
                world.kernel.check_bound();
            });
        }
        Ok(())
    }
}
