//! The file in which the rounds of a soak add up: one line for each, of `name=value` fields.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use memory_backend::Paging;

use crate::round::{Outcome, Round};

const FAILED: &str = "FAILED";

#[derive(Default)]
pub struct Totals {
    /// Evictions with `UFFDIO_MOVE`.
    pub moved: u64,
    /// Evictions from a memfd.
    pub memfd: u64,
    /// Evictions from a `Space`.
    pub space: u64,
    pub lone_faults: u64,
}

#[derive(Clone)]
pub struct TotalsFile {
    path: PathBuf,
    /// Names the code under test.
    label: String,
}

impl TotalsFile {
    pub fn new(path: &str, label: &str) -> Self {
        Self {
            path: path.into(),
            label: label.into(),
        }
    }

    /// Makes a panic on any thread end the soak, and spoil the totals.
    pub fn end_on_panic(&self) {
        let file = self.clone();
        std::panic::set_hook(Box::new(move |panic| {
            eprintln!("{panic}");
            let _ = file.append(&format!(
                "{FAILED} {}",
                panic.to_string().replace('\n', " ")
            ));
            std::process::exit(1);
        }));
    }

    pub fn add(&self, round: &Round, outcome: &Outcome) -> io::Result<()> {
        let paging = match round.paging {
            Some(Paging::Move) => "move",
            Some(_) => "memfd",
            None => "space",
        };
        self.append(&format!(
            "seed={} {paging}={} lone={} transfers={} calls={} resizes={} rekeys={} locks={}",
            round.seed,
            outcome.evictions,
            outcome.lone_faults,
            outcome.transfers,
            outcome.calls,
            outcome.resizes,
            outcome.rekeys,
            outcome.locks
        ))
    }

    fn append(&self, fields: &str) -> io::Result<()> {
        let mut file = File::options().append(true).create(true).open(&self.path)?;
        file.write_all(format!("{} {fields}\n", self.label).as_bytes())
    }

    pub fn read(&self) -> io::Result<Totals> {
        let text = match fs::read_to_string(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
            text => text?,
        };
        if text.contains(FAILED) {
            let path = self.path.display();
            let problem = format!("{path} records a failure. Mend it, then delete the file.");
            return Err(io::Error::other(problem));
        }
        let fields = text.split_whitespace().filter_map(|f| f.split_once('='));
        let sum = |wanted: &str| -> io::Result<u64> {
            let values = fields.clone().filter(|(name, _)| *name == wanted);
            let numbers = values.map(|(_, value)| value.parse::<u64>().map_err(io::Error::other));
            numbers.sum()
        };
        Ok(Totals {
            moved: sum("move")?,
            memfd: sum("memfd")?,
            space: sum("space")?,
            lone_faults: sum("lone")?,
        })
    }
}
