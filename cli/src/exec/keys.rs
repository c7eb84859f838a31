//! The flags for keys and locking that a program shares with a VM.

use control::Recipients;
use exec_server::Application;
use memory_backend::{ClearRange, KeyRoot};
use process::launch::{self, Settings};
use vmm::ClearSize;
use vmm::settings::MemorySettings;

use crate::Usage;

/// Takes what is for VMs alone out of the help.
pub fn reword(arg: clap::Arg) -> clap::Arg {
    match arg.get_id().as_str() {
        "policy" | "arena_file" | "paging" => arg.hide(true),
        "clear_pages" => arg.help("The most plaintext in each process: pages of 4 KiB, a size such as 4MiB, or a range such as 1024..32768 in which Clear follows the work [default: 1024]"),
        "seal_idle_after" => arg.help("Seal pages that came into Clear this long ago, even when it has room; or \"off\" [default: 1m]"),
        "lock_to" => arg.help("An age recipient (age1…) or SSH public key that can unlock the program; repeat for more [default: the host's]"),
        "lock_unless_pinged" => arg.help("Lock the program when this long passes with no `cryptvmm ctl ping`"),
        _ => arg,
    }
}

/// What the pagers and the server are to be told.
pub fn read(flags: &MemorySettings) -> anyhow::Result<(Settings, Application)> {
    let refuse = |problem: &str| Err(Usage(problem.into()).into());
    let pages = match flags.clear_pages {
        None => ClearRange::default(),
        Some(ClearSize::Pages(pages)) => pages,
        Some(_) => {
            return refuse(
                "--clear-pages: only a VM can have a share. Give pages, a size or a range",
            );
        }
    };
    let (mut settings, mut application) = (Settings::default(), Application::new(pages));
    application.lock_to = flags.recipients()?.unwrap_or_default();
    application.lock_unless_pinged = flags.lock_unless_pinged;
    settings.can_lock = !application.lock_to.is_empty() || control::host::is_set_up();
    if flags.policy.is_some() || flags.arena_file.is_some() || flags.paging.is_some() {
        return refuse("--policy, --arena-file and --paging are only for VMs");
    } else if flags.lock_unless_pinged.is_some() && !settings.can_lock {
        return refuse("--lock-unless-pinged needs --lock-to");
    } else if let Err(error) = Recipients::parse_any(&application.lock_to) {
        return refuse(&format!("--lock-to: {error}"));
    }

    settings.protection.key_root = KeyRoot::OfTheHost;
    flags
        .protect(&mut settings.protection)
        .map_err(|error| Usage(error.to_string()))?;
    vmm::validate_periods(&settings.protection, flags.lock_unless_pinged)
        .map_err(|error| Usage(error.to_string()))?;
    settings.protection.key_root = root(&settings.protection.key_root)?;
    application.key_root = settings.protection.key_root.clone();
    Ok((settings, application))
}

/// Under another `cryptvmm exec`, it is never weaker than that one's.
fn root(by_flags: &KeyRoot) -> anyhow::Result<KeyRoot> {
    let outer = std::env::var_os(launch::SETTINGS).and_then(|text| Settings::from_text(&text));
    let root = match (by_flags, outer.map(|outer| outer.protection.key_root)) {
        (KeyRoot::OfTheHost, Some(outer)) => outer.settle()?,
        (named, Some(outer)) if launch::strength(named) < launch::strength(&outer) => {
            let problem = "--key-root is weaker than the root of the `cryptvmm exec` that this one \
                           runs under. Leave it out, or start this one outside the other.";
            return Err(Usage(problem.into()).into());
        }
        (root, _) => root.settle()?,
    };
    Ok(match root {
        // Pagers work in the root folder.
        KeyRoot::Tpm(path) if path.exists() => KeyRoot::Tpm(std::path::absolute(path)?),
        root => root,
    })
}
