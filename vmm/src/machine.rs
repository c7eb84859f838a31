//! Builds a VM from its parts, runs it, and takes it down in the one safe order.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use control::{Recipients, Server, Socket};
use kvm_bindings::{KVM_PIT_SPEAKER_DUMMY, kvm_pit_config};
use kvm_ioctls::{Kvm, VcpuFd, VmFd};
use memory_backend::{EncryptedMemory, Fatal, scrubbed_deeply};
use virtio_devices::Worker;

use crate::boot::Plan;
use crate::bus::Bus;
use crate::error::During;
use crate::exit::Event;
use crate::ram::Ram;
use crate::sandbox::{Role, Sandbox};
use crate::sizer::Sizer;
use crate::supervisor::Supervisor;
use crate::vcpu::{RunningVcpus, Vcpu};
use crate::{Console, Controller, Error, Exit, Stopper, VmConfig, acpi, devices, kvm, layout};

/// How long the end waits for threads, before it leaves behind those that are stuck on a disk.
const STRAGGLERS: Duration = Duration::from_secs(2);

/// What a VM needs from the program that hosts it.
#[non_exhaustive]
pub struct Host {
    /// Where the guest's serial output goes.
    pub console: Box<dyn Write + Send>,
    /// Reports a failure of the encrypted memory, after the wipe. The process then exits with 1.
    pub on_fatal: Box<dyn Fn(&Fatal) + Send + Sync>,
}

impl Default for Host {
    /// The console on stdout, and fatal errors on stderr.
    fn default() -> Self {
        Self {
            console: Box::new(io::stdout()),
            on_fatal: memory_backend::Config::new(0).on_fatal,
        }
    }
}

/// A VM that is loaded and ready for its first instruction.
pub struct Vm {
    // Fields drop in this order. Requests that wait in `events` are refused before the API ends.
    vcpus: Vec<(Vcpu, VcpuFd)>,
    workers: Vec<Worker>,
    bus: Arc<Bus>,
    ram: Ram,
    _kvm: Arc<VmFd>,
    events: Receiver<Event>,
    _api: Option<Server>,
    _socket: Option<Arc<Socket>>,
    controller: Controller,
    recipients: Option<Recipients>,
    ping_period: Option<Duration>,
    sandbox: Sandbox,
    sizer: Option<Sizer>,
}

impl Vm {
    /// Checks the settings, then the files, then the host; loads the guest; and starts the API.
    pub fn new(config: &VmConfig, host: Host) -> Result<Self, Error> {
        config.validate()?;
        let plan = Plan::new(config)?;
        let mut devices = devices::open_disks(config)?;
        let socket = config
            .api_sock
            .as_deref()
            .map(Socket::bind)
            .transpose()?
            .map(Arc::new);
        let kvm = kvm::open()?;

        let socket_to_remove = socket.as_ref().map(Arc::downgrade).unwrap_or_default();
        let ram = Ram::new(config, move |fatal| {
            if let Some(socket) = socket_to_remove.upgrade() {
                socket.unlink();
            }
            (host.on_fatal)(fatal);
        })?;
        devices.extend(devices::open_taps(config)?);
        let entry = plan.load(&ram.guest, &acpi::tables(config.cpus, devices.len()))?;

        let vm = Arc::new(create_vm(&kvm)?);
        #[allow(unsafe_code)]
        // SAFETY: vCPUs run only inside `run`, which stops them before `self.ram` is dropped.
        unsafe { ram.attach(&vm) }?;
        let console = Console::new(host.console).during("set up the console")?;
        (console.with_interrupt(|event| vm.register_irqfd(event, layout::SERIAL_IRQ)))
            .during("attach the serial port")?;
        let (virtio, workers) = devices::attach(devices, &vm, &ram.guest)?;
        let vcpus = Vcpu::create_all(&kvm, &vm, config.cpus, &entry)?;

        let (stopper, events) = Stopper::new();
        let recipients = config.recipients()?;
        let controller = Controller {
            stopper,
            memory: ram
                .encrypted
                .as_ref()
                .map(Arc::downgrade)
                .unwrap_or_default(),
            can_lock: recipients.is_some(),
            wrapped_key: Arc::default(),
        };
        let serve =
            |socket| Server::start(socket, ram.encrypted.clone(), Arc::new(controller.clone()));
        let api = socket.as_deref().map(serve);
        Ok(Self {
            vcpus,
            workers,
            bus: Arc::new(Bus { console, virtio }),
            _kvm: vm,
            _api: api.transpose().during("start the API server")?,
            ram,
            _socket: socket,
            events,
            controller,
            recipients,
            ping_period: config.lock_unless_pinged,
            sandbox: config.sandbox(),
            sizer: Sizer::new(config),
        })
    }

    /// A handle that ends the VM.
    pub fn stopper(&self) -> Stopper {
        self.controller.stopper.clone()
    }

    /// A handle that locks, unlocks or wipes the VM.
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
        for (index, worker) in self.workers.drain(..).enumerate() {
            let thread = stopper.spawn(format!("virtio{index}"), move || {
                sandbox.enter(Role::Device).during("confine a device")?;
                worker.run().during("wait for I/O").map(|()| None)
            });
            running.threads.push(thread?);
        }
        if let Some(sizer) = self.sizer.take() {
            let memory = self.controller.memory.clone();
            stopper.spawn("sizer".into(), move || {
                sizer.run(&memory);
                Ok(None)
            })?;
        }
        for vcpu in self.vcpus.drain(..) {
            (running.vcpus).start(vcpu, Arc::clone(&self.bus), sandbox, &stopper)?;
        }
        let supervisor = Supervisor {
            events: &self.events,
            controller: &self.controller,
            bus: &self.bus,
            cpus,
            locking: self.ram.encrypted.as_deref().zip(self.recipients.as_ref()),
            ping_period: self.ping_period,
        };
        supervisor.watch(&mut running.vcpus)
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
        self.bus.virtio.iter().for_each(|device| device.stop());
        self.ram.abandon();
        let mut paused = self.vcpus.pause();
        if let Err(error) = scrubbed_deeply(|| paused.take_state(&mut io::sink())) {
            tracing::warn!("cannot overwrite KVM's copy of the registers: {error}");
        }
        drop(paused);
        self.bus.console.unplug();

        self.threads.extend(self.vcpus.take_threads());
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
