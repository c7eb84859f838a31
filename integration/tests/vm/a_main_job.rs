//! Debian's kernel and nginx in a Clear of 1024 pages. The boot is the longest part of `make test`,
//! and so is named to start first.

use std::io::Write;
use std::net::TcpListener;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use images::HOST_ADDRESS;
use integration::{Guest, THRASHING, Thread, cryptvmm, eventually, fetch, in_lab, stdout_of};
use nix::net::if_::if_nametoindex;
use nix::sys::signal::Signal;
use nix::sys::socket::sockopt::RcvBufForce;
use nix::sys::socket::{
    AddressFamily, LinkAddr, SockFlag, SockProtocol, SockType, recvfrom, setsockopt, socket,
};

const PAGE: &[u8] = include_bytes!("../../../images/guest/index.html");
/// A run of the pager's, and as much again for devices.
const BEING_WITHDRAWN: usize = 64;
const LONGEST_ON_THE_LINK: usize = 1514;
/// `PACKET_HOST` and `PACKET_OUTGOING`.
const INCOMING: u8 = 0;
const OUTGOING: u8 = 4;

/// The frames of the guest's mapping, the pool and the bounce reserve, by the kernel's account.
/// They are the mappings that are locked on fault. Public pages are left out, but for those that are
/// being withdrawn.
fn frames(guest: &Guest) -> usize {
    guest.signal(Signal::SIGSTOP);
    // A vCPU may be unable to stop while it waits for a page, but only these move frames.
    eventually("the pager to stop", || {
        let is_still = |thread: &Thread| {
            thread.field("State").starts_with('T') || thread.field("Name").starts_with("vcpu")
        };
        guest.threads().iter().all(is_still).then_some(())
    });
    let plaintext = crate::mappings(guest)
        .into_iter()
        .filter(|m| m.flags.contains("lf") && m.flags.contains("dd"));
    let frames: usize = plaintext.map(|mapping| mapping.resident_pages).sum();
    let frames = frames - crate::public::protected_pages(guest);
    guest.signal(Signal::SIGCONT);
    frames
}

#[test]
fn linux_boots_and_nginx_serves_from_1024_pages() {
    in_lab(|| {
        let guest = Guest::linux(&["--clear-pages", "1024"]).with_tap().start();
        eventually("the API", || guest.api().status().ok());
        let mut most_frames = 0;
        eventually("the boot", || {
            std::thread::sleep(Duration::from_secs(3));
            most_frames = most_frames.max(frames(&guest));
            guest.console.text().contains("is ready").then_some(())
        });
        let mut guest = guest.booted();
        assert!(
            (1000..=1024 + BEING_WITHDRAWN).contains(&most_frames),
            "{most_frames}"
        );
        assert_eq!(fetch("/").unwrap(), PAGE);
        let status = guest.status();
        println!("after the boot: {status:?}");
        assert!(status.pages == 1024 && status.peak <= 1024);
        assert!(status.crypt > 5000 && status.public > 5000);
        assert!(status.metadata_bytes <= (256 << 20) / 100);
        assert_eq!(
            guest.socket().metadata().unwrap().permissions().mode() & 0o777,
            0o600
        );

        let table = stdout_of(cryptvmm(&["ctl", "status", "--api-sock"]).arg(guest.socket()));
        assert!(
            table.starts_with("pages") && table.contains("1024      4.0 MiB"),
            "{table}"
        );
        guest.send("poweroff\n");
        assert_eq!(guest.wait(), Some(0));
        assert!(!guest.socket().exists());
        // Emulation may stretch the boot so far that it gets a warning.
        let messages = guest.messages.text();
        let warning = messages.strip_prefix(THRASHING);
        let is_alone = |text: &str| text.lines().count() == 1 && text.contains("cryptvmm advise");
        assert!(
            messages.is_empty() || warning.is_some_and(is_alone),
            "{messages}"
        );
    });
}

#[test]
#[ignore = "test-lab"]
fn clear_resizes_under_load_and_long_frames_pass() {
    in_lab(|| {
        let launch = Guest::linux(&["--clear-pages=16384", "--public-pages=off"]).with_tap();
        let mut guest = launch.start().booted();
        guest.api().resize(1024).unwrap();
        resize_under_load(&guest);
        long_frames_pass_both_ways(&mut guest);
    });
}

fn resize_under_load(guest: &Guest) {
    let (served, done) = (AtomicUsize::new(0), AtomicBool::new(false));
    let start = std::time::Instant::now();
    std::thread::scope(|scope| {
        let clients = [(); 2].map(|()| {
            scope.spawn(|| {
                while !done.load(SeqCst) && start.elapsed() < integration::PATIENCE {
                    assert_eq!(fetch("/").unwrap(), PAGE);
                    served.fetch_add(1, SeqCst);
                }
            })
        });
        let serve = |count| {
            let goal = served.load(SeqCst) + count;
            eventually("requests", || {
                assert!(
                    !clients.iter().any(|client| client.is_finished()),
                    "a request failed"
                );
                (served.load(SeqCst) >= goal).then_some(())
            });
        };
        let checked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            serve(10);
            for pages in [640, 4096, 1024] {
                let mut ctl = cryptvmm(&["ctl", "--api-sock"]);
                stdout_of(ctl.arg(guest.socket()).args(["resize", &pages.to_string()]));
                assert!(frames(guest) <= pages);
                serve(20);
                let status = guest.status();
                assert!(status.pages == pages && status.peak <= pages, "{status:?}");
                assert!(
                    status.peak > pages.min(1100) - 100,
                    "Clear is not used: {status:?}"
                );
            }
        }));
        done.store(true, SeqCst);
        checked.unwrap();
    });
}

/// Without offloads no frame is longer than the link allows. How many are depends on timing.
fn long_frames_pass_both_ways(guest: &mut Guest) {
    guest.api().resize(8192).unwrap();
    let mut rng = fastrand::Rng::with_seed(1);
    let data: Vec<_> = (0..1 << 20).map(|_| rng.u8(..)).collect();
    let (listener, tap) = (TcpListener::bind((HOST_ADDRESS, 9)).unwrap(), tap_capture());
    std::thread::scope(|scope| {
        scope.spawn(|| listener.accept().unwrap().0.write_all(&data).unwrap());
        guest.shell(&format!("nc {HOST_ADDRESS} 9 -e dd of=/srv/data bs=64k"));
    });
    assert!(longest_frame(&tap, OUTGOING) > LONGEST_ON_THE_LINK);
    let tap = tap_capture();
    assert!(fetch("/data").unwrap() == data);
    assert!(longest_frame(&tap, INCOMING) > LONGEST_ON_THE_LINK);
}

/// Keeps the frames that pass from now on, until it is full.
fn tap_capture() -> OwnedFd {
    let (family, all) = (AddressFamily::Packet, SockProtocol::EthAll);
    let capture = socket(family, SockType::Raw, SockFlag::SOCK_NONBLOCK, all).unwrap();
    setsockopt(&capture, RcvBufForce, &(8 << 20)).unwrap();
    capture
}

fn longest_frame(capture: &OwnedFd, way: u8) -> usize {
    let (mut frame, tap) = (vec![0; 1 << 17], if_nametoindex("tap0").unwrap() as usize);
    let next = || recvfrom::<LinkAddr>(capture.as_raw_fd(), &mut frame).ok();
    let is_wanted = |from: LinkAddr| (from.ifindex(), from.pkttype()) == (tap, way);
    let frames = std::iter::from_fn(next).filter(|(_, from)| from.is_some_and(is_wanted));
    frames.map(|(len, _)| len).max().unwrap()
}
