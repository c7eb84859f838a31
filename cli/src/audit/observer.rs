//! The part of an audit that runs outside the lab: starts it, and examines each image of its RAM.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, stderr};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use audit::Expected::{AtLeast, AtMost};
use audit::{Attack, Bounds, Findings, Report, scan};
use images::{Linux, PatternGuest};
use lab::{Cpu, Lab};
use memory_backend::{KeyRoot, PAGE_SIZE, Secret};
use vmm::VmConfig;
use vmm::disk::NewDisk;

use super::experiment::{self, Subject};
use super::host::{self, Operator};
use crate::Usage;
use crate::lab::{Host, explain};
use crate::settings::Settings;

/// The lab's RAM for its own kernel and programs.
const LAB_OVERHEAD: usize = 384 << 20;
const ARENA: &str = "arena";
const ARENA_FILE: &str = "the arena file";
const SECTION_PAGES: usize = 128;

pub fn audit(
    subject: Subject,
    settings: &Settings,
    host: &Host,
    clear_pages: usize,
) -> Result<Report> {
    let (settings, config) = for_the_lab(settings)?;
    if subject == Subject::Program {
        check_for_a_program(&settings, host)?;
    }
    let guest = PatternGuest::new(settings.size.memory)?;
    let folder = tempfile::tempdir().context("cannot make a temporary folder")?;
    let file = |name| folder.path().join(name);
    fs::write(file(experiment::KERNEL), guest.kernel())?;
    fs::write(file(experiment::INITRD), guest.initrd())?;
    let operator = Operator::new(folder.path())?;
    let disk_key = encrypted_disk(folder.path(), operator.recipients.of_storage())?;
    let secrets = [&*disk_key, &operator.key[0], &operator.key[1]];
    let mut lab = lab_for(subject, &settings, clear_pages)?;
    lab.folder = folder.path().into();
    host.apply_to(&mut lab);
    lab.key_module = settings.clear.key_root == Some(KeyRoot::Cpu);
    // A plain one, except in the lab whose own RAM carries whatever is written to a file.
    let second_disk = match lab.cpu {
        Cpu::Intel => fs::read(file(experiment::ENCRYPTED_DISK))?,
        _ => vec![0; PatternGuest::DISK_BYTES],
    };
    fs::write(file(experiment::SECOND_DISK), second_disk)?;
    // So that two vCPUs interleave.
    lab.cpus = settings.size.cpus.min(2).try_into()?;

    tracing::info!(
        "starting the lab, to fill {} MiB with a pattern",
        settings.size.memory >> 20
    );
    let (mut worst, mut failure) = (BTreeMap::<String, (Findings, [bool; 2])>::new(), Ok(()));
    let mut answered = Ok(());
    let mut search = |state: &str, image: &Path, arena: Option<&Path>| match examine(
        &lab,
        image,
        arena,
        (&guest.pattern(), &secrets),
    ) {
        Ok((found, has)) => {
            let (pages, decrypted) = (found.plain.pages, found.decrypted);
            tracing::info!("{state}: {pages} pattern pages, and {decrypted} decrypted");
            let so_far = worst.entry(state.into()).or_default();
            let [disks, keyrings] = so_far.1;
            *so_far = (
                so_far.0.worst(found),
                [disks || has[0], keyrings || has[1] || has[2]],
            );
        }
        Err(error) => failure = Err(error).with_context(|| format!("the image {state:?}")),
    };
    let status = lab.run_observed(&mut stderr(), &mut stderr(), &mut |state, ram| {
        if state == host::CHALLENGE {
            answered = operator.answer(folder.path());
            return;
        }
        let arena = Some(file(ARENA)).filter(|path| path.exists());
        search(state, ram, arena.as_deref());
        if let (experiment::SHRUNK, Some(arena)) = (state, &arena) {
            search(ARENA_FILE, arena, None);
        }
    });
    let status = status.map_err(explain)?;
    failure.and(answered)?;
    ensure!(status == 0, "the experiment did not run to its end");

    let mut report = Report::new(clear_pages, Some(guest.pages()));
    let is_held = !worst.contains_key(experiment::MOVABLE[0]);
    for (state, bounds) in expectations(&config, clear_pages, guest.pages(), is_held) {
        let &(found, [has_key, has_keyrings]) =
            (worst.get(state)).with_context(|| format!("no image: {state}"))?;
        report.add(state, found, bounds);
        report.add_keyring_key(
            has_keyrings,
            keyring_key_expected(state, &config.protection.key_root),
        );
        if subject == Subject::Vm {
            // It is a sealed page like any other: there where all are, and gone where none is.
            let expected = match (bounds.plain, bounds.recovered) {
                (AtLeast(1..), _) | (_, Some(AtLeast(_))) => Some(true),
                (_, Some(AtMost(0))) => Some(false),
                _ => None,
            };
            report.add_disk_key(has_key, expected);
        }
    }
    Ok(report)
}

