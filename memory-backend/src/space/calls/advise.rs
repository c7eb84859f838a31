//! `madvise`.

use std::ops::Range;

use libc::{
    EINVAL, ENOMEM, EPERM, MADV_COLD, MADV_DODUMP, MADV_DOFORK, MADV_DONTFORK, MADV_DONTNEED,
    MADV_DONTNEED_LOCKED, MADV_FREE, MADV_KEEPONFORK, MADV_MERGEABLE, MADV_NORMAL, MADV_PAGEOUT,
    MADV_POPULATE_READ, MADV_POPULATE_WRITE, MADV_WILLNEED, MADV_WIPEONFORK,
};

use super::{Answer, Outcome, pages, refusal};
use crate::Fatal;
use crate::space::frames::is;
use crate::space::pager::Space;
use crate::space::paging::Fate;
use crate::space::regions::Traits;

const MADV_COLLAPSE: i32 = 25;
/// What `mseal` forbids for pages that are not writable.
const LOSES_DATA: [i32; 6] = [
    MADV_DONTNEED,
    MADV_DONTNEED_LOCKED,
    MADV_FREE,
    libc::MADV_REMOVE,
    MADV_DONTFORK,
    MADV_WIPEONFORK,
];

impl Space {
    /// `madvise`. Advice that would undo the protection is accepted, and not followed.
    pub fn madvise(&mut self, address: usize, len: usize, advice: i32) -> Result<Answer, Fatal> {
        let all = pages(address, len);
        // To populate is only to fault, which the pager must leave to the program.
        if !self.regions.overlaps(&all)
            || matches!(advice, MADV_POPULATE_READ | MADV_POPULATE_WRITE)
        {
            return Ok(Answer::NotPaged);
        } else if !(0..=MADV_COLLAPSE).contains(&advice) {
            // As on an older kernel. For guard pages, libc falls back to `mprotect`.
            return Ok(Answer::Done(refusal(EINVAL)));
        }
        let gaps = self.regions.gaps(&all).into_iter().map(|gap| (gap, None));
        let parts = self
            .regions
            .parts(&all)
            .map(|(part, traits)| (part, Some(traits)));
        let mut pieces = Vec::from_iter(parts.chain(gaps));
        pieces.sort_by_key(|(piece, _)| piece.start);
        // As the kernel does, it goes on past a hole, and stops at any other failure.
        let mut result = Ok(0);
        for (piece, traits) in pieces {
            let advised = match traits {
                Some(traits) => self.advise_paged(piece, traits, advice)?,
                None => self.program.advise(&piece, advice),
            };
            match advised {
                Ok(()) => {}
                Err(error) if is(&error, &[ENOMEM]) => result = Err(error),
                Err(error) => return Ok(Answer::Done(Err(error))),
            }
        }
        Ok(Answer::Done(result))
    }

    fn advise_paged(&mut self, part: Range<usize>, traits: Traits, advice: i32) -> Outcome<()> {
        let is_guarded = traits.is_immutable && LOSES_DATA.contains(&advice);
        let forbidden =
            is_guarded.then(|| part.clone().find(|&page| !self.frames.is_writable(page)));
        match forbidden.flatten() {
            None => self.follow(part, traits, advice),
            Some(page) if page == part.start => Ok(refusal(EPERM)),
            Some(page) => Ok(self
                .follow(part.start..page, traits, advice)?
                .and(refusal(EPERM))),
        }
    }

    fn follow(&mut self, part: Range<usize>, mut traits: Traits, advice: i32) -> Outcome<()> {
        match advice {
            MADV_DONTNEED | MADV_DONTNEED_LOCKED | MADV_FREE => {
                return match self.vacate(self.pages.clear_in(part.clone()), Fate::Destroy)? {
                    Ok(_) => self.erase(part).map(Ok),
                    Err(error) => Ok(Err(error)),
                };
            }
            MADV_WIPEONFORK | MADV_KEEPONFORK => traits.wipe_on_fork = advice == MADV_WIPEONFORK,
            MADV_DONTFORK | MADV_DOFORK => match self.program.advise(&part, advice) {
                Ok(()) => traits.dont_fork = advice == MADV_DONTFORK,
                failure => return Ok(failure),
            },
            MADV_NORMAL..=MADV_WILLNEED
            | MADV_MERGEABLE..=MADV_DODUMP
            | MADV_COLD
            | MADV_PAGEOUT
            | MADV_COLLAPSE => {}
            _ => return Ok(refusal(EINVAL)),
        }
        self.regions.insert(part, traits);
        Ok(Ok(()))
    }
}
