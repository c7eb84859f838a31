//! What an audit found, and whether that is within the bounds.

use std::fmt;

use serde::Serialize;

use crate::Found;

/// What one image gave away.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Findings {
    /// In plaintext.
    #[serde(flatten)]
    pub plain: Found,
    /// Sealed pattern pages that opened with what the image holds.
    pub decrypted: usize,
}

impl Findings {
    /// The higher of each figure.
    pub fn worst(self, other: Self) -> Self {
        let plain = Found {
            pages: self.plain.pages.max(other.plain.pages),
            fragments: self.plain.fragments.max(other.plain.fragments),
        };
        let decrypted = self.decrypted.max(other.decrypted);
        Self { plain, decrypted }
    }
}

/// A bound on a number of pages.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Expected {
    /// For what is protected.
    AtMost(usize),
    /// For a control: a search that finds too little there shows nothing.
    AtLeast(usize),
}

impl Expected {
    fn holds_for(self, pages: usize) -> bool {
        match self {
            Self::AtMost(bound) => pages <= bound,
            Self::AtLeast(bound) => pages >= bound,
        }
    }
}

impl fmt::Display for Expected {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&match self {
            Self::AtMost(bound) => format!("<= {bound}"),
            Self::AtLeast(0) => "none".into(),
            Self::AtLeast(bound) => format!(">= {bound}"),
        })
    }
}

/// What is expected of one image.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Bounds {
    /// Of the pattern pages that are plaintext.
    #[serde(flatten)]
    pub plain: Expected,
    /// Of those together with the ones that decrypt.
    #[serde(rename = "recovered_bound")]
    pub recovered: Option<Expected>,
}

/// The findings for each image. It displays as tables.
#[derive(Debug, Serialize)]
pub struct Report {
    ok: bool,
    clear_pages: usize,
    guest_pages: Option<usize>,
    images: Vec<Row>,
}

#[derive(Debug, Serialize)]
struct Row {
    state: String,
    #[serde(flatten)]
    found: Findings,
    recovered: usize,
    #[serde(flatten)]
    bounds: Bounds,
    #[serde(skip_serializing_if = "Option::is_none")]
    disk_key: Option<Sought>,
    #[serde(skip_serializing_if = "Option::is_none")]
    keyring_key: Option<Sought>,
    ok: bool,
}

/// Whether an image gave up a key.
#[derive(Clone, Copy, Debug, Serialize)]
struct Sought {
    found: bool,
    expected: Option<bool>,
}

impl Sought {
    fn is_ok(self) -> bool {
        self.expected.is_none_or(|expected| expected == self.found)
    }
}

impl Row {
    fn is_plain_ok(&self) -> bool {
        self.bounds.plain.holds_for(self.found.plain.pages)
    }

    fn is_recovered_ok(&self) -> bool {
        (self.bounds.recovered).is_none_or(|bound| bound.holds_for(self.recovered))
    }
}

impl Report {
    /// `guest_pages` is the number of pages that were filled with the pattern, if that is known.
    pub fn new(clear_pages: usize, guest_pages: Option<usize>) -> Self {
        Self {
            ok: true,
            clear_pages,
            guest_pages,
            images: Vec::new(),
        }
    }

    /// Whether every image is within its bounds.
    pub fn is_ok(&self) -> bool {
        self.ok
    }

    /// Adds the image that was taken in `state`.
    pub fn add(&mut self, state: &str, found: Findings, bounds: Bounds) {
        // A page in Clear may have old ciphertext too, and the two cannot be matched up.
        let both = found.plain.pages + found.decrypted;
        let all = (self.guest_pages).map_or(both, |filled| filled.max(found.plain.pages));
        let mut row = Row {
            state: state.into(),
            found,
            recovered: both.min(all),
            bounds,
            disk_key: None,
            keyring_key: None,
            ok: true,
        };
        row.ok = row.is_plain_ok() && row.is_recovered_ok();
        self.ok &= row.ok;
        self.images.push(row);
    }

    /// Adds to the last image whether the disk's key was `found` in it, and whether it had to be.
    pub fn add_disk_key(&mut self, found: bool, expected: Option<bool>) {
        self.add_key(Sought { found, expected }, |row| &mut row.disk_key);
    }

    /// The same for the keyring's key.
    pub fn add_keyring_key(&mut self, found: bool, expected: Option<bool>) {
        self.add_key(Sought { found, expected }, |row| &mut row.keyring_key);
    }

    fn add_key(&mut self, key: Sought, place: fn(&mut Row) -> &mut Option<Sought>) {
        if let Some(row) = self.images.last_mut() {
            *place(row) = Some(key);
            row.ok &= key.is_ok();
            self.ok &= row.ok;
        }
    }

