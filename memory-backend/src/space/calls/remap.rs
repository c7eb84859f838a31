//! `mremap`.
//!
//! The kernel stops reporting the faults of a mapping that has moved, and of any neighbour that it
//! merges with on arrival. Their sealed pages would then read as zeros. So a mapping moves under a
//! *mark*, a piece of advice that no neighbour has, and loses it only once it is watched again.

use std::io;
use std::ops::Range;

use libc::{EFAULT, ENOMEM, EPERM, MADV_NORMAL, MREMAP_DONTUNMAP, MREMAP_FIXED, MREMAP_MAYMOVE};

use super::{Answer, Outcome, pages, refusal};
use crate::space::frames::is;
use crate::space::pager::Space;
use crate::space::pages::Reason;
use crate::space::paging::Fate;
use crate::space::regions::Part;
use crate::sys::foreign::{Program, halves, pages_of, word};
use crate::sys::mapping::Mapping;
use crate::{Fatal, PAGE_SIZE};

const MARK: i32 = libc::MADV_SEQUENTIAL;
/// Splits a piece off a marked mapping.
const OTHER_MARK: i32 = libc::MADV_RANDOM;

struct Remap {
    arguments: [usize; 5],
    /// The part of the source that is kept.
    kept: Range<usize>,
    /// The rest of it, if the mapping shrinks.
    cut: Range<usize>,
    /// The pages that it gains, if it grows.
    gained: usize,
    /// What `MREMAP_FIXED` replaces.
    target: Range<usize>,
}

impl Remap {
    fn new(arguments: [usize; 5]) -> Self {
        let [from, old_len, new_len, flags, to] = arguments;
        let (source, wanted) = (pages(from, old_len), new_len.div_ceil(PAGE_SIZE));
        let end = source.start + source.len().min(wanted);
        let is_fixed = flags & word(MREMAP_FIXED) != 0;
        Self {
            arguments,
            kept: source.start..end,
            cut: end..source.end,
            gained: wanted.saturating_sub(source.len()),
            target: if is_fixed { pages(to, new_len) } else { 0..0 },
        }
    }

    fn has(&self, flags: i32) -> bool {
        self.arguments[3] & word(flags) != 0
    }

    fn source(&self) -> Range<usize> {
        self.kept.start..self.cut.end
    }

    fn call(&self, program: Program, without: i32) -> io::Result<usize> {
        let [from, old_len, new_len, flags, to] = self.arguments;
        program.call(
            libc::SYS_mremap,
            [from, old_len, new_len, flags & !word(without), to, 0],
        )
    }

    /// The kernel finds some other faults of a call before it finds that `mseal` forbids it.
    fn error_for_a_seal(&self, program: Program) -> i32 {
        let (source, target) = (self.source(), &self.target);
        if self.kept.is_empty() || (source.start < target.end && target.start < source.end) {
            libc::EINVAL
        } else if !program.is_mapped(&(source.start..source.start + 1)) {
            EFAULT
        } else {
            EPERM
        }
    }

    /// Where `pages` of the source are, once that starts at the page `first`. What it has gained
    /// goes with its last page.
    fn shifted(&self, pages: &Range<usize>, first: usize) -> Range<usize> {
        let end = match pages.end == self.kept.end {
            true => pages.end + self.gained,
            false => pages.end,
        };
        pages.start - self.kept.start + first..end - self.kept.start + first
    }
}

