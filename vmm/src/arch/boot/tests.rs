//! A bzImage made here, unpacked by each way that Linux packs one.

use std::collections::HashSet;
use std::io::Write;
use std::sync::Arc;

use linux_loader::bootparam::boot_params;
use linux_loader::elf::{Elf64_Ehdr, Elf64_Phdr, PT_LOAD};
use memory_backend::PlainMemory;
use vm_memory::ByteValued;

use super::*;

const LINKED: u64 = 16 << 20;
const CODE: usize = 100_000;
const MEMORY: usize = 128 << 20;
/// The first lies across two of the loader's chunks.
const PLACES: [usize; 3] = [65_533, 40, CODE - 4];

fn code() -> Vec<u8> {
    let mut code = vec![0; CODE];
    fastrand::Rng::with_seed(15).fill(&mut code);
    code
}

/// `lists` are those of the relocations, as offsets in the code.
fn vmlinux(lists: &[&[usize]]) -> Vec<u8> {
    let header = Elf64_Ehdr {
        e_ident: *b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0",
        e_machine: 62,
        e_entry: LINKED,
        e_phoff: 64,
        e_phnum: 1,
        e_shoff: 120 + CODE as u64,
        ..Default::default()
    };
    let segment = Elf64_Phdr {
        p_type: PT_LOAD,
        p_offset: 120,
        p_paddr: LINKED,
        p_filesz: CODE as u64,
        ..Default::default()
    };
    let word = |&offset: &usize| u32::try_from(0x8100_0000 + offset).unwrap();
    let words = lists
        .iter()
        .flat_map(|list| [0].into_iter().chain(list.iter().map(word)));
    let lists: Vec<_> = words.flat_map(u32::to_le_bytes).collect();
    [header.as_slice(), segment.as_slice(), &code(), &lists].concat()
}

fn packed(way: &str, elf: &[u8]) -> Vec<u8> {
    let size = |bytes: &[u8]| u32::try_from(bytes.len()).unwrap().to_le_bytes();
    let stream = match way {
        "zstd" => zstd::encode_all(elf, 3).unwrap(),
        "lz4" => {
            let block = lz4_flex::block::compress(elf);
            [b"\x02\x21\x4c\x18", &size(&block), &*block].concat()
        }
        "gzip" => {
            let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
            encoder.write_all(elf).unwrap();
            return encoder.finish().unwrap();
        }
        "xz" => {
            let mut file = tempfile::NamedTempFile::new().unwrap();
            file.write_all(elf).unwrap();
            let mut xz = std::process::Command::new("xz");
            xz.args(["--check=crc32", "--x86", "--lzma2", "-c"]);
            xz.arg(file.path()).output().unwrap().stdout
        }
        _ => [b"BZh9", elf].concat(),
    };
    [stream, size(elf).into()].concat()
}

/// Returns where it starts, what lies there, and whether it is told of KASLR.
fn load(payload: &[u8], cmdline: &str) -> (u64, Vec<u8>, bool) {
    let header = setup_header {
        setup_sects: 1,
        header: u32::from_le_bytes(*b"HdrS"),
        version: 0x20F,
        xloadflags: 1,
        relocatable_kernel: 1,
        kernel_alignment: 2 << 20,
        pref_address: LINKED,
        init_size: 8 << 20,
        initrd_addr_max: u32::MAX,
        cmdline_size: 2047,
        payload_length: payload.len().try_into().unwrap(),
        ..Default::default()
    };
    let mut setup = [&[0; 0x1F1], header.as_slice()].concat();
    setup.resize(1024, 0);
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, [&setup, payload].concat()).unwrap();
    let mut config = VmConfig::new(file.path());
    (config.memory, config.cmdline) = (MEMORY, cmdline.into());
    let memory = Arc::new(PlainMemory::new(MEMORY).unwrap());
    let ram = GuestRam::new(memory, &layout::regions(MEMORY));
    let Entry::Linux64(entry) = Plan::new(&config).unwrap().load(&ram, &config).unwrap() else {
        panic!("it has no PVH entry point");
    };
    let (mut loaded, mut parameters) = (vec![0; CODE], boot_params::default());
    let read = |at, into| ram.memory().read(at, into).unwrap();
    read(usize::try_from(entry).unwrap(), &mut loaded);
    read(layout::BOOT_INFO, parameters.as_mut_slice());
    (entry, loaded, parameters.hdr.loadflags & 2 != 0)
}

fn number<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes[at..at + N].try_into().unwrap()
}

#[test]
fn each_kind_of_address_moves_by_one_random_step_and_nothing_else_changes() {
    let (mut shifts, mut entries) = (HashSet::new(), HashSet::new());
    let [wide, inverse, narrow] = PLACES;
    for (round, way) in ["zstd", "lz4", "gzip", "xz"]
        .repeat(4)
        .into_iter()
        .enumerate()
    {
        let has_inverse = round < 8;
        let elf = match has_inverse {
            true => vmlinux(&[&[wide], &[inverse], &[narrow]]),
            false => vmlinux(&[&[wide], &[narrow]]),
        };
        let (entry, loaded, has_kaslr) = load(&packed(way, &elf), "");
        let mut expected = code();
        let [old, new] = [&expected, &loaded].map(|it| u64::from_le_bytes(number(it, wide)));
        let shift = u32::try_from(new - old).expect(way);
        expected[wide..wide + 8].copy_from_slice(&new.to_le_bytes());
        for (at, step) in [
            (narrow, shift),
            (inverse, shift.wrapping_neg() * u32::from(has_inverse)),
        ] {
            let moved = u32::from_le_bytes(number(&expected, at)).wrapping_add(step);
            expected[at..at + 4].copy_from_slice(&moved.to_le_bytes());
        }
        assert!(loaded == expected && has_kaslr, "{way}");
        assert!(shift % (2 << 20) == 0 && shift <= 1000 << 20);
        assert!(entry % (2 << 20) == 0 && (LINKED..=120 << 20).contains(&entry));
        shifts.insert(shift);
        entries.insert(entry);
    }
    assert!(shifts.len() > 4 && entries.len() > 4);
}

#[test]
fn a_kernel_stays_where_it_was_linked_if_it_must() {
    let movable = packed("zstd", &vmlinux(&[&[0], &[8]]));
    assert!(load(&movable, "quiet nokaslr") == (LINKED, code(), false));
    assert!(load(&packed("zstd", &vmlinux(&[])), "") == (LINKED, code(), false));
}

#[test]
fn whatever_is_unusual_is_left_to_unpack_itself() {
    let usual = vmlinux(&[&[0], &[8]]);
    let mut cut = packed("zstd", &usual);
    cut.drain(5000..6000);
    for (payload, cmdline) in [
        (packed("bzip2", &usual), ""),
        (cut, ""),
        (packed("zstd", &usual), "mem=64M"),
        (packed("zstd", &usual), "hugepagesz=1G hugepages=2"),
        (packed("zstd", &usual), "memmap=8M$32M"),
        (packed("zstd", &code()), ""),
        (packed("zstd", &vec![0; 9 << 20]), ""),
        (packed("zstd", &vmlinux(&[&[0]])), ""),
        (packed("zstd", &vmlinux(&[&[CODE - 4], &[0]])), ""),
    ] {
        assert_eq!(load(&payload, cmdline).0, LINKED + 0x200, "{cmdline}");
    }
}