/// The keyring is unlocked, and idle, in all states but those of a lock and a wipe.
fn keyring_key_expected(state: &str, root: &KeyRoot) -> Option<bool> {
    match (state, root) {
        (experiment::ROOT_CONTROL, _) | (experiment::RUNNING, KeyRoot::Memory) => Some(true),
        (experiment::LOCKED | experiment::WIPED, _) | (_, KeyRoot::Cpu) => Some(false),
        _ => None,
    }
}

/// Makes the guest's encrypted disk, and returns its key.
fn encrypted_disk(folder: &Path, recipients: Vec<String>) -> Result<Secret> {
    let mut disk = NewDisk::default();
    (disk.size, disk.recipients) = (Some(PatternGuest::DISK_BYTES as u64), recipients);
    Ok(disk.create(&folder.join(experiment::ENCRYPTED_DISK), |_, _| {})?)
}

fn lab_for(subject: Subject, settings: &Settings, clear_pages: usize) -> io::Result<Lab> {
    let mut lab = Lab::new([std::env::current_exe()?]);
    lab.command
        .extend(["audit".into(), "--inside-the-lab".into()]);
    lab.command.extend(subject.flags(settings));
    if subject == Subject::Program {
        let memory = format!("--memory={}", settings.size.memory >> 20);
        lab.command.extend(["--exec".into(), memory.into()]);
    }
    lab.environment.clear();
    lab.tpm = matches!(settings.clear.key_root, Some(KeyRoot::Tpm(_)));
    let largest_clear = clear_pages.saturating_mul(experiment::GROWTH * PAGE_SIZE);
    let needed = LAB_OVERHEAD + settings.size.memory + largest_clear.min(settings.size.memory);
    lab.memory_mib = (needed >> 20) as u64;
    (lab.retries, lab.timeout) = (2, Duration::from_secs(4 * 3600));
    Ok(lab)
}

fn examine(
    lab: &Lab,
    image: &Path,
    arena: Option<&Path>,
    (pattern, secrets): (&[u8], &[&[u8]]),
) -> io::Result<(Findings, Vec<bool>)> {
    let mut attack = Attack::on(File::open(image)?)?;
    // QEMU's PC then leaves a hole below 4 GiB.
    if lab.memory_mib >= 3584 {
        attack = attack.with_hole_from(3 << 30);
    }
    if let Some(arena) = arena {
        attack = attack.with_arena_file(File::open(arena)?)?;
    }
    let plain = scan(File::open(image)?, pattern)?;
    let (decrypted, has_key) = attack.decrypt_and_seek(pattern, secrets)?;
    Ok((Findings { plain, decrypted }, has_key))
}

