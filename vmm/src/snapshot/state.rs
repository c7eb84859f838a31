//! The machine's state as bytes: a version, then parts that each start with their length.
//! docs/snapshot-format.md lists the parts. The bytes are the guest's secrets, so they are only borrowed.

use std::io::{self, Write};

use kvm_ioctls::VmFd;
use memory_backend::Secret;
use zerocopy::{FromBytes, IntoBytes};

use super::chips::Chips;
use super::{SnapshotError, VERSION, description};
use crate::config::{Stamp, VmConfig};
use crate::devices::Bus;
use crate::parts::{Reader, Writer, malformed};
use crate::vcpu::{MAX_SAVED_BYTES, Paused, SavedVcpu};

/// Reads a machine that stands still. Returns a buffer, and how much of it is used.
pub(crate) fn capture(
    config: &VmConfig,
    (vm, msrs): (&VmFd, &[u32]),
    vcpus: &Paused<'_>,
    bus: &Bus,
) -> io::Result<(Secret, usize)> {
    let description = description::write(config)?;
    let room = description.len()
        + 4096
        + config.cpus * MAX_SAVED_BYTES
        + bus.virtio.len() * (4 + virtio_devices::MAX_STATE_BYTES);
    let mut state = Secret::new(room)?;
    let mut out = Writer(&mut state);
    out.0.write_all(&VERSION.to_le_bytes())?;
    out.part(&description)?;
    out.part(Chips::of(vm)?.as_bytes())?;
    vcpus.save(msrs, &mut out)?;
    // After the interrupt controllers: each raises again whatever those may have missed.
    out.filled(|out| bus.console.save(out))?;
    out.part(&bus.keyboard.save())?;
    (bus.virtio.iter()).try_for_each(|device| out.filled(|out| device.save(out)))?;
    let used = room - out.0.len();
    Ok((state, used))
}

/// A state whose parts have been found.
pub(crate) struct State<'state> {
    pub(crate) config: VmConfig,
    chips: &'state [u8],
    pub(crate) vcpus: Vec<SavedVcpu<'state>>,
    serial: &'state [u8],
    keyboard: &'state [u8],
    virtio: Vec<&'state [u8]>,
}

impl<'state> State<'state> {
    pub(crate) fn parse(bytes: &'state [u8]) -> Result<Self, SnapshotError> {
        let mut from = Reader(bytes);
        match from.word().map_err(SnapshotError::State)? {
            VERSION => Self::parts(from).map_err(SnapshotError::State),
            other => Err(SnapshotError::Version(other)),
        }
    }

    fn parts(mut from: Reader<'state>) -> io::Result<Self> {
        let config = description::read(from.part()?)?;
        let (cpus, devices) = (0..config.cpus, 0..config.device_count());
        let mut state = Self {
            config,
            chips: from.one::<Chips>()?,
            vcpus: (cpus.map(|_| SavedVcpu::read(&mut from))).collect::<io::Result<_>>()?,
            serial: from.part()?,
            keyboard: from.part()?,
            virtio: devices.map(|_| from.part()).collect::<io::Result<_>>()?,
        };
        for (disk, device) in state.config.disks.iter_mut().zip(&state.virtio) {
            // With no stamp, a drive's state ends in 16 bytes of configuration: first its capacity.
            let config = device.last_chunk::<16>().ok_or_else(malformed)?;
            let sectors = u64::from_le_bytes(std::array::from_fn(|byte| config[byte]));
            let stamp = disk.stamp.get_or_insert(Stamp::of_size(sectors));
            disk.sector_size = Some(stamp.sector_size);
        }
        from.0.is_empty().then_some(state).ok_or_else(malformed)
    }

