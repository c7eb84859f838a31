//! Pinned pages that the program gives up.
//!
//! The kernel would free such a frame unwiped when its pin ends, and to wipe it sooner would spoil
//! the I/O. So it is *set aside*: it moves to a page of the pager's, and still counts as Clear.

use std::io;
use std::mem::forget;

use super::{Outcome, refusal};
use crate::Fatal;
use crate::space::frames::Pulled;
use crate::space::pager::Space;
use crate::space::pages::Reason;
use crate::space::paging::Fate;
use crate::space::regions::Traits;
use crate::space::table::Entry;
use crate::sys::foreign::pages_of;
use crate::sys::mapping::Mapping;

/// Where each frame was, and where it is.
pub(super) type Aside = Vec<(usize, usize)>;

impl Space {
    /// Takes the frames of `pages`, which rise and are in Clear, before a call that would free them.
    pub(super) fn vacate(&mut self, pages: Vec<usize>, fate: Fate) -> Outcome<Aside> {
        let mut aside = Aside::new();
        for (page, why) in self.take_out(&pages, fate)? {
            let place = match why {
                Pulled::Refused(code) => refusal(code),
                _ => self.put_aside(page)?,
            };
            match place {
                Ok(place) => aside.push((page, place)),
                Err(error) => return self.put_back(aside).map(|()| Err(error)),
            }
        }
        Ok(Ok(aside))
    }

    fn put_aside(&mut self, page: usize) -> Outcome<usize> {
        let Ok(mapping) = self.headroom.lend(|| Mapping::anonymous(1)) else {
            return Ok(refusal(libc::ENOMEM));
        };
        let place = pages_of(&mapping).start;
        let traits = Traits {
            dont_fork: true,
            ..Traits::default()
        };
        if self.move_pinned(page, place, traits)?.is_err() {
            return Ok(refusal(libc::ENOMEM));
        }
        forget(mapping);
        self.set_aside.push(place);
        Ok(Ok(place))
    }

    /// After the call has failed, or has spared these pages.
    pub(super) fn put_back(&mut self, aside: Aside) -> Result<(), Fatal> {
        for (page, place) in aside {
            if let Some(traits) = self.regions.get(page) {
                let moved = self.move_pinned(place, page, traits)?;
                moved.map_err(Fatal::during("put a pinned page back"))?;
            }
        }
        Ok(())
    }

    /// Leaves a zero page at `from`.
    fn move_pinned(&mut self, from: usize, to: usize, traits: Traits) -> Outcome<()> {
        let (program, source, target) = (self.program, from..from + 1, to..to + 1);
        // A wipe must find the frame from the instant that it is there.
        self.pages.table.set(to, Entry::clear(None));
        // The advice splits the page off, and keeps it from merging with its new neighbours.
        let moved = self.headroom.lend(|| {
            program.advise(&source, libc::MADV_SEQUENTIAL)?;
            program.detach(&source, to)
        });
        let restore = |pages| -> io::Result<()> {
            self.watch(pages)?;
            program.advise(pages, libc::MADV_NORMAL)
        };
        let failed = Fatal::during("move a pinned page");
        restore(&source).map_err(&failed)?;
        if moved.is_err() {
            self.pages.set_sealed(to, None);
            return Ok(moved);
        }
        let forking = if traits.dont_fork {
            libc::MADV_DONTFORK
        } else {
            libc::MADV_DOFORK
        };
        program
            .advise(&target, forking)
            .and(restore(&target))
            .map_err(failed)?;
        self.pages.set_sealed(from, None);
        self.regions.insert(target, traits);
        self.pages.set_clear(to, Reason::Stuck);
        Ok(Ok(()))
    }

    /// Wipes and unmaps those whose pins have ended.
    pub(in crate::space) fn wipe_unpinned(&mut self) -> Result<(), Fatal> {
        for place in std::mem::take(&mut self.set_aside) {
            let page = place..place + 1;
            if self
                .take_out(&self.pages.clear_in(page.clone()), Fate::Destroy)?
                .is_empty()
                && self.program.call_on(libc::SYS_munmap, &page, 0).is_ok()
            {
                self.forget(page)?;
            } else {
                self.set_aside.push(place);
            }
        }
        Ok(())
    }
}
