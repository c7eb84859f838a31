//! What `cryptvmm exec` costs ordinary programs, natively.
//!
//! Arguments choose the parts: `nginx`, `programs`, `range` and `growth`.

use std::fs::File;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use benches::{Cell, Samples, Table};
use control::Client;
use integration::exec::{Nginx, compile, under};
use integration::{cryptvmm, stdout_of};

const SIZES: [usize; 6] = [1024, 512, 384, 256, 192, 128];
const ROUNDS: usize = 9;
/// Each scheme's requests in one turn. A round is several turns each, so both meet the same noise.
const REQUESTS: [(&str, usize); 2] = [("HTTP", 1000), ("HTTPS", 40)];
const TURNS: usize = 4;
const INSERT: &str = "create table t(id integer primary key, text);
    insert into t select value, printf('%0100d', value) from generate_series(1, 1000000)";

fn main() {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let parts: [(_, fn(&Path)); 4] = [
        ("nginx", nginx),
        ("programs", programs),
        ("range", range),
        ("growth", growth),
    ];
    let is_named = |part: &str| std::env::args().any(|word| word == part);
    for (name, part) in parts {
        if is_named(name) || !parts.iter().any(|(other, _)| is_named(other)) {
            part(folder.path());
        }
    }
}

/// Programs whose working sets are far larger than the default Clear, each on two sizes of input.
fn range(folder: &Path) {
    const RANGE: &str = "--clear-pages=1024..32768";
    const DICT: &str = "import sys; {w: 1 for line in sys.stdin for w in line.split()}";
    /// Each reads SIZE MiB of words. Argon2 takes one word, and makes SIZE passes over 64 MiB.
    const JOBS: [&[&str]; 7] = [
        &["perl", "-ne", "$count{$_}++ for split"],
        &["xz", "-6", "-T1"],
        &["argon2", "saltsalt", "-id", "-m", "16", "-t", "SIZE"],
        &["sort"],
        &["/usr/bin/python3", "-c", DICT],
        &["zstd", "-12"],
        &["awk", "{ for (n = 1; n <= NF; n++) count[$n]++ }"],
    ];
    let mut rng = fastrand::Rng::with_seed(26);
    let mut word = |_| String::from_iter((0..rng.usize(3..10)).map(|_| rng.lowercase()));
    let words = Vec::from_iter((0..200_000).map(&mut word));
    std::fs::write(folder.join("word"), &words[0]).expect("a file");
    for mib in [1, 10] {
        let line = |_| {
            [(); 9]
                .map(|()| &*words[rng.usize(..words.len())])
                .join(" ")
                + "\n"
        };
        let text = String::from_iter((0..mib << 14).map(line));
        std::fs::write(folder.join(mib.to_string()), text).expect("a file");
    }
    let method = format!("native, {RANGE}, {ROUNDS} rounds");
    let columns = ["Work", "Size", "Plain, ms", "Encrypted, ms", "Time"];
    let mut table = Table::new("exec-range", &method, &columns);
    for job in JOBS {
        for size in ["1", "10"] {
            let milliseconds = |flags: &[&str]| {
                let (mut command, start) = (under(flags, job[0]), Instant::now());
                command.args(job[1..].iter().map(|word| word.replace("SIZE", size)));
                let input = if job.contains(&"SIZE") { "word" } else { size };
                command.stdin(File::open(folder.join(input)).expect("the words"));
                let status = command.stdout(Stdio::null()).status();
                assert!(status.expect("the program").success());
                1e3 * start.elapsed().as_secs_f64()
            };
            let round = || (milliseconds(&[]), milliseconds(&[RANGE]));
            let [plain, ours, ratio] = Samples::paired(ROUNDS, round).map(Cell::from);
            table.row([job[0].into(), size.into(), plain, ours, ratio]);
        }
    }
}

/// What ten times the job costs, with `cryptvmm exec` and without.
fn growth(folder: &Path) {
    const JOBS: [(&str, usize); 6] = [
        ("threads", 100),
        ("libraries", 100),
        ("children", 30),
        ("generations", 20),
        ("mappings", 1000),
        ("places", 500),
    ];
    let program = compile(folder, "growth", &[]);
    let source = folder.join("library.c");
    std::fs::write(&source, "int data = 1;").expect("a source");
    for nth in 0..1000 {
        let library = folder.join(format!("{nth}.so"));
        match nth {
            0 => drop(stdout_of(
                Command::new("cc")
                    .args(["-shared", "-o"])
                    .args([&library, &source]),
            )),
            _ => drop(std::fs::copy(folder.join("0.so"), library).expect("a copy")),
        }
    }
    let method = "native, a Clear of 1024 pages, 5 rounds; ten times N against N";
    let columns = [
        "Job",
        "N",
        "Time, plain",
        "Time, encrypted",
        "Memory, encrypted",
    ];
    let mut table = Table::new("exec-growth", method, &columns);
    for (job, small) in JOBS {
        let run = |flags: &[&str], count: usize| {
            let (mut command, start) = (under(flags, &program), Instant::now());
            let said = stdout_of(command.args([job, &count.to_string()]).current_dir(folder));
            let kib = said.split(' ').next().and_then(|kib| kib.parse().ok());
            [start.elapsed().as_secs_f64(), kib.expect("a size")]
        };
        let ratio = |flags: &[&str], nth: usize| {
            let [_, _, ratio] =
                Samples::paired(5, || (run(flags, small)[nth], run(flags, 10 * small)[nth]));
            Cell::from(ratio)
        };
        let ours = &["--clear-pages=1024"];
        table.row([
            job.into(),
            small.into(),
            ratio(&[], 0),
            ratio(ours, 0),
            ratio(ours, 1),
        ]);
    }
}

