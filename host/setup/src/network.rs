//! A tap on the demo guest's network.

use std::fs;
use std::net::Ipv4Addr;
use std::path::Path;

use images::HOST_ADDRESS;

use crate::Choices;
use crate::change::Change;

/// The name could not go into a script and a systemd unit as it is.
#[derive(Debug, thiserror::Error)]
#[error("--tap takes 1 to 15 letters, digits, '-', '_' or '.'")]
pub struct BadTapName;

/// Whether a tap may have this name.
pub fn check_tap_name(name: &str) -> Result<(), BadTapName> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let is_good = (1..16).contains(&name.len()) && name.chars().all(is_plain);
    is_good.then_some(()).ok_or(BadTapName)
}

fn missing_tap(choices: &Choices) -> Option<&str> {
    let name = choices
        .tap
        .as_deref()
        .filter(|name| check_tap_name(name).is_ok())?;
    (!Path::new("/sys/class/net").join(name).exists()).then_some(name)
}

pub(crate) fn tap(choices: &Choices) -> Option<Change> {
    let name = missing_tap(choices).filter(|_| rival().is_none())?;
    let (user, id) = choices
        .user
        .as_ref()
        .map_or(("root", 0), |it| (&it.name, it.uid.as_raw()));
    let commands = [
        format!("ip tuntap add {name} mode tap user {id}"),
        format!("ip address add {HOST_ADDRESS}/24 dev {name}"),
        format!("ip link set {name} up"),
    ];
    let (folder, unit) = ("/etc/systemd/system", format!("cryptvmm-{name}.service"));
    let text = format!(
        "[Unit]\nDescription={name} for cryptvmm\n\n[Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart={}\n",
        commands.join("\nExecStart=")
    );
    let what = format!(
        "make {name} for {user}, with the address {HOST_ADDRESS}/24, now and at every boot"
    );
    let change = Change::new(format!("40-{name}-tap"), what)
        .write(&format!("{folder}/{unit}"), &text)
        .link(
            &format!("{folder}/multi-user.target.wants/{unit}"),
            format!("../{unit}"),
        )
        .run(
            &commands.join("\n"),
            &format!("[ ! -e /sys/class/net/{name} ] || ip link delete {name}"),
        );
    Some(change.optional())
}

pub(crate) fn note(choices: &Choices) -> Option<String> {
    let (name, rival) = missing_tap(choices).zip(rival())?;
    Some(format!(
        "{name} is not made, since {rival} has the network of {HOST_ADDRESS}. `run --publish` needs no tap."
    ))
}

/// An interface whose route the tap's would cut into.
fn rival() -> Option<String> {
    rival_in(&fs::read_to_string("/proc/net/route").ok()?)
}

fn rival_in(routes: &str) -> Option<String> {
    routes.lines().find_map(|line| {
        let fields = Vec::from_iter(line.split_whitespace());
        let address = |place: usize| {
            Some(
                u32::from_str_radix(fields.get(place)?, 16)
                    .ok()?
                    .swap_bytes(),
            )
        };
        let (network, mask) = (address(1)?, address(7)?);
        // A default route is also written as two halves.
        let is_specific = mask.leading_ones() >= 8;
        let overlaps = (network ^ Ipv4Addr::to_bits(HOST_ADDRESS)) & mask & 0xFFFF_FF00 == 0;
        (is_specific && overlaps).then(|| fields[0].into())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_that_overlaps_the_taps_is_found() {
        let rival = |network, mask| {
            rival_in(&format!(
                "Iface\tDestination\neth0\t{network}\t0\t1\t0\t0\t0\t{mask}\t0"
            ))
        };
        for (network, mask) in [
            ("000010AC", "0000F0FF"),
            ("000010AC", "00FFFFFF"),
            ("800010AC", "80FFFFFF"),
        ] {
            assert_eq!(rival(network, mask).as_deref(), Some("eth0"));
        }
        for (network, mask) in [
            ("00000000", "00000000"),
            ("00000080", "00000080"),
            ("000011AC", "0000FFFF"),
        ] {
            assert_eq!(rival(network, mask), None);
        }
    }
}
