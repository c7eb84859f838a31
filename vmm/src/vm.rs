//! Builds a VM from its parts, runs it, and takes it down in the one safe order.
//!
//! A VM is taken down in this order: keep the vCPUs out of the guest, wipe, unregister the
//! userfaultfd, overwrite the registers, and close KVM. So the wipe waits for no thread, and KVM's
//! own workers, which may be waiting for a page, are released only when a page of zeros can do no
//! harm.

use std::io::{self, Write};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use control::host::{Kind, enrol};
use control::{Lifecycle, LockSettings, OnLock, Server, Socket};
use kvm_bindings::{KVM_PIT_SPEAKER_DUMMY, kvm_pit_config};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use memory_backend::{EncryptedMemory, Fatal, Memory, Restore, scrubbed_deeply};
use virtio_devices::Worker;

use crate::api::Api;
use crate::arch::boot::{Plan, public_files};
use crate::arch::{generation, kvm};
use crate::config::VmConfig;
use crate::devices::{Bays, BootTimer, Bus, Devices, Handles, PanicWatch, wiring};
use crate::error::{During, Error};
use crate::event::{Event, Exit, Stopper};
use crate::layout;
use crate::legacy::{Console, Keyboard};
use crate::lifecycle::{Controller, Machine, PowerOnState, Supervisor};
use crate::memory::{Ram, Sizer};
use crate::sandbox::Sandbox;
use crate::snapshot::state::State;
use crate::snapshot::{SavedVm, SnapshotError};
use crate::vcpu::{self, FreshVcpus, RunningVcpus, SavedVcpu, Vcpu};

/// How long the end waits for threads, before it leaves behind those that are stuck on a disk.
const STRAGGLERS: Duration = Duration::from_secs(2);

/// What a VM needs from the program that hosts it.
pub struct Host {
    /// Where the guest's serial output goes.
    pub console: Box<dyn Write + Send>,
    /// Reports a failure of the encrypted memory, after the wipe. The process then exits with 1.
    pub on_fatal: Box<dyn Fn(&Fatal) + Send + Sync>,
    /// Is told of each lock once it is in force, and of each unlock.
    pub on_lock: OnLock,
    /// With this, the host's commands reach the VM, and list it so.
    pub listed_as: Option<(Kind, String)>,
}

impl Default for Host {
    /// The console on stdout, and fatal errors on stderr.
    fn default() -> Self {
        Self {
            console: Box::new(io::stdout()),
            on_fatal: memory_backend::Config::new(0).on_fatal,
            on_lock: Box::new(|_| Ok(())),
            listed_as: None,
        }
    }
}

/// A VM that is loaded and ready for its first instruction.
pub struct Vm {
    // Fields drop in this order. Requests that wait in `events` are refused before the API ends.
    vcpus: Vec<(Vcpu, VcpuFd)>,
    workers: Vec<Worker>,
    bus: Arc<Bus>,
    _handles: Arc<Handles>,
    ram: Ram,
    kvm: Arc<VmFd>,
    events: Receiver<Event>,
    _api: Option<Server>,
    _sockets: Vec<Arc<Socket>>,
    controller: Controller,
    msrs: Vec<u32>,
    sandbox: Sandbox,
    sizer: Option<Sizer>,
    power_on: Option<PowerOnState>,
}

/// Where a VM's memory and registers come from.
#[expect(clippy::large_enum_variant, reason = "there is one, for a moment")]
enum Origin<'state> {
    Boot(Plan),
    Snapshot {
        memory: Restore,
        size: usize,
        state: State<'state>,
        advance_clock: bool,
        is_paused: bool,
    },
}

impl Vm {
    /// Checks the settings, then the files, then the host; loads the guest; and starts the API.
    pub fn new(config: &VmConfig, host: Host) -> Result<Self, Error> {
        config.validate()?;
        let config = config.resolved();
        let plan = Plan::new(&config)?;
        Self::build(config, host, Origin::Boot(plan))
    }

