//! The service against a guest in this process, with a TCP stack of its own and no real network.

use std::collections::VecDeque;
use std::net::Ipv4Addr;
use std::sync::Arc;

use memory_backend::{Config, EncryptedMemory, LockKey, Memory};
use mmds::{Endpoint, Error, Store, Version};
use serde_json::json;
use smoltcp::iface::{self, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{Device, DeviceCapabilities, RxToken, TxToken};
use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::{EthernetAddress, IpCidr};

const ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 77, 7);
const LIMIT: usize = 100_000;

#[derive(Default)]
struct Cable {
    to_guest: VecDeque<Vec<u8>>,
    from_guest: Vec<Vec<u8>>,
}

struct Arrived(Vec<u8>);
struct Leaving<'a>(&'a mut Vec<Vec<u8>>);

impl Device for Cable {
    type RxToken<'a> = Arrived;
    type TxToken<'a> = Leaving<'a>;

    fn receive(&mut self, _: Instant) -> Option<(Arrived, Leaving<'_>)> {
        Some((
            Arrived(self.to_guest.pop_front()?),
            Leaving(&mut self.from_guest),
        ))
    }

    fn transmit(&mut self, _: Instant) -> Option<Leaving<'_>> {
        Some(Leaving(&mut self.from_guest))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.max_transmission_unit = 1514;
        capabilities
    }
}

impl RxToken for Arrived {
    fn consume<T, F: FnOnce(&[u8]) -> T>(self, read: F) -> T {
        read(&self.0)
    }
}

impl TxToken for Leaving<'_> {
    fn consume<T, F: FnOnce(&mut [u8]) -> T>(self, len: usize, fill: F) -> T {
        self.0.push(vec![0; len]);
        fill(self.0.last_mut().unwrap())
    }
}

struct Rig {
    memory: Arc<EncryptedMemory>,
    store: Arc<Store>,
    endpoint: Endpoint,
    cable: Cable,
    guest: Interface,
    sockets: SocketSet<'static>,
    /// The guest's clock, which a step moves on.
    now: Instant,
    port: u16,
    /// Every frame that the guest has sent.
    sent: Vec<Vec<u8>>,
}

impl Rig {
    fn new(version: Version) -> Self {
        let room = Store::room_for(LIMIT, 2);
        let memory = Arc::new(EncryptedMemory::new(Config::new(room)).unwrap());
        let store = Arc::new(Store::new(memory.clone(), 0..room, LIMIT, 2).unwrap());
        let document = json!({"a": {"key": "secret", "more": {"n": 7}, "list": ["x"]}, "b/c": "é"});
        store.put(document.to_string().as_bytes()).unwrap();
        let (mut cable, mac) = (Cable::default(), EthernetAddress([6, 0, 0, 0, 0, 2]));
        let mut guest = Interface::new(iface::Config::new(mac.into()), &mut cable, Instant::ZERO);
        guest
            .update_ip_addrs(|all| all.extend([IpCidr::new(Ipv4Addr::new(10, 0, 0, 2).into(), 0)]));
        Self {
            endpoint: Endpoint::new(store.clone(), 1, ADDRESS, version),
            memory,
            store,
            cable,
            guest,
            sockets: SocketSet::new(Vec::new()),
            now: Instant::ZERO,
            port: 1000,
            sent: Vec::new(),
        }
    }

    fn step(&mut self) {
        self.now += Duration::from_millis(50);
        self.guest
            .poll(self.now, &mut self.cable, &mut self.sockets);
        for frame in std::mem::take(&mut self.cable.from_guest) {
            self.endpoint.intercept(&frame);
            self.endpoint.serve();
            self.sent.push(frame);
        }
        while let Some(len) = self.endpoint.next_len() {
            let mut buffer = self.memory.buffer(len).unwrap();
            if self.endpoint.take_next(&mut buffer).unwrap() {
                self.cable.to_guest.push_back(buffer.to_vec());
            }
        }
        self.endpoint.serve();
    }

    fn connect(&mut self, request: &str) -> SocketHandle {
        let buffer = || SocketBuffer::new(vec![0; 16 << 10]);
        let mut socket = Socket::new(buffer(), buffer());
        self.port += 1;
        socket
            .connect(self.guest.context(), (ADDRESS, 80), self.port)
            .unwrap();
        let handle = self.sockets.add(socket);
        self.until(handle, |socket| socket.may_send());
        self.send(handle, request);
        handle
    }