impl Space {
    /// `mremap`.
    pub fn mremap(&mut self, arguments: [usize; 5]) -> Result<Answer, Fatal> {
        let remap = Remap::new(arguments);
        let ranges = [remap.source(), remap.target.clone()];
        if !ranges.iter().any(|range| self.regions.overlaps(range)) {
            return Ok(Answer::NotPaged);
        }
        let first = remap.kept.start..remap.kept.start + 1;
        let stays = !remap.has(MREMAP_FIXED | MREMAP_DONTUNMAP);
        let changed = [
            if stays { first } else { remap.source() },
            remap.target.clone(),
        ];
        if changed
            .iter()
            .any(|range| self.regions.first_immutable(range).is_some())
        {
            return Ok(Answer::Done(refusal(remap.error_for_a_seal(self.program))));
        }
        let program = self.program;
        if stays && remap.gained == 0 {
            return self
                .replace(remap.cut.clone(), || remap.call(program, 0))
                .map(Answer::Done);
        }
        let traits = self.regions.get(remap.kept.start);
        let more = match remap.has(MREMAP_DONTUNMAP) {
            true => remap.gained + remap.kept.len(),
            false => remap.gained,
        };
        if let Some(traits) = traits.filter(|_| more > 0)
            && let Err(error) = self.reserve(more, traits)
        {
            return Ok(Answer::Done(Err(error)));
        } else if stays && self.regions.first_immutable(&remap.kept).is_some() {
            // To the kernel, those would be another mapping.
            return Ok(Answer::Done(refusal(EFAULT)));
        }
        match stays.then(|| remap.call(program, MREMAP_MAYMOVE)) {
            Some(Ok(start)) => {
                let gained = remap.kept.end..remap.kept.end + remap.gained;
                let claimed = traits.map_or(Ok(Ok(())), |traits| self.claim(gained, traits))?;
                claimed.map_err(Fatal::during("page a remapped range"))?;
                Ok(Answer::Done(Ok(start)))
            }
            // The pager may have split the mapping, which a move repairs.
            Some(Err(error)) if is(&error, &[EFAULT]) => {
                self.move_mapping(&remap).map(Answer::Done)
            }
            Some(Err(error)) if !(is(&error, &[ENOMEM]) && remap.has(MREMAP_MAYMOVE)) => {
                Ok(Answer::Done(Err(error)))
            }
            _ => self.move_mapping(&remap).map(Answer::Done),
        }
    }

    fn move_mapping(&mut self, remap: &Remap) -> Outcome<usize> {
        // A wipe would not find frames that had moved before the table knew. Only pinned ones do.
        let has_frames = !self
            .take_out(&self.pages.clear_in(remap.kept.clone()), Fate::Seal)?
            .is_empty();
        let mut doomed = [&remap.cut, &remap.target]
            .map(|range| self.pages.clear_in(range.clone()))
            .concat();
        doomed.sort_unstable();
        doomed.dedup();
        let aside = match self.vacate(doomed, Fate::Seal)? {
            Ok(aside) => aside,
            Err(error) => return Ok(Err(error)),
        };
        let parts = Vec::from_iter(self.regions.parts(&remap.kept));
        let mut marked = parts.iter();
        let (result, replaced) =
            match marked.try_for_each(|(part, _)| self.program.advise(part, MARK)) {
                Ok(()) => self.move_marked(remap, &parts, has_frames)?,
                Err(_) if !self.program.is_mapped(&remap.kept) => (refusal(EFAULT), Vec::new()),
                Err(_) => (refusal(ENOMEM), Vec::new()),
            };
        for (part, _) in self.regions.parts(&remap.kept) {
            // Where a mark stays, it only costs a mapping.
            let _ = self.program.advise(&part, MADV_NORMAL);
        }
        let is_spared =
            |(page, _): &(usize, usize)| !replaced.iter().any(|range| range.contains(page));
        self.put_back(aside.into_iter().filter(is_spared).collect())
            .map(|()| result)
    }

