//! Builds a VM from its parts, runs it, and takes it down in the one safe order.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::thread::JoinHandle;

use control::{Server, Socket};
use kvm_bindings::{KVM_PIT_SPEAKER_DUMMY, kvm_pit_config};
use kvm_ioctls::{Kvm, VmFd};
use memory_backend::{EncryptedMemory, Fatal};
use virtio_devices::Worker;

use crate::boot::Plan;
use crate::bus::Bus;
use crate::error::During;
use crate::exit::Outcome;
use crate::ram::Ram;
use crate::vcpu::{RunningVcpus, Vcpu};
use crate::{Console, Error, Exit, Stopper, VmConfig, acpi, devices, kvm, layout};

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
    // Fields drop in this order. KVM must be closed while the pager in `ram` still answers.
    vcpus: Vec<Vcpu>,
    workers: Vec<Worker>,
    bus: Arc<Bus>,
    _kvm: Arc<VmFd>,
    ram: Ram,
    _api: Option<Server>,
    _socket: Option<Arc<Socket>>,
    stopper: Stopper,
    outcomes: Receiver<Outcome>,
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
        let api = socket
            .as_deref()
            .map(|socket| Server::start(socket, ram.encrypted.clone()));

        let (stopper, outcomes) = Stopper::new();
        Ok(Self {
            vcpus,
            workers,
            bus: Arc::new(Bus { console, virtio }),
            _kvm: vm,
            _api: api.transpose().during("start the API server")?,
            ram,
            _socket: socket,
            stopper,
            outcomes,
        })
    }

    /// A handle that ends the VM.
    pub fn stopper(&self) -> Stopper {
        self.stopper.clone()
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
        // Locals drop in reverse: the vCPUs stop, then the devices, then `self`.
        let mut devices = RunningDevices {
            bus: &self.bus,
            threads: Vec::new(),
        };
        for (index, worker) in self.workers.drain(..).enumerate() {
            let body = move || worker.run().during("wait for I/O").map(|()| None);
            devices
                .threads
                .push(self.stopper.spawn(format!("virtio{index}"), body)?);
        }
        let _vcpus = RunningVcpus::start(self.vcpus.drain(..), &self.bus, &self.stopper)?;
        self.outcomes.recv().expect("`self` holds a sender")
    }
}

/// Dropping it stops the devices' threads.
struct RunningDevices<'bus> {
    bus: &'bus Bus,
    threads: Vec<JoinHandle<()>>,
}

impl Drop for RunningDevices<'_> {
    fn drop(&mut self) {
        self.bus.virtio.iter().for_each(|device| device.stop());
        // The threads catch their own panics.
        self.threads
            .drain(..)
            .for_each(|thread| drop(thread.join()));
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
