use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use memory_backend::Memory;
use virtio_devices::vsock::check_cid;

use crate::driver::{Driver, PAYLOAD, WRITE, eventually};
use crate::random_bytes;
use crate::vsock_driver::*;

fn read_to_end(mut stream: &UnixStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    // Closing a socket with bytes unread ends the other's stream with an error.
    let _ = stream.read_to_end(&mut bytes).map_err(|error| {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    });
    bytes
}

fn request(guest_port: u32, host_port: u32) -> Packet {
    let ports = Packet {
        guest_port,
        host_port,
        ..Packet::default()
    };
    ports.with(REQUEST, &[])
}

/// Sends `data` to a host that echoes it, within the device's credit, and returns what came back.
fn echo(guest: &mut Guest, data: &[u8]) -> Vec<u8> {
    let (stream, connection) = guest.accept(52);
    thread::spawn(move || std::io::copy(&mut &stream, &mut &stream));
    let (mut sent, mut forwarded, mut back) = (0, 0, Vec::new());
    let mut rng = fastrand::Rng::with_seed(1);
    while back.len() < data.len() {
        let credit = connection.window as usize - (sent - forwarded);
        let len = (1 + (rng.usize(..0x1_0000) >> rng.u8(..8))).min(credit);
        let len = len.min(data.len() - sent);
        if len > 0 {
            guest.send(&connection.with(DATA, &data[sent..sent + len]));
            sent += len;
        } else {
            let packet = guest.receive(52);
            assert!([DATA, CREDIT_UPDATE].contains(&packet.op), "{packet:?}");
            forwarded = packet.forwarded as usize;
            back.extend(packet.payload);
        }
    }
    back
}

#[test]
fn streams_many_times_the_size_of_clear_never_enter_it() {
    let (mut guest, data) = (Guest::new(), random_bytes(4 << 20, 1));
    assert_eq!([0x100, 0x104].map(|at| guest.driver.get(at)), [CID, 0]);
    assert!(echo(&mut guest, &data) == data);
    for name in ["rx_bytes_count", "tx_bytes_count"] {
        assert_eq!(guest.driver.counter(name), 4 << 20);
    }
    guest.driver.assert_no_payload_entered_clear();
}

/// Returns how many locks came before the stream's end.
fn echo_under_locks() -> usize {
    let (mut guest, data) = (Guest::new(), random_bytes(4 << 20, 2));
    let (transport, memory) = (guest.driver.transport.clone(), guest.driver.memory.clone());
    let is_done = std::sync::Arc::new(AtomicBool::new(false));
    let locker = thread::spawn({
        let is_done = is_done.clone();
        move || {
            let lock = |_: &_| {
                thread::sleep(Duration::from_millis(2));
                Driver::lock_and_unlock(&transport, &memory);
                !is_done.load(SeqCst)
            };
            (0..2000).take_while(lock).count()
        }
    });
    assert!(echo(&mut guest, &data) == data);
    is_done.store(true, SeqCst);
    locker.join().unwrap()
}

#[test]
fn locks_in_the_middle_of_a_stream_lose_nothing() {
    eventually(|| (echo_under_locks() > 0).then_some(()));
}

#[test]
fn a_greeting_may_come_in_pieces_with_crlf_and_data_behind_it() {
    let mut guest = Guest::new();
    let mut stream = guest.knock("conn");
    guest.expect_silence();
    stream.write_all(b"ect  52\r\nearly").unwrap();
    drop(stream);
    let connection = guest.expect(52, REQUEST);
    guest.send(&connection.with(RESPONSE, &[]));
    assert_eq!(guest.expect(52, DATA).payload, b"early");
    assert_eq!(guest.expect(52, SHUTDOWN).flags, 3);
}

#[test]
fn a_bad_greeting_or_a_closed_port_closes_the_socket() {
    let mut guest = Guest::new();
    let long = "CONNECT ".repeat(9);
    for greeting in [
        "\n",
        "GET /\n",
        "CONNECT -1\n",
        "CONNECT 4294967296\n",
        &long,
    ] {
        assert_eq!(read_to_end(&guest.knock(greeting)), b"");
    }
    let stream = guest.knock("CONNECT 52\n");
    let connection = guest.expect(52, REQUEST);
    guest.send(&connection.with(RESET, &[]));
    assert_eq!(read_to_end(&stream), b"");
    guest.expect_silence();
    assert_eq!(guest.driver.counter("conns_removed"), 6);
}

