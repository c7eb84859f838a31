//! The lists of containers and of processes, and what a container uses.

use std::time::Duration;

use anyhow::Result;
use container::{Error, Runtime, State};
use serde_json::json;

use crate::messages::print_line;

#[derive(Clone, Copy, Default, clap::ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Json,
}

pub fn list(states: &[State], format: Format, only_ids: bool) -> Result<()> {
    if only_ids {
        return Ok(states.iter().try_for_each(|state| print_line(&state.id))?);
    } else if let Format::Json = format {
        return Ok(print_line(serde_json::to_string(states)?)?);
    }
    let width = states
        .iter()
        .map(|state| state.id.len())
        .max()
        .unwrap_or(0)
        .max(2);
    print_line(format_args!(
        "{:width$}  {:7}  {:8}  {:30}  BUNDLE",
        "ID", "PID", "STATUS", "CREATED"
    ))?;
    for State {
        id,
        pid,
        status,
        created,
        bundle,
        ..
    } in states
    {
        print_line(format_args!(
            "{id:width$}  {pid:<7}  {status:8}  {created:30}  {}",
            bundle.display()
        ))?;
    }
    Ok(())
}

pub fn processes(runtime: &Runtime, id: &str, format: Format) -> Result<()> {
    // Engines take these for pids of the host.
    if let Format::Json = format {
        let pid = Some(runtime.state(id)?.pid).filter(|&pid| pid != 0);
        return Ok(print_line(serde_json::to_string(pid.as_slice())?)?);
    }
    let (runtime, id) = runtime.or_of_its_engine(id)?;
    let processes = runtime.processes(&id)?;
    print_line(format_args!("{:7}  {:7}  CMD", "UID", "PID"))?;
    for process in processes {
        print_line(format_args!(
            "{:<7}  {:<7}  {}",
            process.uid, process.pid, process.name
        ))?;
    }
    Ok(())
}

/// As runc prints it. With an `interval` it goes on until the container ends.
pub fn usage(runtime: &Runtime, id: &str, interval: Option<Duration>) -> Result<()> {
    let (runtime, id) = &runtime.or_of_its_engine(id)?;
    let mut usage = runtime.usage(id)?;
    loop {
        let [total, user, kernel] = [usage.usage_usec, usage.user_usec, usage.system_usec]
            .map(|it| it.saturating_mul(1000));
        let data = json!({
            "cpu": {"usage": {"total": total, "user": user, "kernel": kernel}},
            "memory": {
                "usage": {"usage": usage.memory_current, "limit": usage.memory_max},
                "cache": usage.file,
                "raw": {"anon": usage.anon, "inactive_file": usage.inactive_file},
            },
            "pids": {"current": usage.pids_current, "limit": usage.pids_max},
        });
        print_line(json!({"type": "stats", "id": id, "data": data}))?;
        let Some(interval) = interval else {
            return Ok(());
        };
        std::thread::sleep(interval);
        usage = match runtime.usage(id) {
            Err(Error::Stopped(_) | Error::Missing(_)) => return Ok(()),
            next => next?,
        };
    }
}
