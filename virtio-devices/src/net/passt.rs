//! A network with no tap and no root: passt turns the guest's frames into sockets of the host's.

use std::fmt;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};
use std::str::FromStr;

use super::{Tap, stream};
use crate::sys::pass_on;

/// Nothing is copied from the host's interfaces, so a host with no network will do. The addresses
/// are those that the demo guest has anyway; other guests get them by DHCP.
const ARGUMENTS: &str = "--quiet --stderr --ipv4-only --no-map-gw --interface lo --mtu 1500 \
     --address 172.16.0.2 --netmask 24 --gateway 172.16.0.1 --mac-addr 06:00:ac:10:00:01";

/// A TCP port of the host that leads to one of the guest's: `[ADDRESS:]HOST_PORT:GUEST_PORT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Publish {
    /// Where the host listens. Unless an address is given, only on its loopback.
    pub host: SocketAddrV4,
    /// The guest's port.
    pub guest: u16,
}

/// Why ports cannot be published.
#[derive(Debug, thiserror::Error)]
pub enum PublishError {
    /// The text is not a [`Publish`].
    #[error(
        "expected [ADDRESS:]HOST_PORT:GUEST_PORT, such as 8080:80 or 0.0.0.0:8080:80, \
         with an IPv4 address and TCP ports from 1 to 65535"
    )]
    Syntax,
    /// passt can forward a port of the host only once, even from different addresses.
    #[error("the host's port {0} is published twice")]
    Twice(u16),
    /// The port is taken or privileged, or the address is not this host's.
    #[error("cannot publish on {0}: {1}. Choose another port or address.")]
    Bind(SocketAddrV4, io::Error),
    /// passt is not on the `PATH`.
    #[error("publishing ports needs passt. Install it: sudo apt install passt")]
    NoPasst,
    /// passt did not start, and said this.
    #[error("passt failed: {0}")]
    Passt(String),
}

impl FromStr for Publish {
    type Err = PublishError;

    fn from_str(text: &str) -> Result<Self, PublishError> {
        let port = |text: &str| text.parse().ok().filter(|&port| port != 0);
        let parse = |address: Option<Ipv4Addr>, host, guest| {
            Some(Self {
                host: SocketAddrV4::new(address?, port(host)?),
                guest: port(guest)?,
            })
        };
        let text = text.trim();
        let parts: Vec<_> = (text.strip_suffix("/tcp").unwrap_or(text).split(':')).collect();
        let parsed = match parts[..] {
            [host, guest] | ["localhost", host, guest] => {
                parse(Some(Ipv4Addr::LOCALHOST), host, guest)
            }
            [address, host, guest] => parse(address.parse().ok(), host, guest),
            _ => None,
        };
        parsed.ok_or(PublishError::Syntax)
    }
}

impl fmt::Display for Publish {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.host, self.guest)
    }
}

impl Publish {
    /// Checks that `ports` can be published together.
    pub fn check(ports: &[Self]) -> Result<(), PublishError> {
        let numbers: Vec<u16> = ports.iter().map(|port| port.host.port()).collect();
        let twice = (0..numbers.len()).find(|&at| numbers[..at].contains(&numbers[at]));
        twice.map_or(Ok(()), |at| Err(PublishError::Twice(numbers[at])))
    }
}

impl Tap {
    /// Starts a passt for the guest whose address is `mac`, and returns when it listens on `ports`.
    /// It ends by itself when this is dropped, or the process dies.
    pub fn passt(ports: &[Publish], mac: [u8; 6]) -> Result<Self, PublishError> {
        Publish::check(ports)?;
        let failed = |error: io::Error| PublishError::Passt(error.to_string());
        let (ours, theirs) = UnixStream::pair().map_err(failed)?;
        let mut passt = Command::new("passt");
        passt.args(ARGUMENTS.split_whitespace());
        for Publish { host, guest } in ports {
            passt.args(["-t", &format!("{}/{}:{guest}", host.ip(), host.port())]);
        }
        hand_over(&mut passt, &theirs);
        // It goes into the background once it is ready, and closes its output then.
        let output = passt.stdin(Stdio::null()).output();
        let output = output.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => PublishError::NoPasst,
            _ => failed(error),
        })?;
        if !output.status.success() {
            return Err(explain(ports, &String::from_utf8_lossy(&output.stderr)));
        }
        stream::introduce(&ours, mac).map_err(failed)?;
        Self::from_stream(ours).map_err(failed)
    }
}

/// Gives passt its socket, and none of our variables or blocked signals.
fn hand_over(passt: &mut Command, socket: &UnixStream) {
    let fd = socket.as_raw_fd();
    passt.args(["--fd", &fd.to_string()]).env_clear();
    passt.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    pass_on(passt, fd);
}

/// passt does not say why it cannot bind, so this finds out.
fn explain(ports: &[Publish], said: &str) -> PublishError {
    let refusal = |port: &Publish| Some((port.host, TcpListener::bind(port.host).err()?));
    if let Some((host, error)) = ports.iter().find_map(refusal) {
        return PublishError::Bind(host, error);
    }
    let is_relevant = |line: &&str| !line.ends_with("to syslog") && !line.contains("Changing to");
    PublishError::Passt(
        said.lines()
            .filter(is_relevant)
            .collect::<Vec<_>>()
            .join("; "),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_are_on_the_loopback_unless_an_address_is_given() {
        for (text, meaning) in [
            ("8080:80", "127.0.0.1:8080:80"),
            (" 8080:80/tcp", "127.0.0.1:8080:80"),
            ("localhost:1:65535", "127.0.0.1:1:65535"),
            ("0.0.0.0:8080:80", "0.0.0.0:8080:80"),
        ] {
            assert_eq!(text.parse::<Publish>().unwrap().to_string(), meaning);
        }
        for text in "|80|0:80|80:0|65536:80|:8080:80|53:53/udp|[::1]:1:2|a:1:2|1-2:3-4".split('|') {
            assert!(text.parse::<Publish>().is_err(), "{text}");
        }
    }
}
