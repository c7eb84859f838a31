//! Builds the VM that the API asks for, and hands it to the main thread.

use std::sync::Weak;
use std::sync::mpsc::Sender;

use control::{Failure, Socket};
use memory_backend::Secret;
use parking_lot::Mutex;
use vmm::api::{FIRECRACKER_VERSION, Log, LoggerConfig};
use vmm::settings::Settings;
use vmm::snapshot::SavedVm;
use vmm::{Controller, DiskKeys, Vm, VmConfig};

use crate::identity::IdentityFile;
use crate::run;

pub struct Launcher {
    pub id: String,
    pub log: Log,
    pub settings: Settings,
    pub boot_timer: bool,
    pub identity: Option<IdentityFile>,
    pub disk_keys: DiskKeys,
    pub socket: Weak<Socket>,
    /// `None` ends the process with no VM.
    pub to_main: Sender<Option<Vm>>,
    /// Locked while one is built, so that a signal in that time finds it.
    pub vm: Mutex<Option<Controller>>,
}

impl vmm::api::Launcher for Launcher {
    fn configure(&self, config: &mut VmConfig) -> Result<(), Failure> {
        (config.boot_timer, config.disk_keys) = (self.boot_timer, self.disk_keys.clone());
        let weakest = Settings::from_boot_args(config)?;
        Ok(self.settings.clone().over(weakest).apply_to(config)?)
    }

    fn unwrap_key(&self, wrapped: &str) -> Result<Secret, Failure> {
        let none = "this process has no identity. Start it with --identity or CRYPTVMM_IDENTITY.";
        match &self.identity {
            None if control::host::is_set_up() => Ok(self.disk_keys.unwrap(wrapped)?),
            identity => Ok(identity.as_ref().ok_or(none)?.unwrap(wrapped)?),
        }
    }

    fn launch(&self, config: &VmConfig, saved: Option<SavedVm>) -> Result<Controller, Failure> {
        let (mut current, socket) = (self.vm.lock(), self.socket.clone());
        let host = run::host(&self.id, move || {
            socket.upgrade().iter().for_each(|socket| socket.unlink())
        });
        let host = host.map_err(|error| format!("cannot use stdout: {error}"))?;
        let (vm, done) = match saved {
            Some(saved) => (Vm::restore(config, host, saved), "restored"),
            None => (Vm::new(config, host), "started"),
        };
        let vm = vm.map_err(|error| format!("{:#}", run::explain(error)))?;
        let controller = vm.controller();
        let memory = if config.encryption {
            "encrypted"
        } else {
            "PLAIN"
        };
        tracing::info!("the VM is {done}, on {memory} memory");
        (self.to_main.send(Some(vm))).map_err(|_| "the process is ending")?;
        Ok(current.insert(controller).clone())
    }

    fn set_logger(&self, settings: &LoggerConfig) -> Result<(), Failure> {
        self.log.configure(&self.id, settings)?;
        if settings.log_path.is_some() {
            let ours = env!("CARGO_PKG_VERSION");
            tracing::info!("cryptvmm {ours}, with the API of Firecracker v{FIRECRACKER_VERSION}");
        }
        Ok(())
    }

    fn missed_log_lines(&self) -> u64 {
        self.log.missed_lines()
    }
}
