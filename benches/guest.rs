//! The demo guest at work, at several sizes of Clear, beside `--encryption off` and `--public-pages off`.
//!
//! Arguments choose the parts (`nginx`, `qemu`, `advice`, `work`, `boot`; all by default) and nginx's sizes.

use benches::chart::{Series, svg};
use benches::guest::{self, Outcome, Ram, Trial, Work};
use benches::{Cell, Samples, Table, hypercrypt, result_path};

const SIZES: [usize; 5] = [1536, 1024, 768, 512, 384];
/// The sizes at which `advise` is asked.
const ADVISED: [usize; 3] = [4096, 1024, 512];
const AMPLE: usize = 16_384;
const ROUNDS: usize = 3;
const REPEATS: usize = 9;

/// The trials of one part, and what each took.
struct Results(Vec<(Trial, Outcome)>);

impl Results {
    fn of(plan: impl IntoIterator<Item = (Work, Ram, usize)>) -> Self {
        let repeat = |(work, ram, rounds)| vec![Trial::new(work, ram); rounds];
        let (trials, mut results): (Vec<_>, _) =
            (plan.into_iter().flat_map(repeat).collect(), vec![]);
        guest::run(&trials, |trial, outcome| {
            let (done, all) = (results.len() + 1, trials.len());
            eprintln!("{done}/{all}: {trial:?}: {outcome:?}");
            results.push((trial, outcome));
        });
        Self(results)
    }

    fn outcomes(&self, work: Work, ram: Ram) -> impl Iterator<Item = (f64, &Outcome)> {
        let rounds =
            (self.0.iter()).filter(move |(trial, _)| (trial.work, trial.ram) == (work, ram));
        rounds.map(|(trial, outcome)| (trial.amount as f64, outcome))
    }

    /// `what`, for each unit of the work.
    fn each(&self, work: Work, ram: Ram, what: fn(&Outcome) -> f64) -> Samples {
        (self.outcomes(work, ram))
            .map(|(amount, outcome)| what(outcome) / amount)
            .collect()
    }

    /// `what`, as a ratio to the median of a `baseline`.
    fn against(&self, work: Work, [ram, baseline]: [Ram; 2], what: fn(&Outcome) -> f64) -> Samples {
        let baseline = self.each(work, baseline, what).median();
        self.each(work, ram, what).map(|value| value / baseline)
    }

    fn rate(&self, work: Work, ram: Ram) -> Cell {
        self.each(work, ram, SECONDS).map(f64::recip).into()
    }

    fn slowdown(&self, work: Work, ram: Ram) -> Samples {
        self.against(work, [ram, Ram::Plain], SECONDS)
    }
}

const SECONDS: fn(&Outcome) -> f64 = |outcome| outcome.seconds;
const FAULTS: fn(&Outcome) -> f64 = |outcome| outcome.faults as f64;
const OPENED: fn(&Outcome) -> f64 = |outcome| outcome.opened as f64;

fn main() {
    guest::serve_if_relaunched();
    let words: Vec<_> = std::env::args()
        .skip(1)
        .filter(|word| word != "--bench")
        .collect();
    let (sizes, parts): (Vec<_>, Vec<_>) = words.iter().partition(|w| w.parse::<usize>().is_ok());
    let sizes: Vec<usize> = sizes.iter().flat_map(|word| word.parse()).collect();
    let all = ["nginx", "qemu", "advice", "work", "boot"].map(String::from);
    if let Some(unknown) = parts.iter().find(|part| !all.contains(part)) {
        eprintln!("error: {unknown} is neither a number of pages nor one of {all:?}");
        std::process::exit(2);
    }
    for part in all
        .iter()
        .filter(|part| parts.is_empty() || parts.contains(part))
    {
        match part.as_str() {
            "nginx" => nginx(if sizes.is_empty() { &SIZES } else { &sizes }),
            "qemu" => qemu(),
            "advice" => advice(),
            "work" => work(),
            _ => boot(),
        }
    }
}

fn nginx(sizes: &[usize]) {
    let mut plan = vec![(Work::Http, Ram::Plain, ROUNDS)];
    for ram in [Ram::Adaptive, Ram::Strict] {
        plan.extend(sizes.iter().map(|&pages| (Work::Http, ram(pages), ROUNDS)));
    }
    let results = Results::of(plan);
    let each = |ram, what| Cell::from(results.each(Work::Http, ram, what));
    let method = format!(
        "{}; ab, one connection per request, {ROUNDS} rounds",
        guest::place()
    );
    let mut table = Table::new(
        "nginx",
        &method,
        &[
            "Clear",
            "Requests/s",
            "Slowdown",
            "Faults/request",
            "Pages opened/request",
            "No public pages: slowdown",
            "No public pages: faults/request",
        ],
    );
    let mut plain = vec!["off".into(), results.rate(Work::Http, Ram::Plain)];
    plain.resize(7, "".into());
    table.row(plain);
    for &pages in sizes {
        let (ours, strict) = (Ram::Adaptive(pages), Ram::Strict(pages));
        table.row([
            pages.into(),
            results.rate(Work::Http, ours),
            results.slowdown(Work::Http, ours).into(),
            each(ours, FAULTS),
            each(ours, OPENED),
            results.slowdown(Work::Http, strict).into(),
            each(strict, FAULTS),
        ]);
    }

    let series = |name: &str, ram: fn(usize) -> Ram| Series {
        name: name.into(),
        points: (sizes.iter())
            .map(|&n| (n, results.slowdown(Work::Http, ram(n)).median()))
            .collect(),
        is_quoted: false,
    };
    let paper = Series {
        name: "HyperCrypt, from other hardware".into(),
        points: hypercrypt::slowdowns(),
        is_quoted: true,
    };
    let all = [
        series("cryptvmm", Ram::Adaptive),
        series("--public-pages off", Ram::Strict),
        paper,
    ];
    let path = result_path("slowdown.svg");
    let title = format!("Slowdown of nginx: {}", guest::place());
    std::fs::write(&path, svg(&title, &all)).expect("a result file");
    println!(
        "\nThe chart is {}, with the JSON beside it.",
        path.display()
    );
}