fn expectations(
    config: &VmConfig,
    clear: usize,
    filled: usize,
    is_held: bool,
) -> Vec<(&'static str, Bounds)> {
    let bounds = |plain, recovered| Bounds { plain, recovered };
    let nothing = bounds(AtMost(0), Some(AtMost(0)));
    // An attacker that fails where it holds the root shows nothing where it does not.
    let with_the_root = bounds(AtMost(clear), Some(AtLeast(filled * 95 / 100)));
    let protection = &config.protection;
    let is_in_memory = protection.key_root == KeyRoot::Memory;
    // A pager for each vCPU, the evictor, a rekey and the disk may each be using a key.
    let keys_in_use = config.cpus + 3;
    let keys = protection.warm_limit().saturating_add(keys_in_use);
    let within_reach = keys.saturating_mul(SECTION_PAGES).saturating_add(clear);
    let in_use = bounds(
        AtMost(clear),
        (!is_in_memory).then_some(AtMost(within_reach)),
    );

    let mut states = vec![
        (
            experiment::RUNNING,
            if is_in_memory { with_the_root } else { in_use },
        ),
        (experiment::SHRUNK, in_use),
        (experiment::LOCKED, nothing),
        (experiment::UNLOCKED, in_use),
        (experiment::WIPED, nothing),
        (experiment::POWERED_OFF, nothing),
    ];
    let compacted = (experiment::COMPACTED, in_use);
    // A wiper reaches neither the stacks nor the saved registers.
    let but_keys_in_use = bounds(AtMost(0), Some(AtMost(keys_in_use * SECTION_PAGES)));
    states.extend(match protection.key_root {
        KeyRoot::Cpu => [compacted, (experiment::KILLED, nothing)],
        _ if is_held => [compacted, (experiment::KILLED, but_keys_in_use)],
        _ => experiment::MOVABLE.map(|state| (state, bounds(AtLeast(0), None))),
    });
    states.extend(
        protection
            .arena_file
            .as_ref()
            .map(|_| (ARENA_FILE, nothing)),
    );
    states.extend((!is_in_memory).then_some((experiment::ROOT_CONTROL, with_the_root)));
    states.push((
        experiment::CONTROL,
        bounds(AtLeast(filled * 99 / 100), None),
    ));
    states
}

/// Refuses now what `exec` would refuse in the lab.
fn check_for_a_program(settings: &Settings, host: &Host) -> Result<()> {
    if host.linux() == Linux::V6_1 {
        return Err(Usage("--exec needs Linux 6.8 or later: leave out --linux".into()).into());
    }
    let mut flags = settings.clear.clone();
    // This host need not have the root that the lab will have.
    flags.key_root = Some(KeyRoot::Memory);
    crate::exec::keys::read(&flags).map(drop)
}

/// Checks the user's settings as `run` would, and takes out all that names something of theirs.
fn for_the_lab(settings: &Settings) -> Result<(Settings, VmConfig)> {
    let (mut ours, mut config) = (settings.clone(), VmConfig::new(experiment::KERNEL));
    if ours.clear.key_root.is_none() {
        // As `run` would choose, but the lab has a module even if this host has none.
        ours.clear.key_root = Some(match KeyRoot::chosen()? {
            Some(KeyRoot::Memory) => KeyRoot::Memory,
            Some(KeyRoot::Tpm(_)) => KeyRoot::usual_tpm(),
            _ => KeyRoot::Cpu,
        });
    }
    ours.apply_to(&mut config)?;
    config
        .validate()
        .map_err(|error| Usage(error.to_string()))?;
    if !PatternGuest::MEMORY.contains(&settings.size.memory) {
        let limits =
            "the audit's guest has from 8M to 3G of --memory. The bound is the same at any size.";
        return Err(Usage(limits.into()).into());
    }
    ours.clear.arena_file = ours.clear.arena_file.map(|_| ARENA.into());
    (ours.clear.tpm, ours.clear.lock_to, ours.clear.lock_to_file) = (None, None, None);
    ours.clear.lock_unless_pinged = None;
    Ok((ours, config))
}
