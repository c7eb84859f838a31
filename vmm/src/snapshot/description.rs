//! The machine in a snapshot: Firecracker's configuration file, and what that has no words for.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use memory_backend::KernelCode;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::config::{Description, DiskConfig, Medium, Stamp, VmConfig};

/// It is left out when there is nothing to say.
const OUR_KEY: &str = "cryptvmm";

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Ours {
    publish: Vec<String>,
    /// The IDs of the drives whose plaintext the guest sees.
    encrypted_drives: Vec<String>,
    /// One for each drive, or none.
    stamps: Vec<Stamp>,
    public_drives: Vec<String>,
    kernel_code: KernelCode,
    /// The sizes of the scratch disks, and the files of detached headers, by the IDs of their drives.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    scratch_drives: BTreeMap<String, u64>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    headers: BTreeMap<String, PathBuf>,
}

pub(super) fn write(config: &VmConfig) -> io::Result<Vec<u8>> {
    let encrypted = config.disks.iter().filter(|disk| disk.must_be_encrypted);
    let public = config.disks.iter().filter(|disk| disk.is_public);
    let scratch = |disk: &DiskConfig| match disk.medium {
        Medium::Scratch(size) => Some((disk.id.clone(), size)),
        _ => None,
    };
    let header = |disk: &DiskConfig| Some((disk.id.clone(), disk.header.clone()?));
    let ours = Ours {
        scratch_drives: config.disks.iter().filter_map(scratch).collect(),
        headers: config.disks.iter().filter_map(header).collect(),
        public_drives: public.map(|disk| disk.id.clone()).collect(),
        kernel_code: config.kernel_code.clone(),
        publish: config.publish.iter().map(ToString::to_string).collect(),
        encrypted_drives: encrypted.map(|disk| disk.id.clone()).collect(),
        stamps: config
            .disks
            .iter()
            .filter_map(|disk| disk.stamp.clone())
            .collect(),
    };
    let mut all = serde_json::to_value(Description::of(config))?;
    if ours != Ours::default() {
        all[OUR_KEY] = serde_json::to_value(ours)?;
    }
    Ok(serde_json::to_vec(&all)?)
}

pub(super) fn read(json: &[u8]) -> io::Result<VmConfig> {
    let mut all: Map<String, Value> = serde_json::from_slice(json)?;
    let ours = all.remove(OUR_KEY).map(Ours::deserialize).transpose()?;
    let ours = ours.unwrap_or_default();
    let mut config = Description::deserialize(Value::Object(all))?.to_config();
    let ports = ours.publish.iter().map(|port| port.parse());
    config.publish = ports.collect::<Result<_, _>>().map_err(io::Error::other)?;
    let mut stamps = ours.stamps.into_iter();
    for disk in &mut config.disks {
        disk.must_be_encrypted = ours.encrypted_drives.contains(&disk.id);
        disk.is_public = ours.public_drives.contains(&disk.id);
        disk.stamp = stamps.next();
        disk.header = ours.headers.get(&disk.id).cloned();
        disk.medium = ours
            .scratch_drives
            .get(&disk.id)
            .map_or(Medium::Path, |&it| Medium::Scratch(it));
    }
    config.kernel_code = ours.kernel_code;
    config.validate().map_err(io::Error::other)?;
    Ok(config)
}
