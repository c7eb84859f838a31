//! All connections: finds the one that a packet or an event is for, and lets them take turns.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::backend::{Host, LISTENER};
use super::connection::{Connection, Over};
use super::request::{Header, Ports, REQUEST, RESET};
use crate::Counters;
use crate::fault::Fault;
use crate::link::Link;

const MAX_CONNECTIONS: usize = 1023;
/// More than this wait only for a driver that sends and never receives, and are dropped.
const MAX_RESETS: usize = 4096;
/// The host's ports are counted from here, as Firecracker's are.
const FIRST_PORT: u32 = 1 << 30;
/// How often to try again what the host had no room for.
const RETRY: Duration = Duration::from_millis(10);
/// As long as a Linux guest waits for an answer.
const DIAL_PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Switch {
    pub(super) host: Host,
    /// It keeps the count of the host's ports, for a restored guest may still have the old ones.
    link: Arc<Link>,
    counters: Counters,
    limit: usize,
    last_id: u64,
    connections: BTreeMap<u64, Connection>,
    /// Those that the guest knows, or is about to.
    by_ports: BTreeMap<Ports, u64>,
    /// Those with a packet for the guest, and the one that had the last turn.
    ready: BTreeSet<u64>,
    served: u64,
    resets: VecDeque<Ports>,
    /// The guest's requests to programs that were too busy to accept, and when they came.
    dialing: Vec<(Header, Instant)>,
    may_accept: bool,
}

impl Switch {
    pub(super) fn new(host: Host, link: Arc<Link>, counters: Counters) -> Self {
        // Leave descriptors for the rest of the process.
        let files = getrlimit(Resource::Nofile).current;
        let half = files.and_then(|files| usize::try_from(files / 2).ok());
        Self {
            host,
            link,
            counters,
            limit: half.unwrap_or(usize::MAX).min(MAX_CONNECTIONS),
            last_id: LISTENER,
            connections: BTreeMap::new(),
            by_ports: BTreeMap::new(),
            ready: BTreeSet::new(),
            served: LISTENER,
            resets: VecDeque::new(),
            dialing: Vec::new(),
            may_accept: false,
        }
    }

    pub(super) fn timeout(&self) -> Option<Duration> {
        (self.may_accept || !self.dialing.is_empty()).then_some(RETRY)
    }

    /// Deals with what has happened on the host's side.
    pub(super) fn poll(&mut self, has_events: bool) -> Result<(), Fault> {
        let events = has_events.then(|| self.host.events()).transpose()?;
        for (id, event) in events.into_iter().flatten() {
            self.may_accept |= id == LISTENER;
            match self.connections.get_mut(&id).map(|c| c.on_event(event)) {
                Some(Ok(Some(port))) => self.name(id, port),
                Some(outcome) => self.settle(id, outcome.map(drop)),
                None => {}
            }
        }
        for _ in 0..usize::from(self.may_accept) * 64 {
            match self.host.accept() {
                Ok(socket) => drop(self.add(socket, Connection::from_host)),
                Err(error) => {
                    self.may_accept = error != Errno::AGAIN;
                    break;
                }
            }
        }
        for (request, since) in std::mem::take(&mut self.dialing) {
            self.dial(request, since);
        }
        Ok(())
    }

    /// Closes `socket` if there are too many.
    fn add(&mut self, socket: OwnedFd, make: impl FnOnce(OwnedFd) -> Connection) -> Option<u64> {
        self.last_id += 1;
        let id = self.last_id;
        if self.connections.len() >= self.limit || self.host.watch(&socket, id).is_err() {
            return None;
        }
        self.counters.add("conns_added", 1);
        self.connections.insert(id, make(socket));
        Some(id)
    }

    /// Gives ports to a connection from the host.
    fn name(&mut self, id: u64, guest: u32) {
        let ports = loop {
            let host = FIRST_PORT + self.link.saved_number.fetch_add(1, SeqCst) % FIRST_PORT;
            if !self.by_ports.contains_key(&Ports { host, guest }) {
                break Ports { host, guest };
            }
        };
        self.connections.entry(id).and_modify(|c| c.ports = ports);
        self.by_ports.insert(ports, id);
        self.settle(id, Ok(()));
    }

