//! Keeps a name from acting on the terminal or the log that shows it.
//!
//! Whatever prints passes its text through here. The escapes are JSON's, so JSON that has passed
//! through keeps its meaning. The carried libraries compile this file too, so it needs no other, and
//! [`OneLine`] needs no heap.

use std::fmt::{self, Display, Write};

/// Shows its text with every control character escaped, line ends included.
pub struct OneLine<T>(pub T);

/// The same for text that has a layout of its own: newlines and tabs stay. A name that goes into it
/// must be [`OneLine`] already.
pub struct Lines<T>(pub T);

impl<T: Display> Display for OneLine<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(Escaping { out, spared: &[] }, "{}", self.0)
    }
}

impl<T: Display> Display for Lines<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let spared = &['\n', '\t'];
        write!(Escaping { out, spared }, "{}", self.0)
    }
}

/// Any text, as the value of a Prometheus label. That format has an escape only for the newline.
pub fn metric_label(text: &str) -> String {
    let line = |line| {
        let line = OneLine(line).to_string();
        line.replace('\\', r"\\").replace('"', "\\\"")
    };
    Vec::from_iter(text.split('\n').map(line)).join(r"\n")
}

struct Escaping<'out> {
    out: &'out mut dyn Write,
    spared: &'static [char],
}

impl Write for Escaping<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.chars().try_for_each(|letter| match letter {
            _ if !acts(letter) || self.spared.contains(&letter) => self.out.write_char(letter),
            '\n' | '\r' | '\t' => write!(self.out, "{}", letter.escape_default()),
            _ => write!(self.out, "\\u{:04x}", u32::from(letter)),
        })
    }
}

/// Unicode also has separators of lines, and marks that reorder what follows them.
fn acts(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}