#[test]
fn the_guest_reaches_the_socket_named_for_the_port_or_is_refused() {
    let mut guest = Guest::new();
    guest.send(&request(1000, 53));
    assert_eq!(guest.expect(1000, RESET).host_port, 53);

    let listener = guest.listen_on_host(53);
    guest.send(&request(1000, 53));
    let connection = guest.expect(1000, RESPONSE);
    guest.send(&connection.with(DATA, b"hello"));
    guest.send(&connection.shutdown(3));
    guest.expect(1000, RESET);
    assert_eq!(read_to_end(&listener.accept().unwrap().0), b"hello");
}

#[test]
fn a_listener_that_is_busy_for_a_moment_is_tried_again() {
    let mut guest = Guest::new();
    let listener = guest.listen_on_host(53);
    rustix::net::listen(&listener, 0).unwrap();
    guest.send(&request(1000, 53));
    guest.expect(1000, RESPONSE);
    guest.send(&request(1001, 53));
    let _first = listener.accept().unwrap();
    guest.expect(1001, RESPONSE);
}

#[test]
fn either_side_can_close_its_half() {
    let mut guest = Guest::new();
    let (stream, connection) = guest.accept(52);
    stream.shutdown(Shutdown::Write).unwrap();
    assert_eq!(guest.expect(52, SHUTDOWN).flags, 2);
    guest.send(&connection.with(DATA, b"answer"));
    guest.send(&connection.shutdown(3));
    assert_eq!(read_to_end(&stream), b"answer");

    let (mut stream, connection) = guest.accept(53);
    guest.send(&connection.shutdown(2));
    assert_eq!(read_to_end(&stream), b"");
    stream.write_all(b"answer").unwrap();
    assert_eq!(guest.expect(53, DATA).payload, b"answer");
    drop(stream);
    while guest.expect(53, SHUTDOWN).flags != 3 {}
    guest.send(&connection.with(RESET, &[]));
    assert_eq!(guest.driver.counter("conns_removed"), 2);
}

#[test]
fn the_guest_gets_no_more_than_its_credit() {
    let mut guest = Guest::new();
    let (mut stream, connection) = guest.accept(52);
    let credit = |window, forwarded| Packet {
        window,
        forwarded,
        ..connection.with(CREDIT_UPDATE, &[])
    };
    guest.send(&credit(4, 0));
    stream.write_all(b"0123456789").unwrap();
    assert_eq!(guest.expect(52, DATA).payload, b"0123");
    guest.expect(52, CREDIT_REQUEST);
    // A window that shrinks below what is on its way gives no credit.
    guest.send(&credit(2, 0));
    guest.expect_silence();
    guest.send(&credit(4, 3));
    assert_eq!(guest.expect(52, DATA).payload, b"456");
}

/// Sends small packets to a host that does not read, until there is no credit.
fn stall(guest: &mut Guest, connection: &Packet, data: &[u8]) -> usize {
    let (mut sent, mut forwarded) = (0, 0);
    loop {
        let end = (sent + 99).min(forwarded + connection.window as usize);
        if end > sent {
            guest.send(&connection.with(DATA, &data[sent..end]));
            sent = end;
            continue;
        }
        guest.send(&connection.with(CREDIT_REQUEST, &[]));
        let before = forwarded;
        while let Some(update) = guest.poll() {
            forwarded = update.forwarded as usize;
        }
        guest.send(&connection.with(CREDIT_REQUEST, &[]));
        forwarded = forwarded.max(guest.receive(connection.guest_port).forwarded as usize);
        if forwarded == before {
            return sent;
        }
    }
}

