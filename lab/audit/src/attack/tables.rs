//! Tells from x86-64's page tables which frames are neighbours in some process.
//!
//! It needs no root of the tables, and no symbol of the kernel: two entries are neighbours if they
//! lie side by side, or at the facing ends of two tables whose own entries are neighbours.

use std::collections::HashMap;

pub(super) const FRAME_AT_4_GIB: usize = 1 << 20;
const PER_TABLE: usize = 512;
const LEVELS: usize = 5;

const PRESENT: u64 = 1;
const USER: u64 = 1 << 2;
/// Write-through, uncached or huge. Keys are in no such page.
const UNUSUAL: u64 = 1 << 3 | 1 << 4 | 1 << 7;
const ADDRESS: u64 = 0x0000_03FF_FFFF_F000;
const ADDRESS_PAST_4_TIB: u64 = 0x000F_FC00_0000_0000;

/// Where an entry lies: its table's frame in the image, times 512, plus its index.
pub(super) type Place = usize;

pub(super) struct Entry {
    place: Place,
    /// By its physical address, which may differ from its place in the image.
    frame: usize,
}

/// The entries for user space, if the `words` in `frame` could be a page table.
pub(super) fn entries(frame: usize, words: &[u64; PER_TABLE]) -> Vec<Entry> {
    let is_entry = |word: &u64| word & PRESENT == 0 || word & ADDRESS_PAST_4_TIB == 0;
    if !words.iter().all(is_entry) {
        return Vec::new();
    }
    let entry = |(place, word): (Place, &u64)| {
        let frame = usize::try_from((word & ADDRESS) >> 12).ok()?;
        let is_for_user = word & (PRESENT | USER | UNUSUAL) == PRESENT | USER;
        (is_for_user && frame != 0).then_some(Entry { place, frame })
    };
    let placed = (frame * PER_TABLE..).zip(words);
    placed.filter_map(entry).collect()
}

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Down,
    Up,
}

#[derive(Default)]
pub(super) struct PageTables {
    frames: HashMap<Place, usize>,
    places: HashMap<usize, Vec<Place>>,
}

impl PageTables {
    pub(super) fn new(entries: &[Entry], frames_below_4_gib: usize) -> Self {
        let mut tables = Self::default();
        for &Entry { place, frame } in entries {
            let above = frame.checked_sub(FRAME_AT_4_GIB);
            let frame = above.map_or(frame, |above| frames_below_4_gib + above);
            tables.frames.insert(place, frame);
            tables.places.entry(frame).or_default().push(place);
        }
        tables
    }

    /// The entries that map `frame`.
    pub(super) fn places_of(&self, frame: usize) -> impl Iterator<Item = Place> {
        self.places.get(&frame).into_iter().flatten().copied()
    }

    /// The frames of the pages beyond that of `start`, as far as the first that is not mapped.
    pub(super) fn walk(&self, start: Place, direction: Direction) -> impl Iterator<Item = usize> {
        let next = move |place: &Place| self.neighbour(*place, direction, LEVELS);
        let places = std::iter::successors(next(&start), next);
        // What only looks like a table may lead in a circle.
        let places = places.take(self.frames.len());
        places.map_while(|place| self.frames.get(&place).copied())
    }

    fn neighbour(&self, place: Place, direction: Direction, levels: usize) -> Option<Place> {
        let (table, index) = (place / PER_TABLE, place % PER_TABLE);
        let facing = match direction {
            Direction::Down if index > 0 => return Some(place - 1),
            Direction::Up if index < PER_TABLE - 1 => return Some(place + 1),
            Direction::Down => PER_TABLE - 1,
            Direction::Up => 0,
        };
        let levels = levels.checked_sub(1)?;
        self.places_of(table).find_map(|parent| {
            let beside = self.neighbour(parent, direction, levels)?;
            Some(self.frames.get(&beside)? * PER_TABLE + facing)
        })
    }
}