    /// The same for a guest that goes on from a snapshot. `config` is [`SavedVm::config`], with
    /// this host's settings. Pages are read from the file as they are first used.
    pub fn restore(config: &VmConfig, host: Host, saved: SavedVm) -> Result<Self, Error> {
        let _keys = config.disk_keys.for_now();
        config.validate()?;
        if config.can_restart() {
            // Better now than at the restart.
            Plan::new(&config.resolved())?;
        }
        let shape = |config: &VmConfig| (config.memory, config.cpus, config.device_count());
        if !config.encryption {
            return Err(SnapshotError::NotEncrypted.into());
        } else if shape(config) != shape(&saved.config()) {
            return Err(SnapshotError::OtherMachine.into());
        }
        let origin = Origin::Snapshot {
            memory: saved.memory,
            size: saved.size,
            state: State::parse(&saved.state)?,
            advance_clock: saved.advance_clock,
            is_paused: !saved.resume,
        };
        Self::build(config.resolved(), host, origin)
    }

    fn build(mut config: VmConfig, host: Host, origin: Origin<'_>) -> Result<Self, Error> {
        memory_backend::host::reach_every_thread();
        let (size, is_paused, boot_timer) = match origin {
            Origin::Boot(_) => {
                let timer = config.boot_timer.then(BootTimer::start);
                (config.memory + config.mmds_room(), false, timer)
            }
            Origin::Snapshot {
                size, is_paused, ..
            } => (size, is_paused, None),
        };
        // Before any key is fetched, so that a lock of the host waits for this VM.
        let listed = host.listed_as.and_then(|(kind, name)| enrol(kind, &name));
        let keys = config.disk_keys.for_now();
        let mut devices = Devices::open_disks_and_ports(&config, is_paused)?;
        drop(keys);
        devices.check_keys(&config, matches!(origin, Origin::Snapshot { .. }))?;
        let api_socket = config.api_sock.as_deref().map(Socket::bind);
        let api_sockets = api_socket.transpose()?.into_iter().chain(listed);
        let api_sockets = Vec::from_iter(api_sockets.map(Arc::new));
        let vsock = (config.vsock.as_ref()).map(|it| Socket::bind_for("vsock", &it.uds_path));
        let vsock = vsock.transpose()?.map(Arc::new);
        let sockets: Vec<_> = api_sockets.iter().chain(&vsock).cloned().collect();
        let kvm = kvm::open()?;

        let (plan, restore, saved) = match origin {
            Origin::Boot(plan) => (Some(plan), None, None),
            Origin::Snapshot {
                memory,
                state,
                advance_clock,
                ..
            } => (None, Some(memory), Some((state, advance_clock))),
        };
        let to_remove: Vec<_> = sockets.iter().map(Arc::downgrade).collect();
        let key_sections = match config.bays > 0 || devices.need_room_for_keys(&config) {
            true => config.disks.len() + config.bays,
            false => 0,
        };
        let mut ram = Ram::new(&config, (size, key_sections), restore, move |fatal| {
            (to_remove.iter().filter_map(Weak::upgrade)).for_each(|socket| socket.unlink());
            (host.on_fatal)(fatal);
        })?;
        devices.open_the_rest(&config, vsock.as_deref(), &ram)?;
        // It is sealed now, and the controller must keep no plaintext of it.
        config.metadata = None;
        (ram.guest.memory()).set_kernel_code(std::mem::take(&mut config.kernel_code));
        let entry = plan
            .map(|plan| plan.load(&ram.guest, &config))
            .transpose()?;
        generation::renew(ram.guest.memory()).during("make the generation ID")?;

        let vm = Arc::new(create_vm(&kvm)?);
        ram.attach(&vm)?;
        let console = Console::new(host.console).during("set up the console")?;
        (console.with_interrupt(|event| vm.register_irqfd(event, layout::SERIAL_IRQ)))
            .during("attach the serial port")?;
        let keyboard = Keyboard::new().during("set up the keyboard")?;
        (vm.register_irqfd(&keyboard.interrupt, layout::KEYBOARD_IRQ))
            .during("attach the keyboard")?;
        let attached = (devices.attach(&vm, &ram.guest)).during("attach a virtio device")?;
        let bus = Arc::new(Bus {
            console,
            keyboard,
            boot_timer,
            panic: PanicWatch::default(),
            virtio: attached.transports,
            bays: Arc::new(Bays::new(&config, &vm, &ram)),
        });
        let mut saved_vcpus = saved.iter().flat_map(|(state, _)| &state.vcpus);
        if !scrubbed_deeply(|| saved_vcpus.any(SavedVcpu::needs_counters)) {
            vcpu::turn_off_counters(&vm).during("turn off the performance counters")?;
        }
        let vcpus = Vcpu::create_all(&kvm, &vm, &config, entry)?;
        let msrs = vcpu::msr_indices(&kvm).during("list KVM's MSRs")?;
        let fresh = || FreshVcpus::of(vcpus.iter().map(|(_, fd)| fd), &msrs);
        let power_on = PowerOnState::of(&config, &vm, fresh)?;
        if let Some((state, advance_clock)) = saved {
            let restore = || {
                vcpu::restore_all(&kvm, &state.vcpus, vcpus.iter().map(|(_, fd)| fd))?;
                state.restore_devices(&vm, &bus, advance_clock)?;
                generation::announce(&vm)
            };
            scrubbed_deeply(restore).during("restore the snapshot")?;
        }

        let (stopper, events) = Stopper::new();
        let handles = Arc::new(attached.handles);
        for (disk, handle) in config.disks.iter_mut().zip(&handles.drives) {
            disk.must_be_encrypted = handle.drive.is_encrypted();
        }
        let settings = LockSettings {
            recipients: config.recipients()?,
            ping_period: config.lock_unless_pinged,
            on_lock: Some(host.on_lock),
        };
        let machine = Machine {
            stopper: stopper.clone(),
            memory: (ram.encrypted.as_ref().map(Arc::downgrade)).unwrap_or_default(),
            devices: Arc::downgrade(&handles),
            bays: Arc::downgrade(&bus.bays),
            config: Arc::new(config.clone().into()),
        };
        let controller = Controller {
            stopper,
            memory: machine.memory.clone(),
            is_paused: Arc::new(is_paused.into()),
            config: machine.config.clone(),
            changing: Arc::default(),
            copied: Arc::default(),
            devices: machine.devices.clone(),
            bays: machine.bays.clone(),
            counters: attached.counters.into(),
            life: Lifecycle::new(Arc::new(machine), settings),
        };
        if config.encryption {
            controller.life.follow_host()?;
        }
        let api = (!api_sockets.is_empty()).then(|| {
            let routes = Arc::new(Api::of(controller.clone()));
            Server::serve_all(api_sockets.iter().map(Arc::as_ref), routes)
        });
        Ok(Self {
            vcpus,
            workers: attached.workers,
            bus,
            _handles: handles,
            kvm: vm,
            _api: api.transpose().during("start the API server")?,
            ram,
            _sockets: sockets,
            events,
            controller,
            msrs,
            power_on,
            sandbox: config.sandbox(),
            sizer: Sizer::new(&config),
        })
    }

