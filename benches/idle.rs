//! What sealing idle pages gains and costs: how many images of RAM hold a password that was used
//! once, and how long the next request takes. It runs in the lab, on the instruction clock.

use std::io::stderr;
use std::thread::sleep;
use std::time::{Duration, Instant};

use benches::Table;
use integration::{Guest, fetch, lab_for, role, sh};

/// Each is also the label of its images.
const SETTINGS: [&str; 2] = ["1m", "off"];
const IMAGES: usize = 20;
const BETWEEN_IMAGES: Duration = Duration::from_secs(15);

/// A command that prints it. Only the guest and the observer run it.
fn password(setting: &str) -> String {
    format!("echo {setting} | md5sum | cut -c-32")
}

fn main() {
    if role().is_some() {
        return SETTINGS.into_iter().for_each(use_it_once_and_rest);
    }
    let folder = tempfile::tempdir().expect("a temporary folder");
    let own = std::env::current_exe().expect("own path");
    let mut lab = lab_for(vec![own.into()], "idle");
    (lab.folder, lab.memory_mib, lab.retries) = (folder.path().into(), 640, 0);
    lab.clock = lab::Clock::Instructions;
    let mut exposed = Vec::new();
    let status = lab.run_observed(&mut stderr(), &mut stderr(), &mut |setting, ram| {
        let (image, sought) = (
            std::fs::read(ram).expect("an image"),
            sh(&password(setting)),
        );
        let found = memchr::memmem::find(&image, sought.trim().as_bytes());
        exposed.extend(found.map(|_| setting.to_owned()));
    });
    assert!(matches!(status, Ok(0)), "in the lab: {status:?}");

    let method = format!("EMULATED; the demo guest, {IMAGES} images, one every {BETWEEN_IMAGES:?}");
    let columns = [
        "--seal-idle-after",
        "Images with the password",
        "Pages in Clear at the end",
        "The next request, µs",
        "The one after it, µs",
    ];
    let mut table = Table::new("idle", &method, &columns);
    for setting in SETTINGS {
        let figures = std::fs::read(folder.path().join(setting)).expect("the figures");
        let [resident, next, after]: [usize; 3] = serde_json::from_slice(&figures).expect("three");
        let images = exposed.iter().filter(|it| *it == setting).count();
        let cells = [images, resident, next, after].map(Into::into);
        table.row([&[setting.into()][..], &cells].concat());
    }
}

fn use_it_once_and_rest(setting: &str) {
    let flags = ["--key-root=memory", "--seal-idle-after", setting];
    let launch = Guest::linux(&[&flags[..], &["--boot-clear-pages=32768"]].concat());
    let mut guest = launch.with_tap().start().booted();
    guest.api().resize(1024).expect("the default size");
    let microseconds = || {
        let start = Instant::now();
        fetch("/").expect("nginx's answer");
        start.elapsed().as_micros()
    };
    (0..10).for_each(|_| drop(fetch("/")));
    let header = format!("--header \"Authorization: $({})\"", password(setting));
    guest.shell(&format!("wget -qO /dev/null {header} http://127.0.0.1/"));
    for _ in 0..IMAGES {
        lab::request_image(setting).expect("an image");
        sleep(BETWEEN_IMAGES);
    }
    let resident = guest.status().resident;
    let figures = serde_json::json!([resident, microseconds(), microseconds()]);
    std::fs::write(setting, figures.to_string()).expect("the figures");
}