fn nginx(folder: &Path) {
    std::fs::write(folder.join("page"), [b'x'; 4096]).expect("a page");
    let program = lab::nginx().expect("nginx");
    let [plain, ours] =
        [&[][..], &["--api-sock=sock"]].map(|flags| Nginx::start(under(flags, &program), folder));
    let api = Client::new(folder.join("sock"));
    let method =
        format!("native, two workers, 8 clients, a connection for each 4 KiB, {ROUNDS} rounds");
    let columns = [
        "Scheme",
        "Clear",
        "Plain, each second",
        "Time",
        "Faults for each request",
    ];
    let mut table = Table::new("exec-nginx", &method, &columns);
    for (scheme, (name, requests)) in REQUESTS.into_iter().enumerate() {
        let seconds_each = |nginx: &Nginx| {
            let mut ab = Command::new("ab");
            ab.args([
                "-q",
                "-c8",
                &format!("-n{requests}"),
                &format!("{}/page", nginx.urls[scheme]),
            ]);
            benches::ab::seconds_each(&stdout_of(&mut ab), requests) / TURNS as f64
        };
        let round = || {
            let turns = (0..TURNS).map(|_| [&plain, &ours].map(seconds_each));
            turns.fold((0.0, 0.0), |sums, [plain, ours]| {
                (sums.0 + plain, sums.1 + ours)
            })
        };
        for pages in SIZES {
            api.resize(pages).expect("a resize");
            round();
            let faults = || api.status().expect("a status").faults as f64;
            let before = faults();
            let [plain, _, ratio] = Samples::paired(ROUNDS, round);
            let each =
                Samples::from_iter([(faults() - before) / (ROUNDS * TURNS * requests) as f64]);
            table.row([
                name.into(),
                pages.into(),
                plain.map(f64::recip).into(),
                ratio.into(),
                each.into(),
            ]);
        }
    }
}

fn programs(folder: &Path) {
    let method = format!("native, a Clear of 1024 pages, {ROUNDS} rounds");
    let mut table = Table::new(
        "exec-programs",
        &method,
        &["Work", "Plain, ms", "Encrypted, ms", "Time"],
    );
    let mut compare = |name: &str, seconds: &dyn Fn(&[&str]) -> f64| {
        let round = || (1e3 * seconds(&[]), 1e3 * seconds(&["--clear-pages=1024"]));
        round();
        let [plain, ours, ratio] = Samples::paired(ROUNDS, round).map(Cell::from);
        table.row([name.into(), plain, ours, ratio]);
    };
    let timed = |command: &mut Command| {
        let start = Instant::now();
        stdout_of(command.current_dir(folder));
        start.elapsed().as_secs_f64()
    };
    let copy = compile(folder, "copy", &["-O2"]);
    compare(
        "Fill a 512 MB array and copy it: the whole program",
        &|flags| timed(&mut under(flags, &copy)),
    );
    compare("The copy alone", &|flags| {
        stdout_of(&mut under(flags, &copy))
            .trim()
            .parse()
            .expect("seconds")
    });
    for (name, database) in [
        ("SQLite, a million rows into a file", "rows.db"),
        ("The same, into memory", ":memory:"),
    ] {
        compare(name, &|flags| {
            let _ = std::fs::remove_file(folder.join("rows.db"));
            timed(under(flags, "sqlite3").args([database, INSERT]))
        });
    }
    compare("Start and end `true`", &|flags| {
        timed(&mut under(flags, "true"))
    });
    compare("Of that, to load `cryptvmm` itself", &|flags| match flags {
        [] => timed(&mut under(flags, "true")),
        _ => timed(&mut cryptvmm(&["--version"])),
    });
    let touch = compile(folder, "touch", &["-O2"]);
    let streams = |flags: &[&str], threads: &str| -> f64 {
        let seconds = stdout_of(under(flags, &touch).args(["streams", threads]));
        seconds.trim().parse().expect("seconds")
    };
    for threads in ["10", "100"] {
        let name = format!("{threads} threads pass over a MiB each");
        compare(&name, &|flags| streams(flags, threads));
    }
    let forks = ["-c", "for n in $(seq 100); do (:); done"];
    compare("A shell forks 100 times", &|flags| {
        timed(under(flags, "sh").args(forks))
    });
}
