//! Checksum and segmentation offloads (5.1.3). The host's kernel does the work: all that the device
//! does is to pass each frame's header on, and to keep from a driver what it did not ask for.

use virtio_bindings::virtio_net::*;

/// What a device offers on a tap that takes headers. Without merged buffers, a driver that takes
/// long frames would set 17 pages aside for each one, however short.
pub(super) const OFFERED: u64 = 1 << VIRTIO_NET_F_CSUM
    | 1 << VIRTIO_NET_F_HOST_TSO4
    | 1 << VIRTIO_NET_F_HOST_TSO6
    | 1 << VIRTIO_NET_F_GUEST_CSUM
    | 1 << VIRTIO_NET_F_GUEST_TSO4
    | 1 << VIRTIO_NET_F_GUEST_TSO6
    | 1 << VIRTIO_NET_F_MRG_RXBUF;

/// The features that a driver accepted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Offloads(pub(super) u64);

impl Offloads {
    fn has(self, feature: u32) -> bool {
        self.0 & 1 << feature != 0
    }

    pub(super) fn merges_buffers(self) -> bool {
        self.has(VIRTIO_NET_F_MRG_RXBUF)
    }

    /// The argument of `TUNSETOFFLOAD`.
    pub(super) fn for_tap(self) -> libc::c_uint {
        let flag = |feature, flag| if self.has(feature) { flag } else { 0 };
        let segments = flag(VIRTIO_NET_F_GUEST_TSO4, libc::TUN_F_TSO4)
            | flag(VIRTIO_NET_F_GUEST_TSO6, libc::TUN_F_TSO6);
        flag(VIRTIO_NET_F_GUEST_CSUM, libc::TUN_F_CSUM | segments)
    }

    /// Whether the driver can take the frame behind `header` (5.1.6.4.1). It may have been queued
    /// for an earlier driver.
    pub(super) fn admit(self, header: &mut [u8]) -> bool {
        let (flags, segments) = (u32::from(header[0]), u32::from(header[1]));
        let takes_checksums = self.has(VIRTIO_NET_F_GUEST_CSUM);
        if !takes_checksums {
            header[0] = 0;
        }
        (takes_checksums || flags & VIRTIO_NET_HDR_F_NEEDS_CSUM == 0)
            && match segments {
                VIRTIO_NET_HDR_GSO_NONE => true,
                VIRTIO_NET_HDR_GSO_TCPV4 => self.has(VIRTIO_NET_F_GUEST_TSO4),
                VIRTIO_NET_HDR_GSO_TCPV6 => self.has(VIRTIO_NET_F_GUEST_TSO6),
                _ => false,
            }
    }
}
