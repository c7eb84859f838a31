//! Carries each connection to a port of the host-side loopback to the same port of the guest's.
//!
//! An engine serves `kubectl port-forward` by connecting there. One socket takes all ports, since a
//! BPF program answers the kernel's search for a listener. Each container of a pod has one, and the
//! oldest gets the connections.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::thread;

use container_protocol::{Request, relay};

use crate::agent::Agent;
use crate::sys::bpf::{self, Instruction};

pub(super) struct Loopback {
    listener: TcpListener,
    /// The program is in force for as long as these are open.
    _map_and_link: [OwnedFd; 2],
}

impl Loopback {
    /// In this thread's network namespace. It needs root, and Linux 5.9.
    pub(super) fn take() -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let map = bpf::map_of(listener.as_fd())?;
        let network = File::open("/proc/thread-self/ns/net")?;
        let link = bpf::steer_lookups(&program(map.as_raw_fd()), network.as_fd())?;
        Ok(Self {
            listener,
            _map_and_link: [map, link],
        })
    }

    pub(super) fn serve(&self, agent: &Agent) {
        let carry = |engine: TcpStream| {
            let guest = agent.ask(&Request::Connect(engine.local_addr()?.port()))?;
            relay::join(&engine, &guest)
        };
        thread::scope(|scope| {
            for engine in self.listener.incoming().flatten() {
                let _ = thread::Builder::new().spawn_scoped(scope, || carry(engine));
            }
        });
    }
}

/// If the address is 127.0.0.1, it chooses the socket in `map`. Any other is left to the kernel.
fn program(map: i32) -> [Instruction; 19] {
    const MOVE: u8 = 0xbf;
    const SET: u8 = 0xb7;
    const ADD: u8 = 0x07;
    const LOAD_WORD: u8 = 0x61;
    const STORE_WORD: u8 = 0x62;
    const SET_WIDE: u8 = 0x18;
    const SKIP_IF: u8 = 0x15;
    const SKIP_UNLESS: u8 = 0x55;
    const CALL: u8 = 0x85;
    const EXIT: u8 = 0x95;
    // The kernel's helpers, and the offset of `local_ip4` in `struct bpf_sk_lookup`.
    let (look_up, assign, release, local_address) = (1, 124, 86, 40);
    let (stack, is_a_map, pass) = (10, 1, 1);
    let loopback = i32::from_ne_bytes(Ipv4Addr::LOCALHOST.octets());
    [
        (MOVE, 6, 1, 0, 0),
        (LOAD_WORD, 2, 1, local_address, 0),
        (SKIP_UNLESS, 2, 0, 14, loopback),
        (STORE_WORD, stack, 0, -4, 0),
        (MOVE, 2, stack, 0, 0),
        (ADD, 2, 0, 0, -4),
        (SET_WIDE, 1, is_a_map, 0, map),
        (0, 0, 0, 0, 0),
        (CALL, 0, 0, 0, look_up),
        (SKIP_IF, 0, 0, 7, 0),
        (MOVE, 7, 0, 0, 0),
        (MOVE, 1, 6, 0, 0),
        (MOVE, 2, 7, 0, 0),
        (SET, 3, 0, 0, 0),
        (CALL, 0, 0, 0, assign),
        (MOVE, 1, 7, 0, 0),
        (CALL, 0, 0, 0, release),
        (SET, 0, 0, 0, pass),
        (EXIT, 0, 0, 0, 0),
    ]
    .map(|(code, to, from, offset, value)| Instruction(code, from << 4 | to, offset, value))
}
