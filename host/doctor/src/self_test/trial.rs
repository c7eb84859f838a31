//! Takes one guest through evictions, resizes, a lock and a snapshot.

use std::fs;
use std::time::Instant;

use control::Identity;
use tempfile::TempDir;
use vmm::disk::NewDisk;
use vmm::snapshot::SavedVm;
use vmm::{DiskConfig, Vm, VmConfig};

use super::Outcome;
use super::guests::{DISK_BYTES, Guest, Work};
use super::machine::Machine;
use crate::Verdict;

/// A boot in a small Clear would take most of the time.
const BOOT_CLEAR: usize = 16_384;
const CLEAR: usize = 1024;
const RESIZES: [usize; 3] = [768, 4096, CLEAR];
const TIMINGS: usize = 3;

type Say<'a> = &'a mut dyn FnMut(&'static str, Verdict, String);
type Step<'a> = fn(&mut Trial<'a>) -> Outcome<String>;

pub(super) struct Trial<'a> {
    guest: &'a mut dyn Guest,
    config: VmConfig,
    machine: Option<Machine>,
    /// The most frames that the kernel has counted in a Clear of [`CLEAR`].
    most_frames: usize,
    folder: TempDir,
}

impl<'a> Trial<'a> {
    /// It ends at the first step that fails.
    pub(super) fn run(guest: &'a mut dyn Guest, say: Say<'_>) {
        let mut trial = match Self::new(guest) {
            Ok(trial) => trial,
            Err(error) => return say("files", Verdict::Fail, error.to_string()),
        };
        let steps: [(_, Step<'a>); 7] = [
            ("boot", Self::boot),
            ("evictions", Self::evictions),
            ("resizes", Self::resizes),
            ("lock", Self::lock),
            ("snapshot", Self::snapshot),
            ("bound", Self::bound),
            ("cost", Self::cost),
        ];
        for (name, step) in steps {
            match step(&mut trial) {
                Ok(detail) => say(name, Verdict::Ok, detail),
                Err(error) => return say(name, Verdict::Fail, error.to_string()),
            }
        }
    }

    fn new(guest: &'a mut dyn Guest) -> Outcome<Self> {
        let folder = tempfile::tempdir()?;
        let mut config = guest.config(folder.path())?;
        let [disk_path, identity_path] = ["disk", "identity"].map(|it| folder.path().join(it));
        let (identity, recipient) = Identity::generate_file();
        fs::write(&identity_path, identity)?;
        let mut disk = NewDisk::default();
        (disk.size, disk.recipients) = (Some(DISK_BYTES as u64), vec![recipient.clone()]);
        disk.create(&disk_path, |_, _| {})?;
        config.disks.push(DiskConfig::new(disk_path, false));
        (config.disk_keys.identity, config.lock_to) = (Some(identity_path), vec![recipient]);
        config.clear_pages = Some(BOOT_CLEAR.into());
        config.protection.key_root = crate::root_for_a_trial()?.0;
        Ok(Self {
            guest,
            config,
            machine: None,
            most_frames: 0,
            folder,
        })
    }

    fn machine(&mut self) -> Outcome<&mut Machine> {
        Ok(self.machine.as_mut().ok_or("there is no VM")?)
    }

    fn start(&mut self) -> Outcome {
        self.machine = None;
        let machine = Machine::start(|host| Vm::new(&self.config, host))?;
        self.guest.prepare(self.machine.insert(machine))
    }

    /// Checks the guest's data, and the bound by the kernel's count.
    fn check(&mut self) -> Outcome {
        let machine = self.machine.as_mut().ok_or("there is no VM")?;
        self.guest.check(machine)?;
        let memory = machine.memory()?;
        let (frames, stats) = (memory.count_frames()?, memory.stats());
        if frames.max(stats.peak) > stats.pages {
            let (peak, pages) = (stats.peak, stats.pages);
            return Err(
                format!("{frames} frames, and a peak of {peak}, in a Clear of {pages}").into(),
            );
        } else if stats.pages == CLEAR {
            self.most_frames = self.most_frames.max(frames);
        }
        Ok(())
    }

    fn boot(&mut self) -> Outcome<String> {
        let start = Instant::now();
        self.start()?;
        let (seconds, cpus) = (start.elapsed().as_secs_f64(), self.config.cpus);
        let paging = self.machine()?.memory()?.paging();
        Ok(format!(
            "{seconds:.1} s, with {cpus} vCPU; paging by {paging:?}"
        ))
    }

    fn evictions(&mut self) -> Outcome<String> {
        let memory = self.machine()?.memory()?;
        memory.resize(CLEAR)?;
        let before = memory.stats();
        self.check()?;
        let after = memory.stats();
        match after.evictions - before.evictions {
            0 => Err("nothing was evicted, so nothing was tested".into()),
            count => Ok(format!(
                "data kept through {count}; {} hits seen in KVM's dirty log",
                after.hits_seen - before.hits_seen
            )),
        }
    }

    fn resizes(&mut self) -> Outcome<String> {
        for pages in RESIZES {
            self.machine()?.memory()?.resize(pages)?;
            self.check()?;
        }
        Ok(format!("data kept at {RESIZES:?} pages"))
    }

    fn lock(&mut self) -> Outcome<String> {
        let (controller, start) = (self.machine()?.controller.clone(), Instant::now());
        controller.lifecycle().lock()?;
        let (time, stats) = (start.elapsed(), self.machine()?.memory()?.stats());
        if !stats.is_locked || stats.resident + stats.warm_keys != 0 {
            let (pages, keys) = (stats.resident, stats.warm_keys);
            return Err(format!("it left {pages} pages and {keys} keys").into());
        }
        let wrapped = controller
            .lifecycle()
            .wrapped_key()
            .ok_or("it has no key")?;
        controller
            .lifecycle()
            .unlock(&self.config.disk_keys.unwrap(&wrapped)?)?;
        self.check()?;
        Ok(format!("no page and no key after {time:.1?}; data kept"))
    }

    fn snapshot(&mut self) -> Outcome<String> {
        let path = self.folder.path().join("snapshot");
        let controller = self.machine()?.controller.clone();
        controller.pause()?;
        controller.snapshot_in_one_file(&path)?;
        self.machine = None;
        let keys = self.config.disk_keys.clone();
        let unwrap = |wrapped: &str| Ok(keys.unwrap(wrapped)?);
        let mut saved = SavedVm::open_one_file(&path, unwrap)?;
        saved.resume = true;
        let mut config = saved.config();
        (config.clear_pages, config.disk_keys) = (Some(CLEAR.into()), keys);
        config.protection = self.config.protection.clone();
        self.machine = Some(Machine::start(|host| Vm::restore(&config, host, saved))?);
        self.check().map(|()| "data kept in a restored VM".into())
    }

    fn bound(&mut self) -> Outcome<String> {
        match self.most_frames {
            frames if frames < CLEAR / 2 => {
                Err(format!("the kernel counts only {frames} frames").into())
            }
            frames => Ok(format!(
                "at most {frames} frames of {CLEAR}, by the kernel's count"
            )),
        }
    }

    fn cost(&mut self) -> Outcome<String> {
        let encrypted = self.timings()?;
        (self.config.encryption, self.config.lock_to) = (false, Vec::new());
        self.config.protection = Default::default();
        self.start()?;
        let ratios = encrypted.into_iter().zip(self.timings()?);
        let ratios =
            ratios.map(|((name, ours), (_, plain))| format!("{name} {:.2}x", ours / plain));
        let ratios = Vec::from_iter(ratios).join(", ");
        Ok(format!(
            "at {CLEAR} pages, against --encryption off: {ratios}"
        ))
    }

    /// The median seconds of each kind of work.
    fn timings(&mut self) -> Outcome<Vec<(&'static str, f64)>> {
        let (guest, machine) = (&*self.guest, self.machine.as_mut().ok_or("there is no VM")?);
        let streaming: Work<'_> = ("streaming", &|machine| guest.check(machine));
        let time = |(name, work): Work<'_>| {
            let mut seconds = [0.0; TIMINGS];
            for each in &mut seconds {
                let start = Instant::now();
                work(machine)?;
                *each = start.elapsed().as_secs_f64();
            }
            seconds.sort_by(f64::total_cmp);
            Ok((name, seconds[TIMINGS / 2]))
        };
        (guest.small_work().into_iter().chain([streaming]).map(time)).collect()
    }
}
