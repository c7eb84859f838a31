//! The commands that go through a whole disk: natively beside the disk, the cipher and `qemu-img`, and
//! in the lab beside `cryptsetup reencrypt`.

use std::io::{stderr, stdout};
use std::thread;
use std::time::Instant;

use benches::{Cell, Samples, Table, result_path};
use integration::{built, lab_for, role, sh};
use luks::Xts;

const ROUNDS: usize = 5;
const MIB: usize = 2048;
const IN_THE_LAB: usize = 64;
const SECRET: &str = "--object secret,id=key,data=word";

/// The seconds that `script` takes, until its files are durable. `before` is not timed.
fn time(before: &str, script: &str) -> f64 {
    sh(&format!("{before}; sync"));
    let start = Instant::now();
    sh(&format!("{script}; sync"));
    start.elapsed().as_secs_f64()
}

/// Leaves the image `raw`, and the disk `ours` for the identity `key`.
fn prepare(mib: usize) {
    let binary = &built().binary;
    sh(&format!("ln -s {binary:?} cryptvmm; age-keygen -o key; age-keygen -y key >to; head -c {mib}M /dev/urandom >raw
        ./cryptvmm disk create ours --from raw --to-file to"));
}

/// The seconds that all cores need for one pass.
fn cipher() -> f64 {
    let (cores, start) = (
        thread::available_parallelism().map_or(1, usize::from),
        Instant::now(),
    );
    let work = || {
        let (xts, mut bytes) = (Xts::new(&[7; 64], 512), vec![0; 1 << 20]);
        (0..MIB / cores).for_each(|_| xts.encrypt(std::hint::black_box(&mut bytes), 0));
    };
    thread::scope(|scope| (0..cores).for_each(|_| _ = scope.spawn(work)));
    start.elapsed().as_secs_f64()
}

fn main() {
    let folder = match role() {
        Some(_) => tempfile::tempdir_in("/run"),
        None => tempfile::tempdir_in(result_path("")),
    };
    let mut lab = lab_for(
        vec![std::env::current_exe().expect("own path").into()],
        "bench",
    );
    lab.folder = std::path::absolute(result_path("")).expect("a folder");
    lab.environment
        .push(("RESULTS".into(), lab.folder.clone().into()));
    lab.modules = ["dm_crypt", "ecb", "xts", "algif_skcipher"]
        .map(String::from)
        .into();
    let folder = folder.expect("a folder");
    std::env::set_current_dir(&folder).expect("a folder");
    if role().is_some() {
        return beside_cryptsetup();
    }
    natively();
    assert_eq!(lab.run(&mut stdout(), &mut stderr()).expect("the lab"), 0);
}

fn natively() {
    prepare(MIB);
    let convert = format!("qemu-img convert -t none -T none -W {SECRET}");
    let luks = |file| format!("driver=luks,key-secret=key,file.filename={file}");
    let (to_luks, from_luks) = (
        format!("-n --target-image-opts {}", luks("new")),
        format!("--image-opts {}", luks("theirs")),
    );
    // It fails at random where the kernel counts CPU time coarsely.
    sh(&format!("for try in $(seq 200); do ! qemu-img create {SECRET} -f luks -o key-secret=key,iter-time=10 blank {MIB}M || break; done
        cp blank new; {convert} raw {to_luks}; mv new theirs"));
    let method = format!(
        "{MIB} MiB, {ROUNDS} rounds; the disk's time is that of a copy with direct I/O, in two halves at once"
    );
    let columns = [
        "Command",
        "The disk or the cipher, s",
        "Ours, s",
        "Time",
        "qemu-img convert, s",
    ];
    let mut table = Table::new("upkeep", &method, &columns);
    let half = MIB / 8;
    let copy = format!("truncate -s {MIB}M new; for at in 0 {half}; do
        dd if=raw of=new bs=4M count={half} skip=$at seek=$at iflag=direct oflag=direct conv=notrunc & done; wait");
    for (name, passes, ours, theirs) in [
        (
            "create --from",
            1.0,
            "create new --from raw --to-file to",
            format!("raw {to_luks}"),
        ),
        (
            "export",
            1.0,
            "export ours --identity key --out new",
            format!("{from_luks} -O raw new"),
        ),
        (
            "rekey",
            2.0,
            "rekey ours --identity key",
            format!("{from_luks} {to_luks}"),
        ),
    ] {
        // A rekey also frees the file that it replaces.
        let copy = format!(
            "{copy}; {}",
            if name == "rekey" { "mv new raw" } else { ":" }
        );
        let timed = |script: &str| time("rm -f new", script);
        let round = || {
            (
                timed(&copy).max(passes * cipher()),
                timed(&format!("./cryptvmm disk {ours}")),
            )
        };
        let [limit, ours, ratio] = Samples::paired(ROUNDS, round).map(Cell::from);
        let theirs = Samples::from_iter([time(
            "rm -f new; cp blank new",
            &format!("{convert} {theirs}"),
        )]);
        table.row([name.into(), limit, ours, ratio, theirs.into()]);
    }
    drop(table);
    let mut table = Table::new(
        "upkeep-create",
        "a blank disk",
        &["1 GiB, ms", "1 TiB, ms", "Time"],
    );
    let create = |size| {
        1e3 * time(
            "rm -f new",
            &format!("./cryptvmm disk create new --to-file to --size {size}"),
        )
    };
    table.row(Samples::paired(ROUNDS, || (create("1G"), create("1T"))).map(Cell::from));
}

fn beside_cryptsetup() {
    prepare(IN_THE_LAB);
    let options = "-q --key-file to --pbkdf pbkdf2 --pbkdf-force-iterations 1000";
    sh(&format!(
        "cp ours theirs; cryptsetup luksFormat {options} --sector-size 512 theirs"
    ));
    let method = format!("{IN_THE_LAB} MiB in RAM, 3 rounds, in the lab: EMULATED");
    let mut table = Table::new(
        "upkeep-cryptsetup",
        &method,
        &["cryptsetup reencrypt, s", "rekey, s", "Time"],
    );
    let theirs = format!("cryptsetup reencrypt {options} --force-offline-reencrypt theirs");
    let round = || {
        (
            time(":", &theirs),
            time(":", "./cryptvmm disk rekey ours --identity key"),
        )
    };
    table.row(Samples::paired(3, round).map(Cell::from));
}
