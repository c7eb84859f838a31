//! `cryptvmm audit --image`

use std::fs::File;
use std::io::{Cursor, Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use audit::{Attack, Bounds, Expected, Findings, Report, scan};
use memory_backend::PAGE_SIZE;

pub fn audit(path: &Path, pattern: &[u8], clear_pages: usize) -> Result<Report> {
    let found = search(path, pattern).with_context(|| format!("image {}", path.display()))?;
    let bounds = Bounds {
        plain: Expected::AtMost(clear_pages),
        // It depends on the root, which a dump does not tell.
        recovered: None,
    };
    let mut report = Report::new(clear_pages, None);
    report.add(&path.to_string_lossy(), found, bounds);
    Ok(report)
}

fn search(path: &Path, pattern: &[u8]) -> Result<Findings> {
    let mut file = File::open(path)?;
    if file.rewind().is_ok() {
        return examine(file, pattern);
    }
    // The attacker goes back and forth, which a pipe cannot.
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    examine(Cursor::new(bytes), pattern)
}

fn examine(mut image: impl Read + Seek, pattern: &[u8]) -> Result<Findings> {
    let plain = scan(&mut image, pattern)?;
    // Finding nothing in it would pass.
    ensure!(image.stream_position()? > 0, "it is empty");
    let decrypted = Attack::on(image)?.decrypt(pattern)?;
    Ok(Findings { plain, decrypted })
}

/// Reads hexadecimal bytes, in the order in which they lie in memory.
pub fn parse_pattern(text: &str) -> anyhow::Result<Box<[u8]>> {
    let text = text.trim().to_ascii_lowercase();
    let digits = (text.strip_prefix("0x").unwrap_or(&text)).replace([' ', ':', '_'], "");
    match hex::decode(digits) {
        Ok(bytes) if (1..=PAGE_SIZE).contains(&bytes.len()) => Ok(bytes.into()),
        _ => anyhow::bail!("give 1 to 4096 bytes as pairs of hexadecimal digits, such as deadbeef"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_is_read_however_it_is_spelt() {
        for text in ["deadbeef", "0xDEADBEEF", "de ad be ef\r\n", "de:ad:be:ef"] {
            assert_eq!(*parse_pattern(text).unwrap(), [0xDE, 0xAD, 0xBE, 0xEF]);
        }
        assert!(
            ["", "0x", "abc", "secret"]
                .iter()
                .all(|t| parse_pattern(t).is_err())
        );
    }
}
