//! Debian's podman, containerd and Docker, for the lab. To install them would also start them.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use images::At;
use images::Error;
use images::apt::Apt;
use images::{cache, tool};

const PACKAGES: &[&str] = &[
    "podman",
    "crun",
    "netavark",
    "aardvark-dns",
    "catatonit",
    "iptables",
    "nftables",
    "containerd",
    "containernetworking-plugins",
    "docker.io",
    "docker-compose",
];

/// The modules that the lab needs for the engines' networks, and to join a VM to one.
pub const ENGINE_MODULES: &[&str] = &[
    "crc32c_generic",
    "bridge",
    "br_netfilter",
    "fuse",
    "veth",
    "nft_compat",
    "nft_chain_nat",
    "xt_addrtype",
    "xt_comment",
    "xt_conntrack",
    "xt_mark",
    "xt_MASQUERADE",
    "xt_multiport",
    "xt_nat",
    "xt_tcpudp",
    "sch_ingress",
    "cls_matchall",
    "cls_u32",
    "act_mirred",
];

/// A folder whose `usr` and `etc`, laid over this machine's, add the engines and crun.
pub fn engines() -> Result<PathBuf, Error> {
    cache::entry("engines", PACKAGES, false, |folder| {
        let apt = Apt::new(folder)?;
        let mut packages = apt.missing_for_all(PACKAGES)?;
        packages.extend(PACKAGES.iter().map(|&name| name.into()));
        packages.sort();
        packages.dedup();
        apt.unpack(&packages)?;
        for name in ["usr", "etc"] {
            fs::rename(apt.tree.join(name), folder.join(name)).at(folder)?;
        }
        let usr = folder.join("usr");
        for old in ["bin", "sbin", "lib"].map(|name| apt.tree.join(name)) {
            if old.is_dir() {
                tool::bytes(Command::new("cp").arg("-a").args([&old, &usr]))?;
            }
        }
        // The package's scripts would make these.
        for name in ["sbin/iptables", "sbin/ip6tables"] {
            symlink("xtables-nft-multi", usr.join(name)).at(&usr)?;
        }
        Ok(())
    })
}
