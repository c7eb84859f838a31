//! Sizes as people type them.

const MIB: u128 = 1 << 20;

/// The text is not a size.
#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error("{0:?} is not a size. Write it like 512M or 1.5G; a bare number is MiB.")]
pub struct SizeError(String);

/// Reads a size such as `512`, `512MiB` or `1.5G` into bytes, rounded up to a whole MiB. Units are
/// binary however they are spelt, and a bare number is MiB.
pub fn parse_size(text: &str) -> Result<usize, SizeError> {
    bytes(&text.trim().to_ascii_lowercase()).ok_or_else(|| SizeError(text.into()))
}

fn bytes(text: &str) -> Option<usize> {
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit: u128 = match &text[number.len()..] {
        "k" | "kb" | "kib" => 1 << 10,
        "" | "m" | "mb" | "mib" => MIB,
        "g" | "gb" | "gib" => 1 << 30,
        "t" | "tb" | "tib" => 1 << 40,
        _ => return None,
    };
    let number = number.trim_end();
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = [whole, fraction].concat();
    if !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let scale = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    let bytes = digits
        .parse::<u128>()
        .ok()?
        .checked_mul(unit)?
        .div_ceil(scale);
    let bytes = bytes.checked_next_multiple_of(MIB)?;
    usize::try_from(bytes).ok().filter(|&bytes| bytes > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_spelling_is_binary() {
        for text in [
            "512", "512M", "512m", "512MiB", "512MB", " 512 MB ", "0.5G", "524288k",
        ] {
            assert_eq!(parse_size(text), Ok(512 << 20), "{text}");
        }
        assert_eq!(parse_size("1G"), Ok(1 << 30));
        assert_eq!(parse_size("1.5G"), Ok(1536 << 20));
        assert_eq!(parse_size("1.1G"), Ok(1127 << 20));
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