    /// Returns the call's result, and the ranges that the source has landed on.
    fn move_marked(
        &mut self,
        remap: &Remap,
        parts: &[Part],
        has_frames: bool,
    ) -> Result<(io::Result<usize>, Vec<Range<usize>>), Fatal> {
        let (program, failed) = (self.program, Fatal::during("page a remapped range"));
        let mut is_one_mapping = parts.is_empty();
        if !has_frames && self.regions.gaps(&remap.kept).is_empty() {
            is_one_mapping = renew(program, remap.kept.clone());
            self.watch(&remap.kept).map_err(&failed)?;
        }
        // From Linux 6.17 such a call moves several mappings, and passes over holes. But it takes
        // none that is watched.
        let may_be_several = remap.has(MREMAP_FIXED) && remap.cut.is_empty() && remap.gained == 0;
        let is_unwatched = may_be_several && !is_one_mapping;
        for (part, _) in parts.iter().filter(|_| is_unwatched) {
            self.frames
                .uffd
                .unregister(&program.at(part.clone()))
                .map_err(&failed)?;
        }
        let holes_in = |pages| program.parts_failing(pages, &|part| program.is_mapped(part));
        let holes = if may_be_several {
            holes_in(remap.kept.clone())
        } else {
            Vec::new()
        };

        let result = remap.call(program, 0);
        let (first, moved) = match result {
            Ok(start) => (start / PAGE_SIZE, vec![remap.kept.clone()]),
            Err(_) if may_be_several && !remap.target.is_empty() => {
                (remap.target.start, holes_in(remap.kept.clone()))
            }
            Err(_) => (0, Vec::new()),
        };
        let moved = without(moved, &holes);
        for piece in &moved {
            self.follow_move(remap, piece, first)?;
        }
        // A call that fails may have unmapped these all the same.
        for range in [&remap.cut, &remap.target] {
            self.forget_vanished(range)?;
        }
        for (part, _) in Vec::from_iter(self.regions.parts(&remap.kept)) {
            self.watch(&part).map_err(&failed)?;
            if is_unwatched || remap.has(MREMAP_DONTUNMAP) {
                self.count_in_touched(part)?;
            }
        }
        let landed = moved.iter().map(|piece| remap.shifted(piece, first));
        Ok((result, landed.collect()))
    }

    /// The source now starts at the page `first`, and this `piece` of it has moved along.
    fn follow_move(
        &mut self,
        remap: &Remap,
        piece: &Range<usize>,
        first: usize,
    ) -> Result<(), Fatal> {
        let failed = Fatal::during("page a remapped range");
        let arrived = |pages: &Range<usize>| remap.shifted(pages, first);
        let parts = Vec::from_iter(self.regions.parts(piece));
        let entries = self.pages.table.in_use(piece.clone());
        entries
            .iter()
            .for_each(|&(page, _)| self.pages.set_sealed(page, None));
        if !remap.has(MREMAP_DONTUNMAP) {
            self.forget(piece.clone())?;
        }
        self.forget(remap.cut.clone())?;
        self.forget(arrived(piece))?;
        for (part, traits) in &parts {
            self.claim(arrived(part), *traits)?.map_err(&failed)?;
        }
        for (page, entry) in entries {
            let page = page - remap.kept.start + first;
            match entry.in_clear {
                true => self.pages.set_clear(page, Reason::Stuck),
                false => self.pages.set_sealed(page, entry.slot),
            }
        }
        for (part, _) in &parts {
            let _ = self.program.advise(&arrived(part), MADV_NORMAL);
            if remap.has(MREMAP_FIXED) {
                self.count_in_touched(arrived(part))?;
            }
        }
        Ok(())
    }
}

fn without(ranges: Vec<Range<usize>>, holes: &[Range<usize>]) -> Vec<Range<usize>> {
    let not_empty = |range: &Range<usize>| !range.is_empty();
    let mut set = rangemap::RangeSet::from_iter(ranges.into_iter().filter(not_empty));
    holes.iter().cloned().for_each(|hole| set.remove(hole));
    set.into_iter().collect()
}

/// Makes a marked range that has no frames like one that never had any. Returns whether it is then
/// one mapping. It is left unlocked.
///
/// The kernel merges mappings only if their frames have a common history. Each eviction through
/// `mremap` ends that history for one page, which leaves a mapping that has moved in pieces for
/// good. So the history of the whole is ended in the same way, before it moves.
fn renew(program: Program, pages: Range<usize>) -> bool {
    let try_whole = || -> io::Result<()> {
        // The page at each end keeps it from merging with anything.
        let elsewhere = Mapping::anonymous(pages.len() + 2)?;
        program.advise(&pages, OTHER_MARK)?;
        let detached = program.detach(&pages, pages_of(&elsewhere).start + 1);
        program.advise(&pages, MARK).and(detached)
    };
    match try_whole() {
        Err(error) if is(&error, &[EFAULT]) && pages.len() > 1 => {
            let are_whole = halves(&pages).map(|half| renew(program, half));
            are_whole == [true; 2] && try_whole().is_ok()
        }
        result => result.is_ok(),
    }
}
