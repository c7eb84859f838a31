//! `cryptvmm advise`

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use control::{Advice, Client};
use memory_backend::PAGE_SIZE;

use crate::messages::print;

#[derive(clap::Args)]
pub struct Args {
    /// The API socket of the VM or the program
    #[arg(long, value_name = "PATH", required_unless_present = "container")]
    api_sock: Option<PathBuf>,
    /// A container's name or id, in place of a socket
    #[arg(long, value_name = "NAME", conflicts_with = "api_sock")]
    container: Option<String>,
    /// How long to watch: twice the longest cycle of the workload, or more. It is slower meanwhile
    /// [default: 10s, then 40s and 160s while it keeps using new pages or thrashes]
    #[arg(long, value_name = "TIME", value_parser = crate::settings::duration)]
    watch: Option<Duration>,
    /// Print JSON, as PUT /clear/advice does
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let of_container = args
        .container
        .as_deref()
        .map(container::api_socket_of)
        .transpose()?;
    let client = Client::new(of_container.or(args.api_sock.clone()).unwrap_or_default());
    let announce = |period| tracing::info!("watching for up to {period:?}");
    let advice = match args.watch.inspect(|&period| announce(period)) {
        Some(period) => client.advise(period)?,
        None => client.advise_until_settled(Duration::from_secs(10), announce)?,
    };
    if args.json {
        print(serde_json::to_string(&advice)?)?;
    } else {
        print(match args.container {
            Some(_) => container::in_annotations(table(&advice)),
            None => table(&advice),
        })?;
        if let pages @ 1.. = client.status()?.public {
            print(format!(
                "Another {pages} pages are public, and need no room in Clear."
            ))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn table(advice: &Advice) -> String {
    let mib = |pages: usize| pages as f64 * PAGE_SIZE as f64 / f64::from(1 << 20);
    let mut lines = vec!["    Clear       MiB  Faults/s  Time lost".to_owned()];
    for size in &advice.sizes {
        let marks = [
            (advice.pages, "  now"),
            (advice.recommended, "  recommended"),
        ];
        let marks = marks.iter().filter(|(pages, _)| *pages == size.pages);
        lines.push(format!(
            "{:>9} {:>9.1} {:>9.0} {:>9.0}%{}",
            size.pages,
            mib(size.pages),
            size.faults_per_second,
            100.0 * size.time_lost,
            marks.map(|(_, mark)| *mark).collect::<String>(),
        ));
    }
    let (pages, seconds) = (advice.recommended, advice.milliseconds as f64 / 1e3);
    lines.push(format!(
        "\nIt used {} pages in {seconds:.1} s. Use --clear-pages {pages}, or `cryptvmm ctl \
         resize {pages}`:\nup to {:.1} MiB may then be plaintext.",
        advice.pages_seen,
        mib(pages),
    ));
    if advice.still_growing {
        lines.push(
            "It kept using pages that had not been seen, so a far larger Clear may do better. \
             Watch for longer to find out."
                .into(),
        );
    }
    lines.join("\n")
}
