//! The routes of `/mmds`. Until there is a VM the data waits here, and then it is sealed in the VM's
//! memory.

use std::sync::Arc;

use mmds::{Document, Store};
use serde_json::{Value, json};

use super::refusal::{Outcome, Refusal};
use super::state::Api;
use crate::lifecycle::Controller;

impl Api {
    pub(super) fn metadata(&self) -> Outcome<Value> {
        // First, for the launch takes it away only once the VM is there.
        let waiting = self.waiting_metadata.lock().clone();
        Ok(match (self.vm.get(), waiting) {
            (Some(vm), _) => store_of(vm)?.get()?,
            (None, Some(document)) => document.get()?,
            (None, None) => json!({}),
        })
    }

    /// Replaces the metadata, as `PUT /mmds` does.
    pub fn put_metadata(&self, json: &[u8]) -> Result<(), Refusal> {
        self.change_metadata(
            |_| Document::parse(json, self.mmds_size_limit),
            |store| store.put(json),
        )
    }

    pub(super) fn patch_metadata(&self, patch: &[u8]) -> Outcome {
        self.change_metadata(
            |old| {
                old.ok_or(mmds::Error::Empty)?
                    .patched(patch, self.mmds_size_limit)
            },
            |store| store.patch(patch),
        )
    }

    fn change_metadata(
        &self,
        before_boot: impl FnOnce(Option<&Document>) -> Result<Document, mmds::Error>,
        after_boot: impl FnOnce(&Store) -> Result<(), mmds::Error>,
    ) -> Outcome {
        let _not_launching = self.changing.lock();
        if let Some(vm) = self.vm.get() {
            let _not_saving = vm.changing.lock();
            return Ok(after_boot(&*store_of(vm)?)?);
        }
        let mut waiting = self.waiting_metadata.lock();
        *waiting = Some(before_boot(waiting.as_ref())?);
        Ok(())
    }
}

fn store_of(vm: &Controller) -> Outcome<Arc<Store>> {
    vm.metadata()?.ok_or(Refusal::NoMmds)
}
