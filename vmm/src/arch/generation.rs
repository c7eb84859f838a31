//! VMGenID: 16 random bytes that change at each restore, so that clones reseed their generators.

use std::io;

use kvm_ioctls::VmFd;
use memory_backend::Memory;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::layout::{EVENT_IRQ, GENERATION_ID};

pub(crate) fn renew(memory: &dyn Memory) -> io::Result<()> {
    let mut id = [0; 16];
    // So few bytes always come whole.
    rustix::io::retry_on_intr(|| getrandom(&mut id, GetRandomFlags::empty()))?;
    memory.write(GENERATION_ID, &id).map_err(io::Error::other)
}

/// The interrupt waits for a vCPU to run.
pub(crate) fn announce(vm: &VmFd) -> io::Result<()> {
    vm.set_irq_line(EVENT_IRQ, true)?;
    Ok(vm.set_irq_line(EVENT_IRQ, false)?)
}
