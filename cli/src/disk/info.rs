//! `cryptvmm disk info`, in words.

use control::host::HostRecipients;
use control::text::OneLine;
use vmm::disk::{Info, SlotInfo};

pub fn in_units(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let unit = ["bytes", "KiB", "MiB", "GiB", "TiB"][power as usize];
    let number = format!("{:.1}", bytes as f64 / 1024_f64.powf(power.into()));
    format!("{} {unit}", number.trim_end_matches(".0"))
}

pub fn describe(info: &Info) -> String {
    let own = HostRecipients::read()
        .ok()
        .flatten()
        .map(|it| it.for_storage);
    let size = |bytes| format!("{} ({bytes} bytes)", in_units(bytes));
    let key = info.key_bits.map(|bits| format!(", a key of {bits} bits"));
    let mut lines = vec![
        ("UUID".into(), info.uuid.clone()),
        (
            "Cipher".into(),
            format!(
                "aes-xts-plain64{}, sectors of {} bytes",
                key.unwrap_or_default(),
                info.sector_size
            ),
        ),
        (
            "Size".into(),
            info.size.map_or("it grows by itself".into(), size),
        ),
    ];
    lines.extend(info.used.map(|bytes| ("Takes".to_owned(), in_units(bytes))));
    for SlotInfo {
        slot,
        token,
        recipients,
        unlisted,
    } in &info.slots
    {
        let name = |it: &String| match Some(it) == own.as_ref() {
            true => format!("{it} (this host)"),
            false => it.clone(),
        };
        let who = match (token, unlisted) {
            (None, _) => vec!["a passphrase or a key file".into()],
            (_, 0) => recipients.iter().map(name).collect(),
            (_, 1) => vec!["one recipient, whom an earlier release did not list".into()],
            (_, count) => vec![format!(
                "{count} recipients, whom an earlier release did not list"
            )],
        };
        lines.extend(who.into_iter().map(|it| (format!("Slot {slot}"), it)));
    }
    let lines = lines
        .iter()
        .map(|(name, text)| format!("{name:8} {}", OneLine(text)));
    Vec::from_iter(lines).join("\n")
}
