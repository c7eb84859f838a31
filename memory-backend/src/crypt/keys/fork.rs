//! Carries the keys into a child of `fork`, which inherits none of their mappings.

use std::io;
use std::mem::{forget, replace};

use super::Keys;
use crate::PAGE_SIZE;
use crate::sys::mapping::Mapping;
use crate::sys::scrub::scrubbed;

impl Keys {
    /// In the parent: the root's secret and the salts, where the child will find them.
    pub(crate) fn bequeath(&self) -> io::Result<Mapping> {
        let bequest = Mapping::for_shared_secret(self.vault.all().len())?;
        copy(&self.vault, &bequest);
        Ok(bequest)
    }

    /// In the child: takes the `bequest` in, with every key cold, and wipes it.
    pub(crate) fn take_over(&mut self, bequest: &Mapping) -> io::Result<()> {
        for mapping in [&mut self.vault, &mut self.warm.table] {
            // The old addresses may be something else's by now.
            forget(replace(mapping, Mapping::for_secret(mapping.all().len())?));
        }
        copy(bequest, &self.vault);
        bequest.wipe(bequest.all());
        self.drop_all();
        self.mark_all_cold();
        Ok(())
    }
}

fn copy(from: &Mapping, to: &Mapping) {
    scrubbed(|| {
        let mut chunk = [0; PAGE_SIZE];
        for offset in (0..from.len()).step_by(PAGE_SIZE) {
            from.read(offset, &mut chunk);
            to.write(offset, &chunk);
        }
    });
}
