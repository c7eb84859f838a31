//! Where each page of a sparse address space is.
//!
//! Pages are numbered from address zero. The policy wants dense numbers, so each also has an
//! *index*: its place in the row of chunks, which are made as they are first needed, and used
//! again once they are empty.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{
    AtomicU32, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst, compiler_fence,
};

/// A place in Crypt.
pub(super) type Slot = u32;

/// 16 MiB.
pub(super) const CHUNK: usize = 4096;
const IN_CLEAR: u32 = 1 << 31;

/// The default is a zero page. A page has both parts only on its way in, or while a child of
/// `fork` needs a copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Entry {
    /// Set before the page gets a frame, and cleared after it has lost it.
    pub(super) in_clear: bool,
    pub(super) slot: Option<Slot>,
}

impl Entry {
    pub(super) fn clear(copy: Option<Slot>) -> Self {
        let (in_clear, slot) = (true, copy);
        Self { in_clear, slot }
    }

    pub(super) fn sealed(slot: Option<Slot>) -> Self {
        let in_clear = false;
        Self { in_clear, slot }
    }

    fn load(word: &AtomicU32) -> Self {
        let word = word.load(Relaxed);
        Self {
            in_clear: word & IN_CLEAR != 0,
            slot: (word & !IN_CLEAR).checked_sub(1),
        }
    }
}

struct Chunk {
    first: AtomicUsize,
    /// How many of its pages are not zero pages.
    in_use: AtomicUsize,
    entries: [AtomicU32; CHUNK],
    older: Option<&'static Chunk>,
}

impl Chunk {
    fn first(&self) -> usize {
        self.first.load(Relaxed)
    }
}

#[derive(Default)]
pub(super) struct Table {
    chunks: Vec<&'static Chunk>,
    /// The place in `chunks` of each chunk of the address space.
    places: BTreeMap<usize, usize>,
    /// The places of the chunks that stand for none.
    unused: Vec<usize>,
    /// All chunks, in a list that is whole at whatever instruction its thread is killed.
    newest: Option<&'static Chunk>,
}

impl Table {
    /// One more than the highest index.
    pub(super) fn indices(&self) -> usize {
        self.chunks.len() * CHUNK
    }

    pub(super) fn index(&mut self, page: usize) -> usize {
        let place = *self.places.entry(page / CHUNK).or_insert_with(|| {
            let place = self.unused.pop().unwrap_or_else(|| {
                let chunk = Box::leak(Box::new(Chunk {
                    first: AtomicUsize::new(0),
                    in_use: AtomicUsize::new(0),
                    entries: [const { AtomicU32::new(0) }; CHUNK],
                    older: self.newest,
                }));
                compiler_fence(SeqCst);
                self.newest = Some(chunk);
                self.chunks.push(chunk);
                self.chunks.len() - 1
            });
            self.chunks[place].first.store(page - page % CHUNK, SeqCst);
            place
        });
        place * CHUNK + page % CHUNK
    }

    pub(super) fn page(&self, index: usize) -> usize {
        self.chunks[index / CHUNK].first() + index % CHUNK
    }

    pub(super) fn get(&self, page: usize) -> Entry {
        let word = |&place: &usize| &self.chunks[place].entries[page % CHUNK];
        (self.places.get(&(page / CHUNK)).map(word)).map_or_else(Entry::default, Entry::load)
    }

    pub(super) fn set(&mut self, page: usize, entry: Entry) {
        let word = (u32::from(entry.in_clear) * IN_CLEAR) | entry.slot.map_or(0, |slot| slot + 1);
        let place = self.index(page) / CHUNK;
        let chunk = self.chunks[place];
        let was_in_use = chunk.entries[page % CHUNK].load(Relaxed) != 0;
        chunk.entries[page % CHUNK].store(word, Relaxed);
        let in_use = chunk.in_use.load(Relaxed) + usize::from(word != 0) - usize::from(was_in_use);
        chunk.in_use.store(in_use, Relaxed);
    }

    /// Frees the chunks of `pages` that have only zero pages. Their indices go to other pages.
    pub(super) fn tidy(&mut self, pages: Range<usize>) {
        let places = self
            .places
            .range(pages.start / CHUNK..pages.end.div_ceil(CHUNK));
        let empty = places.filter(|&(_, &place)| self.chunks[place].in_use.load(Relaxed) == 0);
        for key in Vec::from_iter(empty.map(|(&key, _)| key)) {
            self.unused.extend(self.places.remove(&key));
        }
    }

    /// Those of `pages` that are not zero pages, in rising order.
    pub(super) fn in_use(&self, pages: Range<usize>) -> Vec<(usize, Entry)> {
        let places = (self.places).range(pages.start / CHUNK..pages.end.div_ceil(CHUNK));
        let chunks = places.map(|(_, &place)| self.chunks[place]);
        let entries = chunks.flat_map(|chunk| {
            let these = pages.start.max(chunk.first())..pages.end.min(chunk.first() + CHUNK);
            these.map(|page| (page, Entry::load(&chunk.entries[page % CHUNK])))
        });
        (entries.filter(|(_, entry)| *entry != Entry::default())).collect()
    }

    /// Every page that may have a frame. It allocates nothing and trusts only the list.
    pub(super) fn exposed(&self) -> impl Iterator<Item = usize> + use<> {
        std::iter::successors(self.newest, |chunk| chunk.older).flat_map(|chunk| {
            let pages = (chunk.first()..).zip(&chunk.entries);
            pages.filter_map(|(page, word)| Entry::load(word).in_clear.then_some(page))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn agrees_with_a_map() {
        let mut rng = fastrand::Rng::with_seed(60);
        let (mut table, mut model) = (Table::default(), BTreeMap::new());
        let mut near_an_edge = || (rng.usize(1..6) << 30) - 20 + rng.usize(..40);
        for step in 0..5000u32 {
            let (page, other) = (near_an_edge(), near_an_edge());
            let entry = Entry {
                in_clear: step % 3 == 0,
                slot: (step % 2 == 0).then_some(step),
            };
            table.set(page, entry);
            if step % 97 == 0 {
                model.retain(|&used, _| {
                    let stays = used / CHUNK != other / CHUNK || used == page;
                    if !stays {
                        table.set(used, Entry::default());
                    }
                    stays
                });
                table.tidy(0..usize::MAX);
            }
            model.insert(page, entry);
            model.retain(|_, entry| *entry != Entry::default());
            let index = table.index(page);
            assert_eq!((table.page(index), table.get(page)), (page, entry));
            if step % 50 == 0 {
                let pages = page.min(other)..page.max(other);
                let expected: Vec<_> = model.range(pages.clone()).map(|(p, e)| (*p, *e)).collect();
                assert_eq!(table.in_use(pages), expected);
            }
        }
        let mut exposed: Vec<_> = table.exposed().collect();
        exposed.sort_unstable();
        model.retain(|_, entry| entry.in_clear);
        assert!(model.keys().eq(&exposed));
    }

    #[test]
    fn a_walk_through_the_address_space_takes_one_chunk() {
        let mut table = Table::default();
        for page in (0..1000).map(|step| step * CHUNK) {
            table.set(page, Entry::clear(None));
            table.set(page, Entry::default());
            table.tidy(page..page + 1);
        }
        assert_eq!(table.indices(), CHUNK);
    }
}
