//! Reads and writes model-specific registers.

use std::io;

use kvm_bindings::{Msrs, kvm_msr_entry};
use kvm_ioctls::VcpuFd;

pub(crate) fn get_msrs<const N: usize>(vcpu: &VcpuFd, which: [u32; N]) -> io::Result<[u64; N]> {
    let mut msrs = list(which, [0; N])?;
    if vcpu.get_msrs(&mut msrs)? < N {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    Ok(std::array::from_fn(|at| msrs.as_slice()[at].data))
}

pub(crate) fn set_msrs<const N: usize>(
    vcpu: &VcpuFd,
    which: [u32; N],
    values: [u64; N],
) -> io::Result<()> {
    if vcpu.set_msrs(&list(which, values)?)? < N {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    Ok(())
}

fn list<const N: usize>(which: [u32; N], values: [u64; N]) -> io::Result<Msrs> {
    let entries: [_; N] = std::array::from_fn(|at| kvm_msr_entry {
        index: which[at],
        data: values[at],
        ..Default::default()
    });
    Msrs::from_entries(&entries).map_err(|_| io::ErrorKind::InvalidInput.into())
}
