//! The keys on their way into a child of `fork`.

use crate::sys::mapping::Mapping;

/// The root's secret and the salts, in memory that a child shares. Dropping it wipes it, for both.
pub(super) struct ForkCopy(pub(super) Mapping);

impl ForkCopy {
    pub(super) fn wipe(&self) {
        self.0.wipe(self.0.all());
    }

    /// Unmaps it here, and leaves the wipe to the child.
    pub(super) fn leave_to_child(mut self) {
        self.0 = Mapping::empty();
    }
}

impl Drop for ForkCopy {
    fn drop(&mut self) {
        self.wipe();
    }
}