    /// A handle that ends the VM.
    pub fn stopper(&self) -> Stopper {
        self.controller.stopper.clone()
    }

    /// A handle that pauses, saves, locks or wipes the VM.
    pub fn controller(&self) -> Controller {
        self.controller.clone()
    }

    /// A handle on the serial console.
    pub fn console(&self) -> Console {
        self.bus.console.clone()
    }

    /// The guest's RAM, unless encryption is off.
    pub fn encrypted_memory(&self) -> Option<&Arc<EncryptedMemory>> {
        self.ram.encrypted.as_ref()
    }

    /// Runs the guest to its end. By the time this returns, with an error or not, Clear and the
    /// keys have been wiped. Console output may still be on its way: see [`Console::drain`].
    pub fn run(mut self) -> Result<Exit, Error> {
        let (sandbox, stopper, cpus) = (self.sandbox, self.stopper(), self.vcpus.len());
        let mut running = Running {
            bus: &self.bus,
            ram: &self.ram,
            vcpus: RunningVcpus::default(),
            threads: Vec::new(),
        };
        let is_paused = self.controller.is_paused();
        if is_paused {
            (self.bus.virtio.iter()).for_each(|device| _ = device.pause(Instant::now()));
        }
        for (index, worker) in self.workers.drain(..).enumerate() {
            running
                .threads
                .push(wiring::start(worker, index, sandbox, &stopper)?);
        }
        if let Some(sizer) = self.sizer.take() {
            let memory = self.controller.memory.clone();
            let initrd = self.controller.config.lock().initrd.clone();
            let initrd = initrd.filter(|_| self.ram.guest.memory().has_public_pages());
            stopper.spawn("sizer".into(), move || {
                // Here, so that the guest does not wait for it.
                let files = initrd.as_deref().map(public_files);
                if let Some((files, memory)) = files.zip(memory.upgrade()) {
                    memory.set_public_files(files);
                }
                sizer.run(&memory);
                Ok(None)
            })?;
        }
        for mut vcpu in self.vcpus.drain(..) {
            vcpu.1.set_kvm_immediate_exit(is_paused.into());
            (running.vcpus).start(vcpu, Arc::clone(&self.bus), sandbox, &stopper)?;
        }
        let supervisor = Supervisor {
            events: &self.events,
            controller: &self.controller,
            bus: &self.bus,
            kvm: (&self.kvm, &self.msrs),
            cpus,
            ram: &self.ram,
            power_on: self.power_on.as_ref(),
            life: Default::default(),
        };
        let dead_man = self.controller.life.watch_for_pings();
        let dead_man = dead_man.during("start a thread")?;
        let outcome = supervisor.watch(&mut running.vcpus);
        drop((dead_man, running));
        // However the VM has ended, that is no success while a thread holds a key.
        let wiped = self.ram.encrypted.as_ref().map(|it| it.wipe());
        let wiped = wiped.unwrap_or(Ok(())).map_err(io::Error::other);
        outcome.and_then(|exit| wiped.during("wipe everything").map(|()| exit))
    }
}

