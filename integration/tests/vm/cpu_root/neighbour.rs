//! A stock QEMU under KVM, whose guest never leaves its debug registers alone.
#![allow(unsafe_code)]

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use integration::signer::Daemon;
use integration::{PATIENCE, Stream, sh};

const FIRMWARE: &str = "/run/neighbour.bin";
const GDB: &str = "/run/neighbour.gdb";

// The last bytes of its firmware. It keeps comparing DR0 to DR3 with what it wrote last, at first
// zeros. For an `a` on the serial port it writes them anew, arms a breakpoint and a watchpoint, and
// writes to the watched byte. It answers any byte with `ok`, or `no` once anything has differed.
std::arch::global_asm!(
    r#"
    .pushsection .rodata.neighbour, "a"
    .global neighbour
    .code16
neighbour:
    mov $0x8000, %sp
    movl $0xF000FFE0, 4
    mov $0xFF, %al
    out %al, $0x21
    sti
    xor %esi, %esi
    xor %edi, %edi

2:  mov $16, %bp
3:  .irp n, 0, 1, 2, 3
    mov %dr\n, %eax
    xor %esi, %eax
    or %eax, %edi
    .endr
    // It leaves the guest, which makes KVM intercept the registers again.
    cpuid
    dec %bp
    jnz 3b
    mov $0x3FD, %dx
    in %dx, %al
    test $1, %al
    jz 2b

    mov $0x3F8, %dx
    in %dx, %al
    cmp $0x61, %al
    jne 5f
    add $0x100, %si
    .irp n, 0, 1, 2, 3
    mov %esi, %dr\n
    .endr
    mov $0x10040A, %ebx
    mov %ebx, %dr7
    incb (%si)
    mov %dr7, %eax
    xor %ebx, %eax
    or %eax, %edi
5:  test %edi, %edi
    mov $0x6B6F, %ax
    jz 4f
    mov $0x6F6E, %ax
4:  out %al, %dx
    mov %ah, %al
    out %al, %dx
    mov $10, %al
    out %al, %dx
    jmp 2b

    // The handler of debug exceptions, and the reset vector.
    .org neighbour + 0xE0
    iret
    .org neighbour + 0xF0
    jmp neighbour
    .org neighbour + 0x100
    .code64
    .popsection
    "#,
    options(att_syntax)
);

// SAFETY: the assembly above defines it, read-only and of this size.
unsafe extern "C" {
    #[link_name = "neighbour"]
    safe static CODE: [u8; 256];
}

pub struct Neighbour {
    pub qemu: Daemon,
    console: Stream,
}

impl Neighbour {
    /// Returns once the guest has answered.
    pub fn start() -> Self {
        fs::write(FIRMWARE, [&[0; 0xFF00][..], &CODE].concat()).unwrap();
        let mut qemu = Command::new("qemu-system-x86_64");
        qemu.args("-accel kvm -m 8 -nodefaults -display none -serial stdio".split(' '));
        let gdb = format!("unix:{GDB},server=on,wait=off");
        qemu.args(["-bios", FIRMWARE, "-gdb", &gdb]);
        let mut qemu = Daemon::start(qemu.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let console = Stream::collect(qemu.child.stdout.take().unwrap());
        let mut neighbour = Self { qemu, console };
        neighbour.check();
        neighbour
    }

    /// All that the guest has ever read must have been its own.
    pub fn check(&mut self) {
        self.ask(b"?");
    }

    /// Has it arm its breakpoints anew, and checks. Only for a guarded KVM: a guest that writes the
    /// real DR7 can crash the emulator of the AMD lab.
    pub fn arm(&mut self) {
        self.ask(b"a");
    }

    fn ask(&mut self, request: &[u8]) {
        let serial = self.qemu.child.stdin.as_mut().unwrap();
        serial.write_all(request).unwrap();
        assert_eq!(self.console.until("\n"), "ok");
    }

    pub fn move_to(&self, cpu: u8) {
        sh(&format!("taskset -apc {cpu} {}", self.qemu.child.id()));
    }
}

/// A client of QEMU's gdbstub.
pub struct Debugger(BufReader<UnixStream>);

impl Debugger {
    /// That stops the guest.
    pub fn attach() -> Self {
        let socket = UnixStream::connect(GDB).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut debugger = Self(BufReader::new(socket));
        debugger.expect("T02");
        debugger
    }

    pub fn ask(&mut self, request: &str, answer: &str) {
        self.send(request);
        self.expect(answer);
    }

    pub fn send(&mut self, request: &str) {
        let sum = request.bytes().fold(0, u8::wrapping_add);
        let packet = format!("${request}#{sum:02x}");
        self.0.get_mut().write_all(packet.as_bytes()).unwrap();
    }

    pub fn interrupt(&mut self) {
        self.0.get_mut().write_all(b"\x03").unwrap();
        self.expect("T02");
    }

    fn expect(&mut self, start: &str) {
        let mut packet = Vec::new();
        self.0.skip_until(b'$').unwrap();
        self.0.read_until(b'#', &mut packet).unwrap();
        let packet = String::from_utf8_lossy(&packet);
        assert!(packet.starts_with(start), "{packet}");
        self.0.get_mut().write_all(b"+").unwrap();
    }
}