    fn send(&mut self, handle: SocketHandle, text: &str) {
        let socket = self.sockets.get_mut::<Socket>(handle);
        assert_eq!(socket.send_slice(text.as_bytes()), Ok(text.len()));
    }

    fn until(&mut self, handle: SocketHandle, mut is_done: impl FnMut(&mut Socket) -> bool) {
        let is_reached = (0..10_000).any(|_| {
            self.step();
            is_done(self.sockets.get_mut(handle))
        });
        assert!(is_reached);
    }

    /// The status and the body of the reply.
    fn finish(&mut self, handle: SocketHandle) -> (u16, String) {
        let mut reply = Vec::new();
        self.until(handle, |socket| {
            let read = socket.recv(|bytes| (bytes.len(), reply.extend_from_slice(bytes)));
            read.inspect_err(|_| socket.close()).is_err()
        });
        self.until(handle, |socket| !socket.is_open());
        self.sockets.remove(handle);
        let reply = String::from_utf8(reply).unwrap();
        let (head, body) = reply.split_once("\r\n\r\n").unwrap();
        assert!(head.ends_with(&format!("Content-Length: {}", body.len())));
        (head[9..12].parse().unwrap(), body.into())
    }

    fn ask(&mut self, line: &str, headers: &str) -> (u16, String) {
        let handle = self.connect(&format!("{line} HTTP/1.1\r\n{headers}\r\n"));
        self.finish(handle)
    }

    fn counter(&self, name: &str) -> u64 {
        let mut counters = self.store.counters().into_iter();
        counters.find(|it| it.0 == name).unwrap().1
    }

    fn put_long_text(&self) -> String {
        let mut rng = fastrand::Rng::with_seed(1);
        let text: String = (0..LIMIT - 2).map(|_| rng.alphanumeric()).collect();
        self.store.put(json!(text).to_string().as_bytes()).unwrap();
        text
    }
}