    fn dial(&mut self, request: Header, since: Instant) {
        let id = match self.host.dial(request.ports.host) {
            Ok(socket) => self.add(socket, |socket| Connection::from_guest(socket, &request)),
            Err(Errno::AGAIN)
                if since.elapsed() < DIAL_PATIENCE && self.dialing.len() < self.limit =>
            {
                return self.dialing.push((request, since));
            }
            Err(_) => None,
        };
        let Some(id) = id else {
            return self.refuse(request.ports);
        };
        self.by_ports.insert(request.ports, id);
        self.settle(id, Ok(()));
    }

    /// Takes a packet from the guest.
    pub(super) fn take(&mut self, header: Header, payload: &[u8]) {
        (self.dialing).retain(|(request, _)| request.ports != header.ports);
        match (self.by_ports.get(&header.ports), header.op) {
            (_, RESET) => self.hang_up(header.ports),
            (None, REQUEST) => self.dial(header, Instant::now()),
            (None, _) => self.refuse(header.ports),
            (Some(&id), _) => {
                let connection = self.connections.get_mut(&id);
                let outcome = connection.map_or(Err(Over), |c| c.on_packet(&header, payload));
                self.settle(id, outcome);
            }
        }
    }

    /// Ends a connection without a word to the guest.
    fn hang_up(&mut self, ports: Ports) {
        if let Some(id) = self.by_ports.remove(&ports) {
            self.settle(id, Err(Over));
        }
    }

    fn refuse(&mut self, ports: Ports) {
        if self.resets.len() < MAX_RESETS {
            self.resets.push_back(ports);
        }
    }

    /// Brings the lists up to date, after anything has happened to a connection.
    fn settle(&mut self, id: u64, outcome: Result<(), Over>) {
        let Some(connection) = self.connections.get_mut(&id) else {
            return;
        };
        if outcome.is_err() {
            connection.leave();
        }
        match connection.next_op() {
            Some(_) => self.ready.insert(id),
            None => self.ready.remove(&id),
        };
        let ports = connection.ports;
        if connection.is_finished() {
            self.connections.remove(&id);
            self.counters.add("conns_removed", 1);
        }
        if outcome.is_err() && self.by_ports.get(&ports) == Some(&id) {
            self.by_ports.remove(&ports);
            self.refuse(ports);
        }
    }

    pub(super) fn has_packets(&self) -> bool {
        !self.resets.is_empty() || !self.ready.is_empty()
    }

    /// The next packet for the guest, with its payload in `room`. Follow it with [`Self::commit`]
    /// if the guest gets it.
    pub(super) fn prepare(&mut self, room: &mut [u8]) -> Option<Header> {
        if let Some(&ports) = self.resets.front() {
            return Some(Header {
                ports,
                op: RESET,
                ..Header::default()
            });
        }
        loop {
            self.served = *(self.ready.range(self.served + 1..).next()).or(self.ready.first())?;
            let connection = self.connections.get_mut(&self.served);
            if let Some(header) = connection.and_then(|connection| connection.prepare(room)) {
                return Some(header);
            }
            self.ready.remove(&self.served);
        }
    }

    pub(super) fn commit(&mut self, header: &Header, room: &mut [u8]) {
        if header.op == RESET {
            self.resets.pop_front();
        } else if let Some(connection) = self.connections.get_mut(&self.served) {
            let outcome = connection.commit(header, room);
            self.settle(self.served, outcome);
        }
    }

    /// The guest has forgotten all its connections.
    pub(super) fn reset(&mut self) {
        while let Some((&ports, _)) = self.by_ports.first_key_value() {
            self.hang_up(ports);
        }
        self.resets.clear();
        self.dialing.clear();
    }
}
