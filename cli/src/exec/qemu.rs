//! Knows the options with which QEMU's guest would not get encrypted RAM. Shared memory that is no
//! file's needs no mention: the limit on that refuses it.

use std::ffi::OsString;
use std::path::Path;

const IN_A_FILE: &str = "puts guest RAM in a file, which stays PLAINTEXT";
const DMA: &str = "pins guest RAM for a device, so it cannot be sealed";

pub fn obstacles(program: &Path, arguments: &[OsString]) -> Vec<String> {
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    if !name.starts_with("qemu-system-") && !["qemu-kvm", "kvm"].contains(&&*name) {
        return Vec::new();
    }
    let arguments: Vec<_> = arguments
        .iter()
        .map(|word| word.to_string_lossy())
        .collect();
    let obstacle = |(nth, flag): (usize, &std::borrow::Cow<'_, str>)| {
        let value = arguments.get(nth + 1).map_or("", |value| value);
        let harm = harm(flag.strip_prefix('-')?.trim_start_matches('-'), value)?;
        Some(format!("QEMU's {flag} {value} {harm}"))
    };
    arguments.iter().enumerate().filter_map(obstacle).collect()
}

fn harm(flag: &str, value: &str) -> Option<&'static str> {
    // An option is `kind,key=value,…` or JSON, and both come down to a row of words.
    let words = value
        .split(|c: char| ",=:{}\"' ".contains(c))
        .filter(|word| !word.is_empty());
    let words: Vec<_> = words.collect();
    let has = |start: &str| words.iter().any(|word| word.starts_with(start));
    let is_a_file = |kind: &&str| has(&format!("memory-backend-{kind}"));
    match flag {
        "mem-path" => Some(IN_A_FILE),
        "object" if ["file", "shm", "epc"].iter().any(is_a_file) => Some(IN_A_FILE),
        "device" if has("vfio-") => Some(DMA),
        "netdev" | "device" if has("vhost-vdpa") => Some(DMA),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count(program: &str, line: &str) -> usize {
        let arguments: Vec<_> = line.split(' ').map(OsString::from).collect();
        obstacles(Path::new(program), &arguments).len()
    }

    #[test]
    fn each_way_to_defeat_it_is_named_and_nothing_else() {
        for line in [
            "-m 1G -mem-path /dev/hugepages",
            "--object memory-backend-file,id=m,size=1G,mem-path=/x",
            r#"-object {"qom-type":"memory-backend-shm","size":1}"#,
            "-device vfio-pci,host=01:00.0",
            "-netdev vhost-vdpa,id=n",
        ] {
            assert_eq!(count("/usr/bin/qemu-system-x86_64", line), 1, "{line}");
            assert_eq!(count("/bin/echo", line), 0);
        }
        let harmless = "-object memory-backend-ram,id=m,share=off -drive file=vfio-pci.img -accel kvm -device virtio-net-pci";
        assert_eq!(count("qemu-system-x86_64", harmless), 0);
    }
}
