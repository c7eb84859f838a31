//! Sizes as people type them.

use memory_backend::{ClearRange, PAGE_SIZE};

const MIB: u128 = 1 << 20;

/// The text is not a size.
#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error("{0:?} is not a size. Write it like {1}.")]
pub struct SizeError(String, &'static str);

/// The size of Clear.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ClearSize {
    /// A number of pages, or a range in which it follows the work.
    Pages(ClearRange),
    /// A share, above 0 and up to 1, of the pages in use.
    Share(f64),
}

impl std::str::FromStr for ClearSize {
    type Err = SizeError;

    /// Reads what [`parse_range`] does, or a share such as `10%`.
    fn from_str(text: &str) -> Result<Self, SizeError> {
        let size = match text.trim().strip_suffix('%') {
            Some(percent) => (percent.trim_end().parse().ok())
                .filter(|&percent: &f64| percent > 0.0 && percent <= 100.0)
                .map(|percent| Self::Share(percent / 100.0)),
            None if text.contains("..") => Some(Self::Pages(parse_range(text)?)),
            None => parse_range(text).ok().map(Self::Pages),
        };
        let forms = "1024 (pages), 4MiB, 1024..32768, or for a VM a share above 0%, up to 100%";
        size.ok_or_else(|| SizeError(text.into(), forms))
    }
}

/// Reads what [`parse_pages`] does, or two of those as `LEAST..MOST`.
pub fn parse_range(text: &str) -> Result<ClearRange, SizeError> {
    let forms = "1024 (pages), 4MiB, or a range with the least first, such as 1024..32768 or 4M..128M. A k means KiB";
    ClearRange::parse(text, |size| {
        parse_pages(size).ok().filter(|_| !text.contains("..."))
    })
    .ok_or_else(|| SizeError(text.into(), forms))
}

/// Reads a number of pages, or a size with a unit. That is rounded down, since it is a bound.
pub fn parse_pages(text: &str) -> Result<usize, SizeError> {
    let lower = text.trim().to_ascii_lowercase();
    let pages = if lower.ends_with(|c: char| c.is_ascii_alphabetic()) {
        // Less than a page is a mistake, such as 1k for a thousand pages.
        let bytes = bytes(&lower).filter(|&bytes| bytes == 0 || bytes >= PAGE_SIZE as u128);
        bytes.and_then(|bytes| (bytes / PAGE_SIZE as u128).try_into().ok())
    } else {
        lower.parse().ok()
    };
    pages.ok_or_else(|| SizeError(text.into(), "1024 (pages) or 4MiB"))
}

/// Reads a size such as `512`, `512MiB` or `1.5G` into bytes, rounded up to a whole MiB. Units are
/// binary however they are spelt, and a bare number is MiB.
pub fn parse_size(text: &str) -> Result<usize, SizeError> {
    let bytes = bytes(&text.trim().to_ascii_lowercase());
    let bytes = bytes.and_then(|bytes| usize::try_from(bytes.checked_next_multiple_of(MIB)?).ok());
    let forms = "512M or 1.5G; a bare number is MiB";
    (bytes.filter(|&bytes| bytes > 0)).ok_or_else(|| SizeError(text.into(), forms))
}

fn bytes(text: &str) -> Option<u128> {
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit: u128 = match &text[number.len()..] {
        "k" | "kb" | "ki" | "kib" => 1 << 10,
        "" | "m" | "mb" | "mi" | "mib" => MIB,
        "g" | "gb" | "gi" | "gib" => 1 << 30,
        "t" | "tb" | "ti" | "tib" => 1 << 40,
        _ => return None,
    };
    let number = number.trim_end();
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = [whole, fraction].concat();
    if !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let scale = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    Some(
        digits
            .parse::<u128>()
            .ok()?
            .checked_mul(unit)?
            .div_ceil(scale),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_spelling_is_binary() {
        for text in [
            "512", "512M", "512m", "512Mi", "512MiB", "512MB", " 512 MB ", "0.5G", "524288k",
        ] {
            assert_eq!(parse_size(text), Ok(512 << 20), "{text}");
        }
        assert_eq!(parse_size("1G"), Ok(1 << 30));
        assert_eq!(parse_size("1.5G"), Ok(1536 << 20));
        assert_eq!(parse_size("1.1G"), Ok(1127 << 20));
    }

    #[test]
    fn clear_is_pages_a_size_rounded_down_or_a_share() {
        for text in ["1024", "4MiB", "4m", " 4096 KB", "4.001M"] {
            assert_eq!(text.parse(), Ok(ClearSize::Pages(1024.into())), "{text}");
        }
        for text in ["1024..32768", "4MiB..128MiB", " 1024 .. 128 M"] {
            let range = ClearRange::new(1024, 32_768).unwrap();
            assert_eq!(text.parse(), Ok(ClearSize::Pages(range)), "{text}");
        }
        for text in [
            "2048..1024",
            "1024..",
            "..1024",
            "1M...5G",
            "1k..32k",
            "1%..2%",
        ] {
            assert!(text.parse::<ClearSize>().is_err(), "{text}");
        }
        assert_eq!("12.5 %".parse(), Ok(ClearSize::Share(0.125)));
        for text in ["", "1.5", "-1", "0%", "101%", "NaN%", "%", "4 pages"] {
            assert!(text.parse::<ClearSize>().is_err(), "{text}");
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for text in [
            "",
            "G",
            "0",
            "-1",
            "+1",
            "1,5G",
            "1.2.3",
            "1e3",
            "5X",
            "é",
            "99999999T",
        ] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_size_is_the_first_whole_mib_not_below_the_number() {
        let mut rng = fastrand::Rng::with_seed(10);
        for _ in 0..5000 {
            let thousandths = rng.usize(1..10_000_000);
            let text = format!("{}.{:03}G", thousandths / 1000, thousandths % 1000);
            let mib = (thousandths * 1024).div_ceil(1000);
            assert_eq!(parse_size(&text), Ok(mib << 20), "{text}");
        }
    }
}
