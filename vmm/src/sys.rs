//! The calls that safe crates lack, most of them to KVM. No other module may have any `unsafe`.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd};
use std::sync::Arc;

use kvm_bindings::{
    KVM_VCPU_TSC_CTRL, KVM_VCPU_TSC_OFFSET, kvm_device_attr, kvm_userspace_memory_region, kvm_xsave,
};
use kvm_ioctls::{VcpuFd, VmFd};
use virtio_devices::{GuestRam, Region};

/// RAM that a VM can reach. It stays mapped until it has been taken out of the VM again.
pub(crate) struct AttachedRam {
    vm: Arc<VmFd>,
    ram: Arc<GuestRam>,
    regions: u32,
}

impl AttachedRam {
    /// Each region becomes the KVM memory slot of its number, with `flags`.
    pub(crate) fn new(vm: &Arc<VmFd>, ram: &Arc<GuestRam>, flags: u32) -> io::Result<Self> {
        let mut attached = Self {
            vm: Arc::clone(vm),
            ram: Arc::clone(ram),
            regions: 0,
        };
        for &Region {
            address,
            offset,
            len,
        } in ram.regions()
        {
            let region = kvm_userspace_memory_region {
                slot: attached.regions,
                flags,
                guest_phys_addr: address,
                memory_size: len as u64,
                userspace_addr: (ram.memory().as_ptr().addr() + offset) as u64,
            };
            // SAFETY: the range is the memory's, which `attached` keeps until the slot is deleted.
            unsafe { vm.set_user_memory_region(region) }?;
            attached.regions += 1;
        }
        Ok(attached)
    }
}

impl Drop for AttachedRam {
    fn drop(&mut self) {
        for slot in 0..self.regions {
            let nothing = kvm_userspace_memory_region {
                slot,
                ..Default::default()
            };
            // SAFETY: a size of zero deletes the slot, and names no memory.
            if unsafe { self.vm.set_user_memory_region(nothing) }.is_err() {
                std::mem::forget(Arc::clone(&self.ram));
            }
        }
    }
}

/// Makes a vCPU, and a second descriptor of it with its own view of `kvm_run`.
pub(crate) fn create_vcpu(vm: &VmFd, index: u8) -> io::Result<(VcpuFd, VcpuFd)> {
    let vcpu = vm.create_vcpu(index.into())?;
    // SAFETY: `vcpu` keeps its descriptor open for longer than the borrow.
    let copy = unsafe { BorrowedFd::borrow_raw(vcpu.as_raw_fd()) }.try_clone_to_owned()?;
    // SAFETY: the copy is a vCPU of `vm`, and is handed over.
    let second = unsafe { vm.create_vcpu_from_rawfd(copy.into_raw_fd()) }?;
    Ok((vcpu, second))
}

/// Sets the floating-point and vector registers.
pub(crate) fn set_xsave(vcpu: &VcpuFd, region: [u32; 1024]) -> io::Result<()> {
    let xsave = kvm_xsave {
        region,
        ..Default::default()
    };
    // SAFETY: the area outgrows 4 KiB only with features that this process never asks for.
    Ok(unsafe { vcpu.set_xsave(&xsave) }?)
}

/// What KVM adds to the host's TSC for a vCPU. It fails before Linux 5.16.
pub(crate) fn tsc_offset(vcpu: &VcpuFd) -> io::Result<u64> {
    const KVM_GET_DEVICE_ATTR: libc::Ioctl = 0x4018_AEE2;
    let mut offset = 0;
    access_tsc_offset(vcpu, KVM_GET_DEVICE_ATTR, &mut offset).map(|()| offset)
}

pub(crate) fn set_tsc_offset(vcpu: &VcpuFd, mut offset: u64) -> io::Result<()> {
    const KVM_SET_DEVICE_ATTR: libc::Ioctl = 0x4018_AEE1;
    access_tsc_offset(vcpu, KVM_SET_DEVICE_ATTR, &mut offset)
}

fn access_tsc_offset(vcpu: &VcpuFd, request: libc::Ioctl, offset: &mut u64) -> io::Result<()> {
    let attribute = kvm_device_attr {
        flags: 0,
        group: KVM_VCPU_TSC_CTRL,
        attr: KVM_VCPU_TSC_OFFSET.into(),
        addr: std::ptr::from_mut(offset).expose_provenance() as u64,
    };
    // SAFETY: both requests read one `kvm_device_attr`, and read or write the `u64` at its address.
    if unsafe { libc::ioctl(vcpu.as_raw_fd(), request, &raw const attribute) } < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// Gives the heap's free pages back to the kernel. Large blocks stay outside it from now on, for libc
/// never trims the end of another thread's heap.
pub(crate) fn trim_heap() {
    // SAFETY: they touch nothing that is allocated.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
        libc::malloc_trim(0);
    }
}
