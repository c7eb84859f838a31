//! Where OpenSSL allocates: in a [`Heap`] while the thread is using one, and otherwise on the
//! ordinary heap, where what it frees is wiped.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::io;
use std::ops::Range;
use std::ptr::null_mut;

use memory_backend::{PAGE_SIZE, Secret};

type Object = *mut c_void;

/// An RSA key of 4096 bits takes about a third of it while it signs.
const ROOM: usize = 96 << 10;
const ALIGNMENT: usize = 16;
/// The longest key in its stored form.
pub(crate) const LONGEST_KEY: usize = PAGE_SIZE;

/// The parts of a heap that are allocated, in rising order.
pub(super) type Blocks = Vec<Range<usize>>;

/// Secret memory at a fixed address, so that objects which are taken out can be put back.
pub(super) struct Heap {
    /// [`ROOM`] for the blocks, and then a page for a key in its stored form.
    memory: Secret,
    /// How much of each of those two parts needs a wipe.
    dirty: [usize; 2],
}

/// What the allocator knows while a heap is in use.
struct Allocator {
    base: *mut u8,
    blocks: Blocks,
    dirty: usize,
}

thread_local! {
    static ALLOCATOR: Cell<*mut Allocator> = const { Cell::new(null_mut()) };
}

impl Heap {
    /// The most that stays allocated between two operations.
    pub(super) const LONGEST_IMAGE: usize = 6 * PAGE_SIZE;

    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            memory: Secret::new(ROOM + LONGEST_KEY)?,
            dirty: [0; 2],
        })
    }

    /// Takes a copy of a key in its stored form.
    pub(super) fn put_key(&mut self, key: &[u8]) {
        self.dirty[1] = key.len();
        self.memory[ROOM..][..key.len()].copy_from_slice(key);
    }

    /// Copies an *image*, which is all of `blocks` one after another, to where they belong.
    pub(super) fn unpack(&mut self, blocks: &Blocks, mut image: &[u8]) {
        for block in blocks {
            self.dirty[0] = self.dirty[0].max(block.end);
            self.memory[block.clone()].copy_from_slice(&image[..block.len()]);
            image = &image[block.len()..];
        }
    }

    /// Makes the image of `blocks`.
    pub(super) fn pack(&self, blocks: &Blocks, mut image: &mut [u8]) {
        for block in blocks {
            image[..block.len()].copy_from_slice(&self.memory[block.clone()]);
            image = &mut image[block.len()..];
        }
    }

    pub(super) fn image_len(blocks: &Blocks) -> usize {
        blocks.iter().map(Range::len).sum()
    }

    /// Runs `work`, which gets what [`Self::put_key`] did, with all that OpenSSL allocates going in
    /// among `blocks`.
    pub(super) fn allocate_in<T>(
        &mut self,
        blocks: &mut Blocks,
        work: impl FnOnce(&[u8]) -> T,
    ) -> T {
        let (room, key) = self.memory.split_at_mut(ROOM);
        let mut allocator = Allocator {
            base: room.as_mut_ptr(),
            blocks: std::mem::take(blocks),
            dirty: self.dirty[0],
        };
        // Until it is known better.
        self.dirty[0] = ROOM;
        let result = with_allocator(&raw mut allocator, || work(&key[..self.dirty[1]]));
        (*blocks, self.dirty[0]) = (allocator.blocks, allocator.dirty);
        result
    }

    pub(super) fn wipe(&mut self) {
        let [blocks, key] = std::mem::take(&mut self.dirty);
        self.memory.wipe(0..blocks);
        self.memory.wipe(ROOM..ROOM + key);
    }
}

/// Runs `work`, which handles nothing secret, on the ordinary heap. OpenSSL may keep what it likes.
pub(super) fn on_ordinary_heap<T>(work: impl FnOnce() -> T) -> T {
    with_allocator(null_mut(), work)
}

fn with_allocator<T>(allocator: *mut Allocator, work: impl FnOnce() -> T) -> T {
    struct Restore(*mut Allocator);
    impl Drop for Restore {
        fn drop(&mut self) {
            ALLOCATOR.set(self.0);
        }
    }
    let _restore = Restore(ALLOCATOR.replace(allocator));
    work()
}

impl Allocator {
    /// Above the last block or, with no room there, in the first gap.
    fn allocate(&mut self, len: usize) -> Option<usize> {
        let (len, blocks) = (
            len.max(1).checked_next_multiple_of(ALIGNMENT)?,
            &self.blocks,
        );
        let gap_before = |index: usize| {
            let start = index.checked_sub(1).map_or(0, |before| blocks[before].end);
            let end = blocks.get(index).map_or(ROOM, |after| after.start);
            (end - start >= len).then_some((index, start))
        };
        let (index, start) =
            gap_before(blocks.len()).or_else(|| (0..blocks.len()).find_map(gap_before))?;
        self.blocks.insert(index, start..start + len);
        self.dirty = self.dirty.max(start + len);
        Some(start)
    }

