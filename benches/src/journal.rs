//! The rounds of a long experiment, in a CSV file from which it can be resumed.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

const HEADING: &str = "table,clear_pages,count,seconds\n";

/// One round.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    /// What it is for.
    pub table: String,
    /// `None` with encryption off.
    pub clear_pages: Option<usize>,
    /// What it counted.
    pub count: usize,
    /// How long it took, or zero.
    pub seconds: f64,
}

/// The file, and all that it has.
pub struct Journal {
    file: File,
    entries: Vec<Entry>,
}

impl Journal {
    /// Reads the file, or makes it. A last line that was cut short is dropped.
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut file = (File::options().read(true).append(true).create(true)).open(path)?;
        let mut text = String::new();
        file.read_to_string(&mut text)?;
        let whole = &text[..text.rfind('\n').map_or(0, |end| end + 1)];
        let rows = (1..).zip(whole.lines()).skip(1).map(|(number, line)| {
            parse(line).ok_or_else(|| io::Error::other(format!("line {number} is not a round")))
        });
        let entries = rows.collect::<io::Result<_>>()?;
        file.set_len(whole.len() as u64)?;
        if whole.is_empty() {
            file.write_all(HEADING.as_bytes())?;
        }
        Ok(Self { file, entries })
    }

    /// The rounds of one row.
    pub fn of(&self, table: &str, clear_pages: Option<usize>) -> impl Iterator<Item = &Entry> {
        (self.entries.iter()).filter(move |e| e.table == table && e.clear_pages == clear_pages)
    }

    /// Writes a round to the file, and shows it.
    pub fn add(&mut self, entry: Entry) {
        let pages = entry.clear_pages.map_or("off".into(), |n| n.to_string());
        let line = format!(
            "{},{pages},{},{}\n",
            entry.table, entry.count, entry.seconds
        );
        eprint!("{line}");
        (self.file.write_all(line.as_bytes())).expect("room for the results");
        self.entries.push(entry);
    }
}

fn parse(line: &str) -> Option<Entry> {
    let [table, pages, count, seconds] = line.split(',').collect::<Vec<_>>()[..] else {
        return None;
    };
    Some(Entry {
        table: table.into(),
        clear_pages: (pages != "off").then(|| pages.parse()).transpose().ok()?,
        count: count.parse().ok()?,
        seconds: seconds.parse().ok()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_that_was_cut_off_goes_on_and_a_foreign_line_is_named() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("rounds.csv");
        let round = |clear_pages| Entry {
            table: "I".into(),
            clear_pages,
            count: 7,
            seconds: 0.25,
        };
        let mut journal = Journal::open(&path).unwrap();
        journal.add(round(None));
        journal.file.write_all(b"I,512,7,0.2").unwrap();
        Journal::open(&path).unwrap().add(round(Some(512)));

        let mut journal = Journal::open(&path).unwrap();
        assert_eq!(journal.entries, [round(None), round(Some(512))]);
        assert_eq!(journal.of("I", None).count(), 1);
        journal.file.write_all(b"notes\n").unwrap();
        let error = Journal::open(&path).err().unwrap();
        assert_eq!(error.to_string(), "line 4 is not a round");
    }
}
