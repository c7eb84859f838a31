//! Puts the VMM's messages, which speak of the flags of `cryptvmm run`, in a container's terms.

use std::fmt::Display;

use vmm::settings::{Settings, ValueError};

/// What has no annotation.
const PHRASES: [(&str, &str); 6] = [
    ("advise --api-sock PATH", "advise --container NAME"),
    (
        "Give --identity FILE.",
        "This host needs `cryptvmm setup`, or an identity in the operator's file.",
    ),
    (
        "--identity FILE opens it without the keyring.",
        "For a volume of another host, run `cryptvmm disk add-key FILE --identity FILE`.",
    ),
    (
        "give --passphrase-file",
        "name its passphrase_file in the operator's file",
    ),
    ("Add \",ro\" after its name", "Mount it with :ro"),
    ("all use \",ro\"", "all mount it with :ro"),
];

/// Makes `--clear-pages 64`, for one, `cryptvmm.clear_pages=64`.
pub fn in_annotations(message: impl Display) -> String {
    let message = PHRASES
        .iter()
        .fold(message.to_string(), |text, (old, new)| {
            text.replace(old, new)
        });
    let (mut words, mut result) = (message.split(' ').peekable(), Vec::new());
    while let Some(word) = words.next() {
        let flag = word.strip_prefix("--").unwrap_or_default();
        let name = flag.trim_end_matches(|c: char| !c.is_alphanumeric());
        let is_unknown = || {
            matches!(
                Settings::default().set(name, None),
                Err(ValueError::Unknown(_))
            )
        };
        if !["cpus", "memory"].contains(&name) && (name.is_empty() || is_unknown()) {
            result.push(word.to_owned());
            continue;
        }
        let is_value = |next: &&str| {
            let word = next.trim_end_matches(['.', ',']);
            name == flag
                && (word.starts_with(|c: char| c.is_ascii_digit())
                    || ["on", "off", "tpm"].contains(&word))
        };
        let value = words.next_if(is_value).map(|value| format!("={value}"));
        result.push(format!(
            "cryptvmm.{}{}",
            flag.replace('-', "_"),
            value.unwrap_or_default()
        ));
    }
    result.join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_flags_that_are_settings_change() {
        for (given, expected) in [
            (
                "With --clear-pages 1..9, it grows",
                "With cryptvmm.clear_pages=1..9, it grows",
            ),
            (
                "--lock-to needs --encryption on",
                "cryptvmm.lock_to needs cryptvmm.encryption=on",
            ),
            (
                "no --lock-to, 3 --cpus 0",
                "no cryptvmm.lock_to, 3 cryptvmm.cpus=0",
            ),
            ("--rm -- /a--memory\n--force", "--rm -- /a--memory\n--force"),
        ] {
            assert_eq!(in_annotations(given), expected);
        }
    }
}