/// The guest's threads. Dropping it ends them, and wipes without waiting for any.
struct Running<'vm> {
    bus: &'vm Bus,
    ram: &'vm Ram,
    vcpus: RunningVcpus,
    threads: Vec<JoinHandle<()>>,
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.vcpus.stop();
        self.bus
            .transports()
            .iter()
            .for_each(|device| device.stop());
        self.ram.abandon();
        let mut paused = self.vcpus.pause();
        if let Err(error) = scrubbed_deeply(|| paused.take_state(&mut io::sink())) {
            tracing::warn!("cannot overwrite KVM's copy of the registers: {error}");
        }
        drop(paused);
        self.bus.console.unplug();

        self.threads.extend(self.vcpus.take_threads());
        self.threads.extend(self.bus.bays.take_threads());
        let start = Instant::now();
        while !self.threads.iter().all(JoinHandle::is_finished) && start.elapsed() < STRAGGLERS {
            thread::sleep(Duration::from_millis(1));
        }
    }
}

fn create_vm(kvm: &Kvm) -> Result<VmFd, Error> {
    let vm = loop {
        match kvm.create_vm() {
            Err(error) if error.errno() == libc::EINTR => {}
            result => break result.during("create a KVM VM")?,
        }
    };
    let timer = kvm_pit_config {
        flags: KVM_PIT_SPEAKER_DUMMY,
        ..Default::default()
    };
    vm.set_tss_address(layout::KVM_TSS)
        .and_then(|()| vm.create_irq_chip())
        .and_then(|()| vm.create_pit2(timer))
        .during("create the interrupt controllers and the timer")?;
    Ok(vm)
}