#[test]
fn version_1_gives_both_formats_and_names_what_is_wrong() {
    const JSON: &str = "accept: application/json\r\n";
    let mut rig = Rig::new(Version::V1);
    for (line, headers, body) in [
        ("GET /", "", "a/\nb/c"),
        ("GET /a/", "Accept: */*\r\n", "key\nlist\nmore/"),
        ("GET //a//key", "", "secret"),
        ("GET http://169.254.77.7/b~1c", "", "é"),
        ("GET /a/list/0", "", "x"),
        ("GET /a/key", JSON, r#""secret""#),
        ("GET /a/more", JSON, r#"{"n":7}"#),
    ] {
        assert_eq!(rig.ask(line, headers), (200, body.into()));
    }
    let long = format!("Cookie: {}\r\n", "x".repeat(9000));
    for (line, headers, status) in [
        ("GET /none", "", 404),
        ("GET /a/more/n", "", 501),
        ("PUT /latest/api/token", "", 405),
        ("GET a", "", 400),
        ("GET / / /", "", 400),
        ("GET /", &long, 431),
    ] {
        assert_eq!(rig.ask(line, headers).0, status, "{line}");
    }
    assert_eq!(rig.counter("connections_destroyed"), 13);
}

#[test]
fn version_2_needs_a_token_of_this_store() {
    const NEW: &str = "PUT /latest/api/token";
    let lifetime = |seconds| format!("X-Metadata-Token-TTL-Seconds: {seconds}\r\n");
    let (mut rig, mut other) = (Rig::new(Version::V2), Rig::new(Version::V2));
    let [token, foreign] = [&mut rig, &mut other].map(|rig| {
        format!(
            "X-metadata-token: {}\r\n",
            rig.ask(NEW, &lifetime("21600")).1
        )
    });
    assert_eq!(rig.ask("GET /a/key", &token), (200, "secret".into()));
    for (line, headers, status) in [
        ("GET /a/key", String::new(), 401),
        ("GET /a/key", foreign, 401),
        (NEW, String::new(), 400),
        (NEW, lifetime("0"), 400),
        (NEW, lifetime("21601"), 400),
        (NEW, lifetime("60") + "X-Forwarded-For: 10.0.0.9\r\n", 400),
        ("PUT /a/key", token.clone(), 404),
        ("DELETE /a/key", token, 405),
    ] {
        assert_eq!(rig.ask(line, &headers).0, status, "{line} {headers}");
    }
}

#[test]
fn the_store_is_sealed_and_a_refused_change_leaves_it_whole() {
    let mut rig = Rig::new(Version::V1);
    rig.store
        .patch(br#"{"a": {"key": "new", "more": null}}"#)
        .unwrap();
    let before = rig.store.get().unwrap();
    let huge = json!({"z": "x".repeat(LIMIT - 20)}).to_string();
    assert!(matches!(
        rig.store.patch(huge.as_bytes()),
        Err(Error::TooLarge { .. })
    ));
    assert!(matches!(rig.store.put(b"{"), Err(Error::Json(_))));
    assert_eq!(rig.store.get().unwrap(), before);
    assert_eq!(rig.ask("GET /a", "").1, "key\nlist");
    let stats = rig.memory.stats();
    assert!(stats.resident == 0 && stats.crypt > 0);
    rig.memory.wipe().unwrap();
    assert!(matches!(rig.store.get(), Err(Error::Memory(_))));
}

#[test]
fn a_lock_hides_all_and_half_a_request_or_reply_goes_on_after_it() {
    let mut rig = Rig::new(Version::V1);
    let text = rig.put_long_text();
    let (asking, stalled) = (
        rig.connect("GET / HT"),
        rig.connect("GET / HTTP/1.0\r\n\r\n"),
    );
    (0..20).for_each(|_| rig.step());

    let key = LockKey::generate().unwrap();
    let bytes = key.expose().to_vec();
    rig.memory.lock(key, &[]).unwrap();
    assert!(rig.store.get().is_err() && rig.store.put(b"1").is_err());
    rig.memory.unlock(&bytes).unwrap();

    rig.send(asking, "TP/1.1\r\n\r\n");
    for handle in [asking, stalled] {
        assert!(rig.finish(handle) == (200, text.clone()));
    }
    let mut slots = vec![0; rig.memory.size() - Store::room_for(LIMIT, 0)];
    rig.memory
        .read(Store::room_for(LIMIT, 0), &mut slots)
        .unwrap();
    assert!(slots.iter().all(|&byte| byte == 0), "no reply is kept");
}

#[test]
fn a_connection_past_the_limit_waits_for_a_free_one() {
    let mut rig = Rig::new(Version::V1);
    let idle: Vec<_> = (0..16).map(|_| rig.connect("")).collect();
    let buffer = || SocketBuffer::new(vec![0; 1000]);
    let mut socket = Socket::new(buffer(), buffer());
    socket
        .connect(rig.guest.context(), (ADDRESS, 80), 99)
        .unwrap();
    let late = rig.sockets.add(socket);
    (0..20).for_each(|_| rig.step());
    assert_eq!(rig.counter("connections_created"), 16);
    rig.sockets.get_mut::<Socket>(idle[3]).abort();
    rig.until(late, |socket| socket.may_send());
    rig.send(late, "GET /a/key HTTP/1.1\r\n\r\n");
    assert_eq!(rig.finish(late), (200, "secret".into()));
}

#[test]
fn only_frames_for_its_address_are_taken_and_no_damage_to_them_panics() {
    let mut rig = Rig::new(Version::V1);
    rig.ask("GET /a/key", "");
    let frames = rig.sent.clone();
    let mut elsewhere = Endpoint::new(
        rig.store.clone(),
        0,
        Ipv4Addr::new(169, 254, 77, 8),
        Version::V1,
    );
    assert!(frames.iter().all(|frame| !elsewhere.intercept(frame)));

    let mut rng = fastrand::Rng::with_seed(2);
    for _ in 0..20_000 {
        let mut frame = rng.choice(&frames).unwrap().clone();
        let at = rng.usize(..frame.len());
        match rng.u8(..8) {
            0 => frame.truncate(at),
            1 => {}
            _ => frame[at] = rng.u8(..),
        }
        rig.endpoint.intercept(&frame);
        rig.step();
    }
    assert!(rig.counter("connections_created") > 10);
    rig.endpoint.reset();
    assert_eq!(rig.ask("GET /a/key", ""), (200, "secret".into()));
}
