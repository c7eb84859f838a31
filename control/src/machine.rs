//! What the routes need from the owner of the memory.

/// The user of a memory, which must stand still while that is locked. Errors are for people.
pub trait Machine: Send + Sync {
    /// Whether a lock has anybody to wrap its key to.
    fn can_lock(&self) -> bool;

    /// The key of the lock as an armoured age file, if the machine is locked.
    fn wrapped_key(&self) -> Option<String>;

    /// Locks, unless it is locked already.
    fn lock(&self) -> Result<(), String>;

    /// Resumes, given the key of the lock.
    fn unlock(&self, key: &[u8]) -> Result<(), String>;

    /// Puts off the automatic lock.
    fn ping(&self) -> Result<(), String>;

    /// Returns once the keys and Clear are gone. The machine then ends.
    fn wipe(&self);
}
