//! Lists the pages of an initrd's files (Linux: `driver-api/early-userspace/buffer-format`).
//!
//! It stops in silence at whatever it cannot read. The guest then only has fewer public pages.

use std::io::{self, BufRead, BufReader, Read};

use memory_backend::{PAGE_SIZE, PublicFiles};

use super::compression;

/// The most bytes that are read, and the most that are unpacked.
const LONGEST: u64 = 256 << 20;
const HEADER: usize = 110;

pub(super) fn pages_of(initrd: impl Read) -> PublicFiles {
    let (mut files, bytes) = (PublicFiles::default(), BufReader::new(initrd.take(LONGEST)));
    visit_pages(bytes, &mut |page| files.add(page));
    files
}

/// Plain archives, and after them one compressed stream of more.
fn visit_pages(mut bytes: impl BufRead, visit: &mut dyn FnMut(&[u8])) {
    if read_archives(&mut bytes, visit).is_ok()
        && let Some(decoder) = compression::decoder(bytes)
    {
        let _ = read_archives(&mut BufReader::new(decoder.take(LONGEST)), visit);
    }
}

/// Up to the end, or the first byte of something else.
fn read_archives(from: &mut dyn BufRead, visit: &mut dyn FnMut(&[u8])) -> io::Result<()> {
    loop {
        match from.fill_buf()?.first() {
            // Each entry and each archive is padded with zeros.
            Some(0) => from.consume(1),
            Some(b'0') => read_entry(from, visit)?,
            _ => return Ok(()),
        }
    }
}

fn read_entry(from: &mut dyn BufRead, visit: &mut dyn FnMut(&[u8])) -> io::Result<()> {
    let (mut header, mut page) = ([0; HEADER], [0; PAGE_SIZE]);
    from.read_exact(&mut header)?;
    let field = |index: usize| {
        let digits = str::from_utf8(&header[6 + 8 * index..][..8]).map_err(io::Error::other)?;
        usize::from_str_radix(digits, 16).map_err(io::Error::other)
    };
    let (len, name) = (
        field(6)?,
        (HEADER + field(11)?).next_multiple_of(4) - HEADER,
    );
    io::copy(&mut from.take(name as u64), &mut io::sink())?;
    for start in (0..len).step_by(PAGE_SIZE) {
        let part = &mut page[..PAGE_SIZE.min(len - start)];
        from.read_exact(part)?;
        visit(part);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn archive(files: &[&[u8]]) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (file, name) in files.iter().zip(["a\0", "bin/b\0", "TRAILER!!!\0"]) {
            let (zeros, len, name_len) =
                (|count: usize| "0".repeat(8 * count), file.len(), name.len());
            let header = format!(
                "070701{}{len:08X}{}{name_len:08x}{}",
                zeros(6),
                zeros(4),
                zeros(1)
            );
            for part in [&[header.as_bytes(), name.as_bytes()].concat()[..], file] {
                bytes.extend(part);
                bytes.resize(bytes.len().next_multiple_of(4), 0);
            }
        }
        bytes.resize(bytes.len().next_multiple_of(512), 0);
        bytes
    }

    fn pages(initrd: &[u8]) -> Vec<Vec<u8>> {
        let mut pages = Vec::new();
        visit_pages(initrd, &mut |page| pages.push(page.to_vec()));
        pages
    }

    #[test]
    fn files_are_found_in_plain_and_compressed_archives_and_damage_only_ends_the_list() {
        let long = [vec![0; PAGE_SIZE], vec![7; 3]];
        let plain = archive(&[b"0", &long.concat(), b""]);
        let packed = zstd::encode_all(&archive(&[b"packed"])[..], 1).unwrap();
        let mut initrd = [plain.clone(), plain, packed].concat();
        let of_one = [&b"0"[..], &long[0], &long[1]];
        assert_eq!(
            pages(&initrd),
            [&of_one[..], &of_one, &[b"packed"]].concat()
        );

        let mut rng = fastrand::Rng::with_seed(6);
        for _ in 0..500 {
            let at = rng.usize(..initrd.len());
            assert!(pages(&initrd[..at]).len() <= 7);
            initrd[at % 400] = rng.u8(..);
        }
    }
}
