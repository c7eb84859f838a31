//! Memory that the program had before the pager saw it, and the loader's plugins.

use std::ops::Range;

use super::pages;
use crate::space::pager::Space;
use crate::space::paging::Fate;
use crate::space::regions::Traits;
use crate::{Fatal, host};

/// What kind of memory is adopted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    /// Private, anonymous memory.
    Anonymous,
    /// The main thread's stack.
    Stack,
    /// A private, writable mapping of a file. It becomes anonymous.
    File,
    /// The same, or anonymous memory, of a library that may be unloaded.
    Plugin {
        /// Whether it is a mapping of the file.
        is_file: bool,
    },
}

impl Space {
    /// Seals what a range holds, and pages it from now on. No thread may be using it.
    pub fn adopt(&mut self, address: usize, len: usize, source: Source) -> Result<(), Fatal> {
        let all = pages(address, len);
        let traits = Traits {
            grows_down: source == Source::Stack,
            is_plugin: matches!(source, Source::Plugin { .. }),
            ..Traits::default()
        };
        if all.is_empty() {
            return Ok(());
        } else if traits.is_plugin {
            self.forget(all.clone())?;
        }
        let is_file = matches!(source, Source::File | Source::Plugin { is_file: true });
        let mut gaps = self.regions.gaps(&all).into_iter();
        gaps.try_for_each(|gap| self.adopt_unpaged(gap, traits, is_file))
    }

    fn adopt_unpaged(
        &mut self,
        part: Range<usize>,
        traits: Traits,
        is_file: bool,
    ) -> Result<(), Fatal> {
        let failed = Fatal::during("take over the program's memory");
        let mapping = self.program.at(part.clone());
        let mut used = Vec::new();
        // The kernel says that a page in swap has no frame.
        if is_file || host::has_swap() {
            used.extend(mapping.all());
        } else {
            mapping
                .for_each_present(|nth| used.push(nth))
                .map_err(&failed)?;
        }
        let mut sealed = Vec::new();
        for nth in used {
            if let Some(slot) = self.seal_a_copy(part.start + nth)? {
                mapping.wipe(nth..nth + 1);
                sealed.push((part.start + nth, slot));
            }
        }
        if is_file {
            let writable = libc::PROT_READ | libc::PROT_WRITE;
            let replaced = self.program.map_at(&part, writable, libc::MAP_FIXED);
            replaced.map_err(&failed)?;
        }
        let claimed = self.claim(part, traits)?;
        claimed
            .and_then(|()| mapping.release(mapping.all()))
            .map_err(failed)?;
        sealed
            .into_iter()
            .for_each(|(page, slot)| self.pages.set_sealed(page, Some(slot)));
        Ok(())
    }

    /// The loader is about to unmap some plugins, and does not say which.
    pub fn before_unloading(&mut self) -> Result<(), Fatal> {
        let mut clear = self.pages.clear();
        clear.retain(|&page| self.regions.get(page).is_some_and(|it| it.is_plugin));
        // Most of them stay loaded, so a pinned page cannot be set aside.
        self.take_out(&clear, Fate::Seal).map(drop)
    }

    /// The loader has unmapped the plugin that had this range.
    pub fn unloaded(&mut self, address: usize, len: usize) -> Result<(), Fatal> {
        let parts = self.regions.parts(&pages(address, len));
        let plugins = Vec::from_iter(parts.filter(|(_, traits)| traits.is_plugin));
        plugins
            .into_iter()
            .try_for_each(|(part, _)| self.forget(part))
    }
}
