//! `mmap`, `munmap` and `brk`.

use libc::{ENOMEM, MAP_FIXED, MAP_FIXED_NOREPLACE, MAP_GROWSDOWN, MAP_LOCKED, MAP_POPULATE};

use super::{Answer, pages, refusal};
use crate::space::pager::Space;
use crate::space::regions::Traits;
use crate::sys::foreign::word;
use crate::{Fatal, PAGE_SIZE};

impl Space {
    /// `mmap`, of private and anonymous memory.
    pub fn mmap(&mut self, [address, len, protection, flags]: [usize; 4]) -> Result<Answer, Fatal> {
        let flags = flags & !word(MAP_POPULATE | MAP_LOCKED);
        let replaces = flags & word(MAP_FIXED | MAP_FIXED_NOREPLACE) == word(MAP_FIXED);
        let replaced = if replaces { pages(address, len) } else { 0..0 };
        let traits = Traits {
            grows_down: flags & word(MAP_GROWSDOWN) != 0,
            is_reservation: protection & word(libc::PROT_WRITE) == 0,
            ..Traits::default()
        };
        let counted = self.regions.parts(&replaced);
        let counted = counted.filter(|(_, old)| old.is_reservation == traits.is_reservation);
        let counted: usize = counted.map(|(part, _)| part.len()).sum();
        if let Err(error) = self.reserve(len.div_ceil(PAGE_SIZE) - counted, traits) {
            return Ok(Answer::Done(Err(error)));
        }

        let (program, arguments) = (self.program, [address, len, protection, flags]);
        let start = match self.replace(replaced, || program.map(arguments))? {
            Ok(start) => start,
            failure => return Ok(Answer::Done(failure)),
        };
        let all = pages(start, len);
        if self.claim(all.clone(), traits)?.is_err() {
            let _ = program.call_on(libc::SYS_munmap, &all, 0);
            return Ok(Answer::Done(refusal(ENOMEM)));
        } else if replaces && protection != 0 {
            self.count_in_touched(all)?;
        }
        Ok(Answer::Done(Ok(start)))
    }

    /// `munmap`.
    pub fn munmap(&mut self, address: usize, len: usize) -> Result<Answer, Fatal> {
        let (program, all) = (self.program, pages(address, len));
        if !self.regions.overlaps(&all) {
            return Ok(Answer::NotPaged);
        }
        let unmap = || program.call(libc::SYS_munmap, [address, len, 0, 0, 0, 0]);
        self.replace(all, unmap).map(Answer::Done)
    }

    /// `brk`, which returns the break whether or not it has moved.
    pub fn brk(&mut self, wanted: usize) -> Result<usize, Fatal> {
        let program = self.program;
        let brk = |to| program.call(libc::SYS_brk, [to, 0, 0, 0, 0, 0]);
        let set = |to| brk(to).and_then(|now| if now == to { Ok(now) } else { refusal(ENOMEM) });
        let before = brk(0).map_err(Fatal::during("find the break"))?;
        let [old, new] = [before, wanted].map(|address| address.div_ceil(PAGE_SIZE));
        if wanted == 0 {
            return Ok(before);
        } else if new <= old {
            return Ok(self.replace(new..old, || set(wanted))?.unwrap_or(before));
        } else if self.reserve(new - old, Traits::default()).is_err() || set(wanted).is_err() {
            return Ok(before);
        }
        match self.claim(old..new, Traits::default())? {
            Ok(()) => Ok(wanted),
            Err(_) => set(before).map_err(Fatal::during("move the break back")),
        }
    }
}
