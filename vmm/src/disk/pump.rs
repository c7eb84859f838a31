//! Moves a disk's data through the cipher, on every core, and past the host's cache.

use std::fs::File;
use std::io::Write;
use std::thread;

use luks::{ReadAt, runs_of_data};
use memory_backend::PAGE_SIZE;
use parking_lot::{Condvar, Mutex};
use virtio_devices::block::{Disk, DiskError, Staging};

use super::{Canceller, CommandError};

const CHUNK: usize = 2 << 20;
/// So many zeros in a row are left as a hole.
const HOLE: usize = 16 << 10;
/// For each core: while one has it, the others wait for the disks.
const THREADS: usize = 3;
const MOST_THREADS: usize = 24;

/// A disk, and the place in its file where the data starts.
pub(super) type Data<'a> = (&'a Disk, u64);
/// Gets the bytes so far, and all of them.
pub(super) type Progress<'a> = &'a mut (dyn FnMut(u64, u64) + Send);
/// Changes whole sectors, which lie at this offset in the data.
pub(super) type Cipher<'a> = &'a (dyn Fn(&mut [u8], u64) -> Result<(), CommandError> + Sync);

#[derive(Clone, Copy)]
pub(super) enum Sink<'a> {
    /// It is long enough, and all holes.
    Disk(Data<'a>),
    Stream(&'a File),
}

pub(super) struct Pump<'a> {
    /// It reads as zeros past its end.
    pub(super) from: Data<'a>,
    pub(super) len: u64,
    pub(super) cipher: Cipher<'a>,
    /// Whether the cipher leaves zeros as they are.
    pub(super) keeps_holes: bool,
    pub(super) to: Sink<'a>,
    pub(super) canceller: &'a Canceller,
}

#[derive(Default)]
struct State {
    /// The offset of the next chunk to be taken, and of the next that a stream is to get.
    next: u64,
    streamed: u64,
    failure: Option<CommandError>,
}

impl Pump<'_> {
    /// Returns when a disk has all of it durably.
    pub(super) fn run(&self, progress: Progress<'_>) -> Result<(), CommandError> {
        let (state, turn, progress) = (
            Mutex::<State>::default(),
            Condvar::new(),
            Mutex::new(progress),
        );
        let work = || {
            let mut staging = Staging::default();
            while let Some(offset) = self.take(&state, &progress) {
                if let Err(error) = self.pass(offset, &mut staging, (&state, &turn)) {
                    state.lock().failure.get_or_insert(error);
                    turn.notify_all();
                }
            }
        };
        let cores = thread::available_parallelism().map_or(1, usize::from);
        thread::scope(|scope| {
            // Fewer will do.
            (1..(THREADS * cores).min(MOST_THREADS))
                .for_each(|_| _ = thread::Builder::new().spawn_scoped(scope, work));
            work();
        });
        state.into_inner().failure.map_or(Ok(()), Err)?;
        if let Sink::Disk((disk, _)) = self.to {
            disk.flush()
                .map_err(|error| CommandError::Write(disk.path().into(), error))?;
        }
        progress.into_inner()(self.len, self.len);
        self.canceller.check()
    }

    fn take(&self, state: &Mutex<State>, progress: &Mutex<Progress<'_>>) -> Option<u64> {
        let (mut state, (disk, start)) = (state.lock(), self.from);
        if self.keeps_holes && matches!(self.to, Sink::Disk(_)) {
            let place = Some(start + state.next).filter(|&it| it < disk.size());
            let data = disk.next_data(place?)? - start;
            state.next = data - data % CHUNK as u64;
        }
        let offset = Some(state.next).filter(|&it| it < self.len && state.failure.is_none())?;
        state.next += CHUNK as u64;
        progress.lock()(offset, self.len);
        Some(offset)
    }

    fn pass(
        &self,
        offset: u64,
        staging: &mut Staging,
        (state, turn): (&Mutex<State>, &Condvar),
    ) -> Result<(), CommandError> {
        self.canceller.check()?;
        let len = usize::try_from(self.len - offset)
            .unwrap_or(CHUNK)
            .min(CHUNK);
        let (room, (from, start)) = (staging.room(len.next_multiple_of(PAGE_SIZE)), self.from);
        from.read(room, start + offset)
            .map_err(|error| DiskError::new(from.path(), error))?;
        room[len..].fill(0);
        (self.cipher)(&mut room[..len], offset)?;
        match self.to {
            Sink::Disk((to, start)) => runs_of_data(room, HOLE)
                .try_for_each(|(at, run)| to.write(run, start + offset + at as u64))
                .map_err(|error| CommandError::Write(to.path().into(), error)),
            Sink::Stream(mut to) => {
                let mut held = state.lock();
                turn.wait_while(&mut held, |it| it.streamed < offset && it.failure.is_none());
                if held.failure.is_none() {
                    drop(held);
                    to.write_all(&room[..len])
                        .map_err(|error| CommandError::Write("the output".into(), error))?;
                    state.lock().streamed += len as u64;
                    turn.notify_all();
                }
                Ok(())
            }
        }
    }
}
