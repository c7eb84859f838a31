//! Knows the options with which QEMU's guest would not get encrypted RAM.

use std::ffi::OsString;
use std::path::Path;

const SHARED: &str = "puts guest RAM in a file or in shared memory, which stays PLAINTEXT";
const DMA: &str = "pins guest RAM for a device, so it cannot be sealed";

pub fn warnings(program: &Path, arguments: &[OsString]) -> Vec<String> {
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    if !name.starts_with("qemu-system-") && !["qemu-kvm", "kvm"].contains(&&*name) {
        return Vec::new();
    }
    let arguments: Vec<_> = arguments
        .iter()
        .map(|word| word.to_string_lossy())
        .collect();
    let warning = |(nth, flag): (usize, &std::borrow::Cow<'_, str>)| {
        let value = arguments.get(nth + 1).map_or("", |value| value);
        let harm = harm(flag.strip_prefix('-')?.trim_start_matches('-'), value)?;
        Some(format!("QEMU's {flag} {value} {harm}"))
    };
    arguments.iter().enumerate().filter_map(warning).collect()
}

fn harm(flag: &str, value: &str) -> Option<&'static str> {
    // An option is `kind,key=value,…` or JSON, and both come down to a row of words.
    let words = value
        .split(|c: char| ",=:{}\"' ".contains(c))
        .filter(|word| !word.is_empty());
    let words: Vec<_> = words.collect();
    let has = |start: &str| words.iter().any(|word| word.starts_with(start));
    let is_on = |key| {
        let at = words.iter().position(|word| *word == key);
        at.is_some_and(|at| !matches!(words.get(at + 1), Some(&("off" | "false" | "no"))))
    };
    match flag {
        "mem-path" => Some(SHARED),
        "object"
            if ["file", "memfd", "shm", "epc"]
                .iter()
                .any(|kind| has(&format!("memory-backend-{kind}"))) =>
        {
            Some(SHARED)
        }
        "object" if has("memory-backend-") && is_on("share") => Some(SHARED),
        "device" if has("vfio-") => Some(DMA),
        "netdev" | "device" if has("vhost-vdpa") => Some(DMA),
        "netdev" | "device" if has("vhost-user") => {
            Some("lets another process map guest RAM, which needs shared memory")
        }
        "accel" if is_on("split-wx") => {
            Some("puts translated guest code in shared memory, which stays PLAINTEXT")
        }
        "readconfig" => Some("is not checked for shared memory, huge pages or passthrough"),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count(program: &str, line: &str) -> usize {
        let arguments: Vec<_> = line.split(' ').map(OsString::from).collect();
        warnings(Path::new(program), &arguments).len()
    }

    #[test]
    fn each_way_to_defeat_it_is_named_and_nothing_else() {
        for line in [
            "-m 1G -mem-path /dev/hugepages",
            "--object memory-backend-file,id=m,size=1G,mem-path=/x",
            "-object memory-backend-memfd,id=m,hugetlb=on",
            "-object qom-type=memory-backend-ram,id=m,share=on",
            "-object memory-backend-ram,id=m,share",
            r#"-object {"qom-type":"memory-backend-ram","share":true}"#,
            "-device vfio-pci,host=01:00.0",
            "-netdev vhost-user,id=n,chardev=c",
            "-accel tcg,split-wx=on",
        ] {
            assert_eq!(count("/usr/bin/qemu-system-x86_64", line), 1, "{line}");
            assert_eq!(count("/bin/echo", line), 0);
        }
        let harmless = "-object memory-backend-ram,id=m,share=off -drive file=vfio-pci.img -accel kvm -device virtio-net-pci";
        assert_eq!(count("qemu-system-x86_64", harmless), 0);
    }
}
