//! Carries the keys into a child of `fork`, which inherits none of their mappings.

use std::io;
use std::mem::{forget, replace};

use super::fork_copy::ForkCopy;
use super::{Keys, warm_table};
use crate::PAGE_SIZE;
use crate::sys::mapping::Mapping;
use crate::sys::scrub::scrubbed;

impl Keys {
    /// In the parent, before the fork.
    pub(crate) fn copy_for_child(&mut self) -> io::Result<()> {
        self.end_fork(false);
        let empty = ForkCopy(Mapping::for_shared_secret(self.vault.all().len())?);
        // It is filled only once a wipe can find it.
        copy(&self.vault, &self.fork_copy.insert(empty).0);
        Ok(())
    }

    /// In the parent, after the fork or its failure.
    pub(crate) fn end_fork(&mut self, has_child: bool) {
        if !has_child {
            // Before it is taken, in case this thread is killed in between.
            self.fork_copy.iter().for_each(ForkCopy::wipe);
        }
        if let Some(copy) = self.fork_copy.take() {
            copy.leave_to_child();
        }
    }

    /// In the child, before anything that can fail. The parent's mappings are not here, and their
    /// addresses may become something else's, which a wipe would then overwrite.
    pub(crate) fn forget_parents_mappings(&mut self) {
        for mapping in [&mut self.vault, &mut self.warm.table] {
            forget(replace(mapping, Mapping::empty()));
        }
    }

    /// In the child: takes the copy in, with every key cold, and wipes it.
    pub(crate) fn take_over(&mut self) -> io::Result<()> {
        let parents = self.fork_copy.take().ok_or(io::ErrorKind::NotFound)?;
        self.vault = Mapping::for_secret(parents.0.all().len())?;
        self.warm.table = Mapping::for_secret(warm_table::pages(self.sections()))?;
        copy(&parents.0, &self.vault);
        self.drop_all();
        self.mark_all_cold();
        Ok(())
    }
}

fn copy(from: &Mapping, to: &Mapping) {
    scrubbed(|_| {
        let mut chunk = [0; PAGE_SIZE];
        for offset in (0..from.len()).step_by(PAGE_SIZE) {
            from.read(offset, &mut chunk);
            to.write(offset, &chunk);
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Protection;

    /// Whether the copy's frames, as a child would see them, still have the root after `action`.
    fn copy_outlives(action: fn(Keys) -> Option<Keys>) -> bool {
        let mut keys = Keys::new(1, &Protection::with_root(crate::KeyRoot::Memory), false).unwrap();
        keys.copy_for_child().unwrap();
        let childs_view = keys.fork_copy.as_ref().unwrap().0.second_view().unwrap();
        let _alive = action(keys);
        let mut prekey = [0; PAGE_SIZE];
        childs_view.read(0, &mut prekey);
        prekey != [0; PAGE_SIZE]
    }

    #[test]
    fn the_copy_for_a_child_outlives_nothing_but_a_fork_that_worked() {
        assert!(copy_outlives(|mut keys| {
            keys.end_fork(true);
            None
        }));
        assert!(!copy_outlives(|_dropped| None));
        assert!(!copy_outlives(|keys| {
            keys.destroy();
            Some(keys)
        }));
        assert!(!copy_outlives(|mut keys| {
            keys.end_fork(false);
            Some(keys)
        }));
        assert!(!copy_outlives(|mut keys| {
            keys.copy_for_child().unwrap();
            Some(keys)
        }));
        // A child that takes over, and one that fails first.
        assert!(!copy_outlives(|mut keys| {
            keys.forget_parents_mappings();
            keys.take_over().unwrap();
            Some(keys)
        }));
        assert!(!copy_outlives(|mut keys| {
            keys.forget_parents_mappings();
            keys.destroy();
            Some(keys)
        }));
    }
}
