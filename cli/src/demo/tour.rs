//! The demo itself: boot, fetch, shrink Clear, fetch again.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use control::Client;
use images::{GUEST_ADDRESS, HOST_ADDRESS, Image};
use memory_backend::KeyRoot;

use super::network;
use crate::ctl::{in_an_image, table};
use crate::messages::print;

pub const MEMORY: usize = 256 << 20;
const BOOT_CLEAR: usize = 16_384;
const SMALL_CLEAR: usize = 1024;
const TAP: &str = "tap0";
const PATIENCE: Duration = Duration::from_secs(900);
const PROGRESS: Duration = Duration::from_secs(5);

pub fn run(image: &Image) -> Result<()> {
    let (root, lack) = doctor::root_for_a_trial()?;
    if let Some(lack) = &lack {
        print(format_args!(
            "\nThis guest holds no secret, so the demo gives it the weaker --key-root memory.\n\
             `cryptvmm run` would refuse to start here, for {lack}"
        ))?;
    }
    network::isolate()?;
    let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
    let (socket, console) = (folder.path().join("vm.sock"), folder.path().join("console"));
    print(format_args!(
        "\n1. Booting Debian's kernel and nginx in {} MiB, with a Clear of {BOOT_CLEAR} pages",
        MEMORY >> 20
    ))?;
    let mut vm = start(image, &root, &socket, &console)?;
    steps(&mut vm, &Client::new(socket)).inspect_err(|_| {
        let output = fs::read(&console).unwrap_or_default();
        tracing::info!("the guest's console:");
        crate::messages::show_details(&String::from_utf8_lossy(&output));
    })
}

fn steps(vm: &mut Child, api: &Client) -> Result<()> {
    wait_for(vm, api, || api.status().is_ok())?;
    network::configure(TAP, HOST_ADDRESS).context("cannot set up the tap")?;
    wait_for(vm, api, || connect(Duration::from_secs(1)).is_ok())?;

    print(format_args!("\n2. Fetching http://{GUEST_ADDRESS}/"))?;
    let page = fetch(api)?;
    print(format_args!(
        "\n3. Shrinking Clear to {SMALL_CLEAR} pages while nginx runs"
    ))?;
    api.resize(SMALL_CLEAR)?;
    print("\n4. Fetching the page again")?;
    ensure!(fetch(api)? == page, "the page has changed");

    let exposure = in_an_image(&api.status()?);
    print("\n5. Powering off")?;
    (vm.stdin.as_mut().context("the VM has no input")?).write_all(b"poweroff -f\n")?;
    let status = vm.wait()?;
    ensure!(status.success(), "the VM ended with {status}");
    print(format_args!(
        "\nDone. nginx served the same page with at most {SMALL_CLEAR} pages of its guest in plaintext.\n\
         An image of RAM would have given {exposure}."
    ))?;
    Ok(())
}

fn start(image: &Image, root: &KeyRoot, socket: &Path, console: &Path) -> Result<Child> {
    let mut vm = Command::new(std::env::current_exe()?);
    vm.args(["run", "--cmdline=quiet", "--tap", TAP]);
    vm.args([
        format!("--memory={}M", MEMORY >> 20),
        format!("--clear-pages={BOOT_CLEAR}"),
    ]);
    vm.arg("--kernel")
        .arg(image.kernel())
        .arg("--initrd")
        .arg(image.initrd());
    vm.arg("--api-sock").arg(socket);
    vm.args((*root == KeyRoot::Memory).then_some("--key-root=memory"));
    vm.stdin(Stdio::piped()).stdout(File::create(console)?);
    // However the demo ends, the VM is told to wipe itself and go.
    crate::sys::terminate_with_this_thread(&mut vm);
    Ok(vm.spawn()?)
}

/// Waits for `is_done`, with a line of progress now and then.
fn wait_for(vm: &mut Child, api: &Client, is_done: impl Fn() -> bool) -> Result<()> {
    let (start, mut reported) = (Instant::now(), Instant::now());
    while !is_done() {
        if let Some(status) = vm.try_wait()? {
            bail!("the VM ended early, with {status}");
        }
        ensure!(start.elapsed() < PATIENCE, "the guest did not come up");
        if reported.elapsed() > PROGRESS {
            reported = Instant::now();
            let (faults, crypt) = api.status().map_or((0, 0), |s| (s.faults, s.crypt));
            let seconds = start.elapsed().as_secs();
            print(format_args!(
                "   {seconds:>3} s: {faults} faults so far, {crypt} pages in Crypt"
            ))?;
        }
        sleep(Duration::from_millis(200));
    }
    Ok(())
}

fn connect(timeout: Duration) -> io::Result<TcpStream> {
    TcpStream::connect_timeout(&(GUEST_ADDRESS, 80).into(), timeout)
}

/// Fetches the page, and shows the reply and the counters.
fn fetch(api: &Client) -> Result<String> {
    let mut reply = String::new();
    let mut stream = connect(PATIENCE).context("cannot reach nginx")?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    stream
        .read_to_string(&mut reply)
        .context("nginx did not answer")?;
    let (head, page) = reply.split_once("\r\n\r\n").unwrap_or_default();
    let status = head.lines().next().unwrap_or_default();
    ensure!(status.ends_with("200 OK"), "nginx answered {status:?}");

    let heading = page
        .lines()
        .find(|line| line.contains("<h1>"))
        .unwrap_or_default();
    let counters = table(&api.status()?).replace('\n', "\n   ");
    print(format_args!(
        "   {status}, {} bytes: {heading}\n\n   {counters}",
        page.len()
    ))?;
    Ok(page.into())
}
