//! `cryptvmm completions` and `cryptvmm man`, both made from the parser of the command line.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap_complete::Shell;

use crate::messages::print;

#[derive(clap::Args)]
pub struct CompletionsArgs {
    /// The shell
    shell: Shell,
}

#[derive(clap::Args)]
pub struct ManArgs {
    /// Write a page for each subcommand too, to this folder, such as /usr/local/share/man/man1
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn completions(args: &CompletionsArgs, mut command: clap::Command) -> Result<ExitCode> {
    show(|out| {
        clap_complete::generate(args.shell, &mut command, "cryptvmm", out);
        Ok(())
    })
}

pub fn man(args: &ManArgs, command: clap::Command) -> Result<ExitCode> {
    let command = command.disable_help_subcommand(true);
    let Some(folder) = &args.out else {
        return show(|out| clap_mangen::Man::new(command).render(out));
    };
    (std::fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(command, folder)))
        .with_context(|| format!("cannot write to {}", folder.display()))?;
    Ok(ExitCode::SUCCESS)
}

/// Through memory, because the generators panic on a closed pipe.
fn show(generate: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<ExitCode> {
    let mut text = Vec::new();
    generate(&mut text)?;
    print(String::from_utf8_lossy(&text).trim_end())?;
    Ok(ExitCode::SUCCESS)
}