    fn index_of(&self, object: Object) -> Option<usize> {
        let start = object.addr().checked_sub(self.base.addr())?;
        let found = self
            .blocks
            .binary_search_by_key(&start, |block| block.start);
        found.ok()
    }
}

/// The thread's allocator, if it has one.
fn allocator<T>(work: impl FnOnce(&mut Allocator) -> Option<T>) -> Option<T> {
    // SAFETY: `with_allocator` keeps it valid, and nothing else uses it meanwhile.
    work(unsafe { ALLOCATOR.get().as_mut() }?)
}

pub(super) unsafe extern "C" fn allocate(len: usize, _: *const c_char, _: c_int) -> Object {
    let in_heap = |allocator: &mut Allocator| {
        let start = allocator.allocate(len);
        Some(start.map_or(null_mut(), |start| {
            allocator.base.wrapping_add(start).cast()
        }))
    };
    // SAFETY: `malloc` takes any size.
    allocator(in_heap).unwrap_or_else(|| unsafe { libc::malloc(len) })
}

pub(super) unsafe extern "C" fn reallocate(
    old: Object,
    len: usize,
    file: *const c_char,
    line: c_int,
) -> Object {
    let in_heap = allocator(|allocator| Some(allocator.blocks[allocator.index_of(old)?].len()));
    // SAFETY: OpenSSL passes null or a block of ours, and the copy is within both.
    unsafe {
        let new = match (len, in_heap) {
            (0, _) => null_mut(),
            // What OpenSSL keeps on the ordinary heap must not move into one that is taken away.
            (_, None) if !old.is_null() => on_ordinary_heap(|| allocate(len, file, line)),
            _ => allocate(len, file, line),
        };
        if !old.is_null() && !new.is_null() {
            let old_len = in_heap.unwrap_or_else(|| libc::malloc_usable_size(old));
            new.copy_from_nonoverlapping(old, old_len.min(len));
        }
        if len == 0 || !new.is_null() {
            free(old, file, line);
        }
        new
    }
}

pub(super) unsafe extern "C" fn free(object: Object, _: *const c_char, _: c_int) {
    let freed = allocator(|allocator| {
        allocator
            .index_of(object)
            .map(|index| allocator.blocks.remove(index))
    });
    if freed.is_none() && !object.is_null() {
        // SAFETY: OpenSSL passes only blocks of ours, and this one is `malloc`'s.
        unsafe {
            libc::explicit_bzero(object, libc::malloc_usable_size(object));
            libc::free(object);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ptr::null;

    use super::*;

    #[test]
    fn blocks_keep_their_bytes_through_growth_a_full_heap_and_a_trip_through_the_image() {
        let (mut heap, mut blocks) = (Heap::new().unwrap(), Blocks::new());
        let (mut rng, mut live) = (
            fastrand::Rng::with_seed(1),
            Vec::<(Object, usize, u8)>::new(),
        );
        let mut refusals = 0;
        for _ in 0..200 {
            // SAFETY: each block is used only while it is allocated, and within its length.
            heap.allocate_in(&mut blocks, |_| unsafe {
                for step in 0..100 {
                    let old =
                        (!live.is_empty() && rng.u8(..3) == 0).then(|| rng.usize(..live.len()));
                    let (old, had, mark) =
                        old.map_or((null_mut(), 0, step), |i| live.swap_remove(i));
                    let len = rng.usize(1..3000);
                    let new = reallocate(old, len, null(), 0);
                    if new.is_null() {
                        refusals += 1;
                        free(old, null(), 0);
                        continue;
                    }
                    let bytes = std::slice::from_raw_parts_mut(new.cast::<u8>(), len);
                    assert!(bytes.iter().take(had).all(|&byte| byte == mark));
                    bytes.fill(mark);
                    live.push((new, len, mark));
                }
                rng.shuffle(&mut live);
                live.drain(5..).for_each(|block| free(block.0, null(), 0));
            });
            let mut image = vec![0; Heap::image_len(&blocks)];
            heap.pack(&blocks, &mut image);
            heap.put_key(&[1; 100]);
            heap.wipe();
            assert!(heap.memory.iter().all(|&byte| byte == 0));
            heap.unpack(&blocks, &image);
        }
        assert!(refusals > 0);
    }
}