fn qemu() {
    let ours = Ram::Adaptive(1536);
    let results = Results::of([Ram::Qemu, ours].map(|ram| (Work::Http, ram, ROUNDS)));
    let method = format!("{}; nginx, {ROUNDS} rounds", guest::place());
    let columns = ["microvm, requests/s", "1536 pages, requests/s", "Time"];
    Table::new("qemu", &method, &columns).row([
        results.rate(Work::Http, Ram::Qemu),
        results.rate(Work::Http, ours),
        (results.against(Work::Http, [ours, Ram::Qemu], SECONDS)).into(),
    ]);
}

/// What `advise` recommends from some sizes, beside the smallest size that really costs under 1.1x.
fn advice() {
    let columns = ["Work", "Smallest", "From 4096", "From 1024", "From 512"];
    let mut table = Table::new("advice", guest::place(), &columns);
    let kinds = [
        (
            Work::AdviseSqlite,
            "SQLite",
            REPEATS,
            &[4096, 3072, 2816, 2560, 2304, 2048][..],
        ),
        (
            Work::AdviseBzip2,
            "bzip2",
            REPEATS,
            &[3072, 2560, 2304, 2048, 1792],
        ),
        // Last, for a guest under network load may hang the lab.
        (Work::Advise, "nginx", 1, &[1536, 1280, 1152, 1024, 960]),
    ];
    let plan = kinds.iter().flat_map(|&(advise, _, rounds, sizes)| {
        let work = advise.watched().expect("it is advice");
        let tried = ([&[AMPLE], sizes].concat().into_iter())
            .map(move |pages| (work, Ram::Adaptive(pages), rounds));
        tried.chain(ADVISED.map(|pages| (advise, Ram::Adaptive(pages), 1)))
    });
    let results = Results::of(plan);
    for (advise, name, _, sizes) in kinds {
        let work = advise.watched().expect("it is advice");
        let is_cheap = |pages: &&usize| {
            let rams = [**pages, AMPLE].map(Ram::Adaptive);
            results.against(work, rams, SECONDS).median() < 1.1
        };
        let smallest = sizes.iter().take_while(is_cheap).last().unwrap_or(&AMPLE);
        let advised = ADVISED.map(|pages| {
            let mut outcomes = results.outcomes(advise, Ram::Adaptive(pages));
            let advice = outcomes.find_map(|(_, outcome)| outcome.advice.as_ref());
            advice.expect("advice").recommended.into()
        });
        table.row([&[name.into(), (*smallest).into()][..], &advised].concat());
    }
}

fn own_memory(results: &Results) {
    let method = format!("{}; in a 256 MiB guest that serves HTTPS", guest::place());
    let mut table = Table::new(
        "own-memory",
        &method,
        &["Clear", "Resident, MiB", "Of that private, MiB"],
    );
    for (name, ram) in [("off", Ram::Plain), ("1024", Ram::Adaptive(1024))] {
        let mib = |kib: fn(&Outcome) -> usize| {
            let rounds = results.outcomes(Work::Https, ram);
            Samples::from_iter(rounds.map(|(_, round)| kib(round) as f64 / 1024.0)).into()
        };
        table.row([
            name.into(),
            mib(|round| round.own_kib),
            mib(|round| round.private_kib),
        ]);
    }
}

fn work() {
    let kinds = [
        (Work::Https, "HTTPS, requests/s"),
        (Work::Sqlite, "SQLite, rows/s"),
        (Work::Bzip2, "bzip2, KiB/s"),
        (Work::Disk, "Disk copy, MiB/s"),
        (Work::Receive, "TCP in, MiB/s"),
        (Work::Send, "TCP out, MiB/s"),
    ];
    let [plain, large, small] = [Ram::Plain, Ram::Adaptive(4096), Ram::Adaptive(1024)];
    let on = |ram| kinds.map(|(work, _)| (work, ram, ROUNDS));
    let results = Results::of([plain, large, small].map(on).concat());
    let mut table = Table::new(
        "work",
        &format!("{}; {ROUNDS} rounds", guest::place()),
        &[
            "Work",
            "Encryption off",
            "Slowdown at 4096 pages",
            "Slowdown at 1024 pages",
        ],
    );
    for (work, name) in kinds {
        let [large, small] = [large, small].map(|ram| results.slowdown(work, ram).into());
        table.row([name.into(), results.rate(work, plain), large, small]);
    }
    own_memory(&results);
}

fn boot() {
    // In the lab a round takes ten minutes, and the next would give nearly the same.
    let rounds = if *guest::IS_NATIVE { ROUNDS } else { 1 };
    let (ours, strict) = (Ram::Adaptive(1024), Ram::Strict(1024));
    let results = Results::of([Ram::Plain, ours, strict].map(|ram| (Work::Boot, ram, rounds)));
    let mut table = Table::new(
        "boot",
        &format!(
            "{}; to nginx's first answer, a Clear of 1024 pages, {rounds} rounds",
            guest::place()
        ),
        &["Public pages", "Faults", "Pages opened", "Slowdown"],
    );
    for (name, ram) in [("on", ours), ("off", strict)] {
        table.row([
            name.into(),
            results.each(Work::Boot, ram, FAULTS).into(),
            results.each(Work::Boot, ram, OPENED).into(),
            results.slowdown(Work::Boot, ram).into(),
        ]);
    }
}
