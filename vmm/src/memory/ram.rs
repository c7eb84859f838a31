//! Gives the guest its RAM, and gives the pager KVM's dirty log to see hits with.

use std::io;
use std::sync::Arc;

use kvm_bindings::KVM_MEM_LOG_DIRTY_PAGES;
use kvm_ioctls::VmFd;
use memory_backend::{
    Config, EncryptedMemory, Fatal, Memory, PAGE_SIZE, PlainMemory, Protection, Recency, Restore,
    SetupError, key_section,
};
use mmds::Store;
use virtio_devices::balloon::Discard;
use virtio_devices::{GuestRam, Region};

use crate::config::VmConfig;
use crate::error::{During, Error, SnapshotError};
use crate::layout;
use crate::memory::trace::TraceFile;
use crate::sandbox::Role;
use crate::sys::AttachedRam;

pub(crate) struct Ram {
    pub(crate) guest: Arc<GuestRam>,
    memory: Arc<dyn Memory>,
    pub(crate) discard: Arc<dyn Discard>,
    pub(crate) encrypted: Option<Arc<EncryptedMemory>>,
    /// Without the sections for keys.
    size: usize,
    attached: Option<AttachedRam>,
}

impl Ram {
    /// Of its `size`, the guest has addresses only for `config.memory` bytes. The rest is MMDS's.
    /// Then come the sections for disks' keys.
    pub(crate) fn new(
        config: &VmConfig,
        (size, key_sections): (usize, usize),
        restore: Option<Restore>,
        on_fatal: impl Fn(&Fatal) + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        if !config.encryption && config.protection != Protection::default() {
            tracing::warn!("with --encryption off, the settings for keys and Crypt do nothing");
        }
        let encrypted = config
            .encryption
            .then(|| encrypted(config, (size, key_sections), restore, on_fatal))
            .transpose()?;
        let (memory, discard): (Arc<dyn Memory>, Arc<dyn Discard>) = match &encrypted {
            Some(memory) => (memory.clone(), memory.clone()),
            None => {
                let memory = Arc::new(PlainMemory::new(
                    key_section(size, key_sections).start * PAGE_SIZE,
                )?);
                (memory.clone(), memory)
            }
        };
        let guest = GuestRam::new(memory.clone(), &layout::regions(config.memory));
        let guest = Arc::new(guest.expecting_packets());
        Ok(Self {
            guest,
            memory,
            discard,
            encrypted,
            size,
            attached: None,
        })
    }

    pub(crate) fn key_pages(&self, disk: usize) -> std::ops::Range<usize> {
        key_section(self.size, disk)
    }

    /// The metadata service's store, if the memory has room for one. As in Firecracker, a restored
    /// VM does not inherit the data of the one that was saved.
    pub(crate) fn metadata_store(&self, config: &VmConfig) -> Result<Option<Arc<Store>>, Error> {
        let area = config.memory..self.size;
        let pages = area.start / PAGE_SIZE..area.end / PAGE_SIZE;
        self.discard.discard(pages).map_err(mmds::Error::from)?;
        let (limit, interfaces) = (config.mmds_limit(), config.mmds_interfaces().count());
        let store = Store::new(Arc::clone(&self.memory), area, limit, interfaces);
        match (&store, &config.metadata) {
            (Some(store), Some(document)) => store.put(document.expose())?,
            (None, document) if document.is_some() || interfaces > 0 => {
                return Err(SnapshotError::NoMmds.into());
            }
            _ => {}
        }
        Ok(store.map(Arc::new))
    }

    /// Wipes, and lets all who wait for a page go on with zeros. No vCPU may enter the guest again.
    pub(crate) fn abandon(&self) {
        if let Some(Err(error)) = self.encrypted.as_ref().map(|memory| memory.abandon()) {
            tracing::warn!("cannot release the threads that wait for a page: {error}");
        }
    }

    pub(crate) fn attach(&mut self, vm: &Arc<VmFd>) -> Result<(), Error> {
        let flags = self
            .encrypted
            .as_ref()
            .map_or(0, |_| KVM_MEM_LOG_DIRTY_PAGES);
        let attached = AttachedRam::new(vm, &self.guest, flags);
        self.attached = Some(attached.during("give the guest its RAM")?);
        if let Some(memory) = &self.encrypted {
            memory.set_recency(Some(Box::new(DirtyLog {
                vm: Arc::clone(vm),
                regions: self.guest.regions().to_vec(),
            })));
        }
        Ok(())
    }
}

impl Drop for Ram {
    /// Wipes now, whoever else still has a handle on the memory.
    fn drop(&mut self) {
        self.abandon();
        if let Some(memory) = &self.encrypted {
            // This lets the VM be closed, which waits for KVM's workers. None of them waits for a page now.
            memory.set_recency(None);
        }
    }
}

fn encrypted(
    config: &VmConfig,
    (size, key_sections): (usize, usize),
    restore: Option<Restore>,
    on_fatal: impl Fn(&Fatal) + Send + Sync + 'static,
) -> Result<Arc<EncryptedMemory>, Error> {
    let mut settings = Config::new(size);
    let range = (config.clear_pages()).at_least(config.boot_clear_pages.unwrap_or(0));
    settings.clear_pages = range.least();
    settings.key_sections = key_sections;
    settings.threads = config.cpus;
    settings.protection = config.protection.clone();
    settings.restore = restore;
    settings.policy = config.policy;
    settings.public_pages = config.public_pages;
    if let Some(path) = &config.trace {
        settings.trace = Some(Box::new(TraceFile::create(path)?));
    }
    let sandbox = config.sandbox();
    settings.confine = Box::new(move || sandbox.enter(Role::Pager));
    settings.on_fatal = Box::new(on_fatal);
    let memory = EncryptedMemory::new(settings)?;
    memory.adjust(range).map_err(SetupError::from)?;
    if config.clear_pages().least() >= config.memory / PAGE_SIZE {
        tracing::info!(
            "Clear is as large as the guest's memory, so nothing need be sealed: \
             all of it may be plaintext until Clear is resized"
        );
    }
    if !memory.is_unswappable() {
        tracing::warn!(
            "the memlock limit is too low to lock Clear. This host has no swap, so that is safe \
             as long as none is added; `cryptvmm doctor` shows the fix."
        );
    }
    Ok(Arc::new(memory))
}

/// Once the memory has dropped KVM's mappings, any access maps a page again, writable, and so
/// logs it. KVM does not promise that; a lab test pins it.
struct DirtyLog {
    vm: Arc<VmFd>,
    regions: Vec<Region>,
}

impl Recency for DirtyLog {
    fn report(&mut self, touched: &mut dyn FnMut(usize)) -> io::Result<()> {
        for (slot, region) in (0..).zip(&self.regions) {
            let log = self.vm.get_dirty_log(slot, region.len)?;
            for (first, mut word) in (region.offset / PAGE_SIZE..).step_by(64).zip(log) {
                while word != 0 {
                    touched(first + word.trailing_zeros() as usize);
                    word &= word - 1;
                }
            }
        }
        Ok(())
    }
}
