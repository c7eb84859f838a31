//! What `cryptvmm ctl status` adds for a program.

use control::text::OneLine;
use control::{ProcessStatus, ProgramStatus, Report};

use super::table::{counters, in_an_image, size, table};

pub fn describe(Report { clear, program, .. }: &Report) -> String {
    let Some(program) = program else {
        return table(clear);
    };
    let a_lock = format!(
        "leaves the {} unprotected pages and the registers",
        program.unprotected
    );
    let parts = [totals(program), counters(clear, &a_lock), list(program)].join("\n");
    let mut clear = clear.clone();
    clear.resident = program.resident_total;
    format!(
        "{parts}\n\nAn image of RAM would now give the {} unprotected pages and the registers.\n\
         Of the rest, it would give {}.",
        program.unprotected,
        in_an_image(&clear)
    )
}

/// The lines above the counters: all the plaintext that there is.
fn totals(program: &ProgramStatus) -> String {
    let in_clear = match program.processes.len() {
        1 => "in the Clear of its process".into(),
        count => format!("in the Clears of its {count} processes"),
    };
    let all = program.resident_total + program.unprotected;
    [
        size("plaintext", all, "the program's total: the next two lines"),
        size("in Clear", program.resident_total, &in_clear),
        size(
            "unprotected",
            program.unprotected,
            "never sealed, locked or wiped, for the reasons below",
        ),
        "\nEach of the next three lines is the most that any one process has.".into(),
    ]
    .join("\n")
}

/// The lines below them.
fn list(program: &ProgramStatus) -> String {
    let row = |process: &ProcessStatus| {
        let ProcessStatus {
            pid,
            resident,
            unprotected,
            why,
            ..
        } = process;
        let command = OneLine(&process.command).to_string();
        let trouble = process
            .trouble
            .as_ref()
            .map(|trouble| format!(" ({})", OneLine(trouble)));
        let trouble = trouble.unwrap_or_default();
        format!("{pid:>8}  {command:<15} {resident:>9} {unprotected:>12}  {why}{trouble}")
    };
    let heading = "\n     pid  command          in Clear  unprotected  why".to_owned();
    let errors = program
        .errors
        .iter()
        .map(|error| OneLine(error).to_string());
    let lines = [heading]
        .into_iter()
        .chain(program.processes.iter().map(row))
        .chain(errors);
    Vec::from_iter(lines).join("\n")
}
