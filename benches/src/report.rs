//! A table of results: printed as Markdown while it grows, and kept as JSON.

use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Samples;

/// One entry of a [`Table`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Cell {
    /// A label.
    Text(String),
    /// Repeated measurements.
    Figure(Samples),
}

impl From<Samples> for Cell {
    fn from(samples: Samples) -> Self {
        Self::Figure(samples)
    }
}

impl From<&str> for Cell {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<usize> for Cell {
    fn from(number: usize) -> Self {
        Self::Text(number.to_string())
    }
}

impl fmt::Display for Cell {
    /// Figures get three digits or so.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => formatter.write_str(text),
            Self::Figure(samples) => {
                let digits = [10.0, 100.0].iter().filter(|&&l| samples.median() < l);
                write!(formatter, "{samples:.*}", digits.count())
            }
        }
    }
}

/// The results of one benchmark.
#[derive(Serialize)]
pub struct Table {
    name: String,
    method: String,
    columns: Vec<String>,
    rows: Vec<Vec<Cell>>,
}

impl Table {
    /// Prints the heading. `name` is that of the JSON file.
    pub fn new(name: &str, method: &str, columns: &[&str]) -> Self {
        let (heading, rule) = (columns.join(" | "), "---|".repeat(columns.len()));
        println!("\n{name}: {method}; median (range)\n\n| {heading} |\n|{rule}");
        Self {
            name: name.into(),
            method: method.into(),
            columns: columns.iter().map(|&column| column.into()).collect(),
            rows: Vec::new(),
        }
    }

    /// Prints a row, and writes the JSON file again.
    pub fn row(&mut self, cells: impl Into<Vec<Cell>>) {
        let cells = cells.into();
        assert_eq!(cells.len(), self.columns.len());
        let texts: Vec<_> = cells.iter().map(Cell::to_string).collect();
        println!("| {} |", texts.join(" | "));
        self.rows.push(cells);
        let json = serde_json::to_string(self).expect("plain data");
        std::fs::write(result_path(&format!("{}.json", self.name)), json).expect("a result file");
    }
}

/// Where a result goes: in `$RESULTS`, or else in `bench/` in Cargo's target folder.
pub fn result_path(file: &str) -> PathBuf {
    let folder = std::env::var_os("RESULTS").map_or_else(
        || {
            let program = std::env::current_exe().expect("own path");
            let target = program.ancestors().nth(3).expect("a target folder");
            target.join("bench")
        },
        PathBuf::from,
    );
    std::fs::create_dir_all(&folder).expect("a folder for results");
    folder.join(file)
}