    /// The table for one key, if it was sought.
    fn write_key(
        &self,
        out: &mut fmt::Formatter<'_>,
        (heading, width): (&str, usize),
        key: fn(&Row) -> Option<Sought>,
    ) -> fmt::Result {
        let keys = self
            .images
            .iter()
            .filter_map(|row| Some((&row.state, key(row)?)));
        for (index, (state, key)) in keys.enumerate() {
            if index == 0 {
                writeln!(out, "\n{:width$}  {heading:>13}     Expected", "Image")?;
            }
            let word = |is_found| if is_found { "found" } else { "not found" };
            let (found, expected) = (word(key.found), key.expected.map_or("either", word));
            let verdict = verdict(key.is_ok());
            writeln!(
                out,
                "{state:width$}  {found:>13}  {expected:>11}{:13}{verdict}",
                ""
            )?;
        }
        Ok(())
    }
}

fn verdict(is_ok: bool) -> &'static str {
    if is_ok { "ok" } else { "FAIL" }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let states = self.images.iter().map(|row| row.state.chars().count());
        let width = states.max().unwrap_or(0).max(5);

        writeln!(
            out,
            "{:width$}  Pattern pages        Bound  Fragments",
            "Image"
        )?;
        for row in &self.images {
            let (Found { pages, fragments }, bound) = (row.found.plain, row.bounds.plain);
            write!(out, "{:width$}  {pages:>13}  {bound:>11}", row.state)?;
            writeln!(out, "  {fragments:>9}  {}", verdict(row.is_plain_ok()))?;
        }
        writeln!(
            out,
            "\n{:width$}      Recovered        Bound  Decrypted",
            "Image"
        )?;
        for row in &self.images {
            let bound = (row.bounds.recovered).map_or("none".into(), |bound| bound.to_string());
            write!(
                out,
                "{:width$}  {:>13}  {bound:>11}",
                row.state, row.recovered
            )?;
            let decrypted = row.found.decrypted;
            writeln!(out, "  {decrypted:>9}  {}", verdict(row.is_recovered_ok()))?;
        }
        self.write_key(out, ("Disk's key", width), |row| row.disk_key)?;
        self.write_key(out, ("Keyring's key", width), |row| row.keyring_key)?;
        writeln!(
            out,
            "\nA pattern page is at least half pattern; a fragment is a page with less.\n\
             Recovered pages are those in plaintext, and those that keys in the image decrypt."
        )?;
        if let Some(pages) = self.guest_pages {
            writeln!(
                out,
                "{pages} pages were filled. This tests these settings in an emulated host, \
                 and not this\nhost's kernel."
            )?;
        }
        out.write_str(if self.ok { "Passed." } else { "FAILED." })
    }
}

#[cfg(test)]
mod tests {
    use super::Expected::{AtLeast, AtMost};
    use super::*;

    fn passes((pages, decrypted): (usize, usize), plain: Expected, recovered: Expected) -> bool {
        let (mut report, recovered) = (Report::new(10, Some(100)), Some(recovered));
        let fragments = 99;
        let found = Findings {
            plain: Found { pages, fragments },
            decrypted,
        };
        report.add("first", found, Bounds { plain, recovered });
        let (plain, recovered) = (AtMost(0), None);
        report.add("second", Findings::default(), Bounds { plain, recovered });
        report.is_ok()
    }

    #[test]
    fn one_page_past_a_bound_or_a_blind_control_fails_the_whole_audit() {
        let any = AtLeast(0);
        assert!(passes((10, 0), AtMost(10), any) && !passes((11, 0), AtMost(10), any));
        assert!(passes((10, 0), AtLeast(10), any) && !passes((9, 1), AtLeast(10), any));
        assert!(passes((10, 5), any, AtMost(15)) && !passes((10, 6), any, AtMost(15)));
        assert!(passes((10, 5), any, AtLeast(15)) && !passes((10, 4), any, AtLeast(15)));
    }

    #[test]
    fn a_disks_key_where_none_may_be_or_missing_from_a_control_fails_it() {
        for (found, expected, is_ok) in [
            (true, Some(false), false),
            (false, Some(true), false),
            (true, None, true),
        ] {
            let (mut report, plain, recovered) = (Report::new(1, None), AtMost(0), None);
            report.add("it", Findings::default(), Bounds { plain, recovered });
            report.add_disk_key(found, expected);
            assert_eq!(report.is_ok(), is_ok);
        }
    }

    #[test]
    fn no_more_is_recovered_than_was_filled() {
        assert!(passes((10, 100), AtMost(10), AtMost(100)));
    }
}
