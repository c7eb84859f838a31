//! The settings of the metadata service.

use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use mmds::{Store, Version};
use serde::{Deserialize, Serialize};

use super::{ConfigError, NetConfig, VmConfig};

/// The most bytes of metadata, unless the program chooses.
pub const DEFAULT_MMDS_LIMIT: usize = 51200;
/// RFC 3927, 2.1.
const LINK_LOCAL: RangeInclusive<Ipv4Addr> =
    Ipv4Addr::new(169, 254, 1, 0)..=Ipv4Addr::new(169, 254, 254, 255);

/// Where the guest finds the metadata service.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MmdsConfig {
    /// Whether it needs a token.
    pub version: Version,
    /// The IDs of the interfaces that reach it.
    pub network_interfaces: Vec<String>,
    /// A link-local address.
    pub ipv4_address: Ipv4Addr,
}

impl Default for MmdsConfig {
    /// Version 1 at the usual address, on no interface yet.
    fn default() -> Self {
        Self {
            version: Version::V1,
            network_interfaces: Vec::new(),
            ipv4_address: mmds::DEFAULT_ADDRESS,
        }
    }
}

/// Each of these is for a resolved configuration.
impl VmConfig {
    pub(super) fn validate_mmds(&self) -> Result<(), ConfigError> {
        if self.mmds_limit() > mmds::MAX_LIMIT {
            return Err(ConfigError::MmdsLimit(self.mmds_limit()));
        }
        let Some(mmds) = &self.mmds else {
            return Ok(());
        };
        let is_missing = |id: &&String| self.interfaces.iter().all(|net| net.id != **id);
        if mmds.network_interfaces.is_empty() {
            Err(ConfigError::NoMmdsInterface)
        } else if !LINK_LOCAL.contains(&mmds.ipv4_address) {
            Err(ConfigError::MmdsAddress(mmds.ipv4_address))
        } else if let Some(id) = mmds.network_interfaces.iter().find(is_missing) {
            Err(ConfigError::MmdsInterface(id.clone()))
        } else {
            Ok(())
        }
    }

    pub(crate) fn mmds_limit(&self) -> usize {
        self.mmds_size_limit.unwrap_or(DEFAULT_MMDS_LIMIT)
    }

    /// The interfaces that reach the service.
    pub(crate) fn mmds_interfaces(&self) -> impl Iterator<Item = &NetConfig> {
        let ids = self.mmds.as_ref().map(|mmds| &mmds.network_interfaces);
        let is_named = move |net: &&NetConfig| ids.is_some_and(|ids| ids.contains(&net.id));
        self.interfaces.iter().filter(is_named)
    }

    /// The bytes that the service needs after the guest's RAM.
    pub(crate) fn mmds_room(&self) -> usize {
        if self.mmds.is_none() && self.metadata.is_none() && self.mmds_size_limit.is_none() {
            return 0;
        }
        Store::room_for(self.mmds_limit(), self.mmds_interfaces().count())
    }
}
