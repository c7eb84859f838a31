//! Reads a bzImage's setup header (Linux: `arch/x86/boot`), for a kernel that unpacks itself.

use linux_loader::bootparam::{XLF_KERNEL_64, setup_header};

use super::{BootFile, Entry, Kernel, Problem, Segment};

const HEADER_OFFSET: u64 = 0x1F1;
const MAGIC_OFFSET: usize = 0x202;
const ENTRY_64_OFFSET: u64 = 0x200;
const FIXED_LOAD_ADDRESS: u64 = 1 << 20;

pub(super) fn is_one(start: &[u8]) -> bool {
    start.get(MAGIC_OFFSET..MAGIC_OFFSET + 4) == Some(b"HdrS")
}

pub(super) fn read(file: &BootFile) -> Result<Kernel, Problem> {
    let header: setup_header = file.structure(HEADER_OFFSET)?;
    if header.version < 0x20C {
        return Err(Problem::Unsupported(
            "its boot protocol is older than 2.12 (Linux 3.8)",
        ));
    } else if header.xloadflags & XLF_KERNEL_64 == 0 {
        return Err(Problem::Unsupported("it is a 32-bit kernel"));
    }
    let setup_sectors = if header.setup_sects == 0 {
        4
    } else {
        header.setup_sects
    };
    let start = (u64::from(setup_sectors) + 1) * 512;
    // `syssize` counts 16-byte units, rounded up.
    let len = file.len().saturating_sub(start);
    if len == 0 || len.div_ceil(16) < header.syssize.into() {
        return Err(Problem::Truncated);
    }

    // It unpacks at its preferred address wherever it is loaded, and takes `init_size` from there.
    let preferred = header.pref_address;
    let address = if header.relocatable_kernel == 0 {
        FIXED_LOAD_ADDRESS
    } else {
        preferred
    };
    let unpacked_end = preferred.saturating_add(header.init_size.into());
    Ok(Kernel {
        segments: vec![Segment {
            part: start..file.len(),
            address,
            is_read_only: false,
        }],
        code: None,
        end: unpacked_end.max(address.saturating_add(len)),
        entry: Entry::Linux64(address.saturating_add(ENTRY_64_OFFSET)),
        header,
    })
}