#[test]
fn a_peer_that_does_not_read_holds_up_no_other_and_loses_nothing() {
    let (mut guest, data) = (Guest::new(), random_bytes(4 << 20, 3));
    let (slow, connection) = guest.accept(9);
    let sent = stall(&mut guest, &connection, &data);
    assert!(echo(&mut guest, &data[..200_000]) == data[..200_000]);
    // Even if the guest closes first.
    guest.send(&connection.shutdown(3));
    while guest.receive(9).op != RESET {}
    assert!(read_to_end(&slow) == data[..sent]);
}

#[test]
fn a_peer_that_goes_with_bytes_unread_is_reported_as_closed() {
    let mut guest = Guest::new();
    let (slow, connection) = guest.accept(9);
    stall(&mut guest, &connection, &[1; 4 << 20]);
    drop(slow);
    while guest.receive(9).flags != 3 {}
}

#[test]
fn packets_that_break_the_rules_reset_only_their_connection() {
    let mut guest = Guest::new();
    let (mut bystander, _) = guest.accept(1);
    let (_slow, connection) = guest.accept(9);
    stall(&mut guest, &connection, &[1; 4 << 20]);
    guest.send(&connection.with(DATA, b"beyond the credit"));
    while guest.receive(9).op != RESET {}

    // Another length, type and operation.
    for (at, byte) in [(24, 9), (28, 2), (30, 99), (30, 1)] {
        let (stream, connection) = guest.accept(52);
        let mut bytes = connection.with(DATA, b"x").encode();
        bytes[at] = byte;
        guest.send_raw(&bytes);
        guest.expect(52, RESET);
        assert_eq!(read_to_end(&stream), b"");
    }
    let mut from_another_guest = request(1000, 53).encode();
    from_another_guest[0] += 1;
    guest.send_raw(&from_another_guest);
    guest.send(&request(1000, 53).with(RESET, &[]));
    guest.expect_silence();
    bystander.write_all(b"here").unwrap();
    assert_eq!(guest.expect(1, DATA).payload, b"here");
}

#[test]
fn many_connections_each_get_their_own_bytes() {
    let mut guest = Guest::new();
    let mut all: Vec<_> = (0..200).map(|port| guest.accept(port)).collect();
    for (stream, connection) in &mut all {
        (stream.write_all(&random_bytes(5000, connection.guest_port.into()))).unwrap();
    }
    for (stream, connection) in all.iter().rev() {
        let mut got = Vec::new();
        while got.len() < 5000 {
            got.extend(guest.expect(connection.guest_port, DATA).payload);
        }
        assert!(got == random_bytes(5000, connection.guest_port.into()));
        guest.send(&connection.with(DATA, &got));
        guest.send(&connection.with(RESET, &[]));
        assert!(read_to_end(stream) == got);
    }
    assert_eq!(guest.driver.counter("conns_removed"), 200);
}

#[test]
fn a_reset_of_the_device_closes_its_connections() {
    let mut guest = Guest::new();
    let (stream, _) = guest.accept(52);
    guest.driver.set(crate::driver::STATUS, 0);
    assert_eq!(read_to_end(&stream), b"");
}

#[test]
fn a_restored_guest_hears_of_a_reset_before_any_new_connection() {
    let (mut guest, event) = (Guest::new(), (3 * PAYLOAD, 4));
    guest.driver.memory.write(event.0, &[0xFF; 4]).unwrap();
    guest.driver.post(2, 0, event, WRITE);
    let (_old_stream, old) = guest.accept(52);
    assert_eq!(guest.driver.collect(2), None);

    guest.migrate();
    let _stream = guest.knock("CONNECT 52\n");
    assert_eq!(eventually(|| guest.driver.collect(2)), (0, 4));
    assert_eq!(guest.driver.read(event.0, 4), [0; 4]);
    guest.expect_silence();
    guest.driver.post(2, 0, event, WRITE);
    assert_ne!(guest.expect(52, REQUEST).host_port, old.host_port);
    guest.send(&old.with(DATA, b"stale"));
    assert_eq!(guest.expect(52, RESET).host_port, old.host_port);
}

#[test]
fn reserved_addresses_are_refused() {
    let is_allowed = [0, 2, 3, u32::MAX - 1, u32::MAX].map(|cid| check_cid(cid).is_ok());
    assert_eq!(is_allowed, [false, false, true, true, false]);
}
