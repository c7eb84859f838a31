//! What an audit found, and whether that is within the bounds.

use serde::Serialize;

use super::scan::Found;

#[derive(Serialize)]
pub struct Report {
    pub ok: bool,
    clear_pages: usize,
    /// The pages that the guest filled, if there was one.
    guest_pages: Option<usize>,
    images: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    state: String,
    #[serde(flatten)]
    found: Found,
    #[serde(flatten)]
    expected: Expected,
    ok: bool,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Expected {
    AtMost(usize),
    /// For the control: a search that finds too little there shows nothing.
    AtLeast(usize),
}

impl Report {
    pub fn new(clear_pages: usize, guest_pages: Option<usize>) -> Self {
        Self {
            ok: true,
            clear_pages,
            guest_pages,
            images: Vec::new(),
        }
    }

    pub fn add(&mut self, state: &str, found: Found, expected: Expected) {
        let ok = match expected {
            Expected::AtMost(bound) => found.pages <= bound,
            Expected::AtLeast(bound) => found.pages >= bound,
        };
        self.ok &= ok;
        self.images.push(Row {
            state: state.into(),
            found,
            expected,
            ok,
        });
    }

    pub fn table(&self) -> String {
        let states = self.images.iter().map(|row| row.state.chars().count());
        let width = states.max().unwrap_or(0).max(5);
        let mut lines = vec![format!(
            "{:width$}  Pattern pages        Bound  Fragments",
            "Image"
        )];
        for row in &self.images {
            let bound = match row.expected {
                Expected::AtMost(bound) => format!("<= {bound}"),
                Expected::AtLeast(bound) => format!(">= {bound}"),
            };
            let (Found { pages, fragments }, state) = (row.found, &row.state);
            let verdict = if row.ok { "ok" } else { "FAIL" };
            lines.push(format!(
                "{state:width$}  {pages:>13}  {bound:>11}  {fragments:>9}  {verdict}"
            ));
        }
        lines.push(
            "\nA pattern page is at least half pattern; a fragment is a page with less.".into(),
        );
        if let Some(pages) = self.guest_pages {
            lines.push(format!(
                "The guest filled {pages} pages. This tests these settings in an emulated host: \
                 not this\nhost's kernel, and not whether an image also holds the keys."
            ));
        }
        lines.push(if self.ok { "Passed." } else { "FAILED." }.into());
        lines.join("\n")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_page_past_a_bound_or_a_blind_control_fails_the_whole_audit() {
        let passes = |pages, expected| {
            let mut report = Report::new(10, None);
            let fragments = 99;
            report.add("first", Found { pages, fragments }, expected);
            report.add("second", Found::default(), Expected::AtMost(0));
            report.ok
        };
        assert!(passes(10, Expected::AtMost(10)) && !passes(11, Expected::AtMost(10)));
        assert!(passes(10, Expected::AtLeast(10)) && !passes(9, Expected::AtLeast(10)));
    }
}