    /// All but the vCPUs, which come first.
    pub(crate) fn restore_devices(
        &self,
        vm: &VmFd,
        bus: &Bus,
        advance_clock: bool,
    ) -> io::Result<()> {
        let chips = Chips::read_from_bytes(self.chips).expect("the size was checked");
        chips.restore(vm, advance_clock)?;
        bus.console.put_state(&mut { self.serial })?;
        bus.keyboard.restore(self.keyboard)?;
        let mut devices = bus.virtio.iter().zip(&self.virtio);
        devices.try_for_each(|(device, &state)| device.restore(&mut { state }))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::{UnixDatagram, UnixListener};
    use std::sync::Arc;

    use memory_backend::PlainMemory;
    use virtio_devices::balloon::{Balloon, Options};
    use virtio_devices::block::Disk;
    use virtio_devices::net::Tap;
    use virtio_devices::{Device, GuestRam, MmioTransport, RateLimiter};

    use super::*;

    /// Of the demo guest, booted with two vCPUs and one device of each kind. Never change it.
    const VERSION_1: &[u8] = include_bytes!("../../tests/fixtures/state-v1");

    #[test]
    fn the_state_of_version_1_is_still_read_and_its_devices_come_back_live() {
        let state = State::parse(VERSION_1).unwrap();
        let config = &state.config;
        assert_eq!((state.vcpus.len(), config.memory), (2, 256 << 20));
        assert_eq!(
            (&*config.disks[0].id, &*config.interfaces[0].tap),
            ("vda", "tap0")
        );
        let stamp = config.disks[0].stamp.as_ref().unwrap();
        assert_eq!(
            (stamp.sectors, stamp.sector_size, &stamp.file),
            (2048, 512, &None)
        );
        let console = crate::legacy::Console::new(Box::new(io::sink())).unwrap();
        console.put_state(&mut { state.serial }).unwrap();
        assert_eq!(console.read(3), 0x13, "the line's format, as Linux set it");

        let folder = tempfile::tempdir().unwrap();
        let [disk, vsock] = ["disk", "vsock"].map(|name| folder.path().join(name));
        std::fs::write(&disk, [0; 512]).unwrap();
        let memory = Arc::new(PlainMemory::new(config.memory).unwrap());
        let ram = Arc::new(GuestRam::new(
            memory.clone(),
            &crate::layout::regions(config.memory),
        ));
        let tap = Tap::with_headers(UnixDatagram::unbound().unwrap().into()).unwrap();
        let balloon = Balloon::new(Options {
            deflate_on_oom: true,
            stats_interval: std::time::Duration::from_secs(5),
            free_page_reporting: true,
            ..Options::default()
        });
        let devices = [
            Device::block(Disk::open(&disk, false).unwrap()),
            Device::net(tap, [0; 6]),
            Device::vsock(UnixListener::bind(&vsock).unwrap(), &vsock, 3).unwrap(),
            Device::entropy(RateLimiter::default()),
            Device::balloon(&balloon, memory),
        ];
        assert_eq!(state.virtio.len(), devices.len());
        for (device, mut saved) in devices.into_iter().zip(state.virtio) {
            let ((transport, _), mut status) =
                (MmioTransport::new(device, ram.clone()).unwrap(), [0; 4]);
            transport.restore(&mut saved).unwrap();
            transport.read(0x70, &mut status);
            assert_eq!((status[0], saved.len()), (0xF, 0), "DRIVER_OK");
        }
    }

    #[test]
    fn a_state_that_is_cut_extended_or_newer_is_refused_and_no_damage_panics() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let (mut bytes, at) = (VERSION_1.to_vec(), rng.usize(..VERSION_1.len()));
            assert!(State::parse(&bytes[..at]).is_err());
            bytes[at % 1500] = rng.u8(..);
            drop(State::parse(&bytes));
        }
        assert!(State::parse(&[VERSION_1, &[0]].concat()).is_err());
        let newer = [&[2], &VERSION_1[1..]].concat();
        assert!(matches!(
            State::parse(&newer),
            Err(SnapshotError::Version(2))
        ));
    }
}
