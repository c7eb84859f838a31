//! VMs, the signer and the library with their root in the CPU.
#![allow(unsafe_code)]

use std::fs;
use std::process::Command;

use control::Client;
use integration::signer::{Keyring, P256, key_uri};
use integration::{Guest, built, cryptvmm, sh, stdout_of};
use memory_backend::KeyRoot;
use memory_backend::{Config, EncryptedMemory, Memory, host};

use super::outside::{in_watched_lab, registers, words_in_ram};
use super::{DEVICE, open_device};
use crate::snapshots::{assert_intact, files, filled, loader, save};

// Writes its debug registers, and then takes one single step. It prints `r` if it read back what it
// wrote, `s` for each debug exception that says it is of a step, and `.` before it powers off.
std::arch::global_asm!(
    r#"
    .pushsection .rodata.stepping_guest, "a"
    .global stepping_guest
stepping_guest:
    mov esp, 0x180000
    mov dx, 0x3F8
    mov ebx, 0x1234
    mov dr0, rbx
    mov dr3, rbx
    mov eax, 0x401
    mov dr7, rax
    mov rax, dr3
    sub eax, 0x1234 - 0x72
    out dx, al

    // The gate for vector 1, in a table just above the stack.
    lea rax, [rip + 2f]
    mov [rsp + 16], ax
    mov [rsp + 18], cs
    mov word ptr [rsp + 20], 0x8E00
    shr eax, 16
    mov [rsp + 22], ax
    mov word ptr [rsp + 32], 31
    mov [rsp + 34], rsp
    lidt [rsp + 32]
    push 0x102
    popfq
    nop
    mov al, 0x2E
    out dx, al
    mov dx, 0x600
    mov al, 0x34
    out dx, al

2:  btr qword ptr [rsp + 16], 8
    mov rax, dr6
    bt eax, 14
    mov al, 0x72
    adc al, 0
    out dx, al
    iretq
    .org stepping_guest + 256
    .popsection
    "#
);

// SAFETY: the assembly above defines it, read-only and of this size.
unsafe extern "C" {
    #[link_name = "stepping_guest"]
    safe static STEPPING_GUEST: [u8; 256];
}

fn status_of(vm: &Guest) -> String {
    stdout_of(cryptvmm(&["ctl", "status", "--api-sock"]).arg(vm.socket()))
}

/// Writes that guest, and returns the arguments that run it.
pub fn stepping_guest() -> [&'static str; 3] {
    fs::write("stepping", images::elf_kernel(&STEPPING_GUEST)).unwrap();
    ["run", "--kernel=stepping", "--memory=8M"]
}

fn our_guests_leave_the_master_alone_whatever_their_own_root() {
    for flag in ["--key-root=cpu", "--encryption=off"] {
        assert_eq!(stdout_of(cryptvmm(&stepping_guest()).arg(flag)), "rs.");
        assert_eq!(registers(), "A");
    }
}

fn it_is_the_default_and_keeps_no_key_through_a_lock_a_rekey_and_a_snapshot() {
    let mut vm = filled(&["--clear-pages=256"]);
    let (api, status) = (vm.api(), vm.status());
    assert!(status.key_root == KeyRoot::Cpu && status.crypt >= 2048 - 256);
    assert_eq!((status.warm_keys, status.exposed), (0, 0));
    assert!(status_of(&vm).contains("pages of plaintext, 0 under warm keys"));

    api.lock().unwrap();
    assert!(status_of(&vm).contains("would now give no page and no key"));
    stdout_of(cryptvmm(&["ctl", "unlock", "--identity=identity", "--api-sock"]).arg(vm.socket()));
    api.rekey().unwrap();
    assert_intact(&mut vm);

    save(&vm, "/run/");
    let mut clone = loader(&["--clear-pages=256", "--key-root=cpu", "--warm-keys=2"]);
    clone.ask("PUT /snapshot/load", files("/run/"));
    clone.ask("PATCH /vm", serde_json::json!({"state": "Resumed"}));
    assert_intact(&mut clone);
    assert!(clone.status().key_root == KeyRoot::Cpu && clone.status().warm_keys <= 2);
    assert_eq!(words_in_ram(), 0);
}

fn status_and_doctor_say_when_the_host_is_a_vm() {
    let vm = filled(&[]);
    let socket = vm.socket();
    let (binary, socket) = (built().binary.display(), socket.display());
    let both = format!("{binary} doctor; {binary} ctl status --api-sock {socket}");
    let warnings = |script: &str| sh(script).matches("as the outer host's memory").count();
    assert_eq!(warnings(&both), 2);
    sh("sed 's/ hypervisor//' /proc/cpuinfo >/run/cpuinfo");
    let on_hardware =
        format!("unshare -m sh -ec 'mount --bind /run/cpuinfo /proc/cpuinfo; {both}'");
    assert_eq!(warnings(&on_hardware), 0);
}

fn memories_share_one_descriptor_and_close_it() {
    let descriptors = || {
        let all = fs::read_dir("/proc/self/fd").unwrap().flatten();
        let files = all.filter_map(|entry| fs::read_link(entry.path()).ok());
        files.filter(|file| file.ends_with(DEVICE)).count()
    };
    let memories = [(); 2].map(|()| EncryptedMemory::new(Config::new(1 << 20)).unwrap());
    assert_eq!(descriptors(), 1);
    drop(memories);
    assert_eq!(descriptors(), 0);
}

fn a_lost_master_ends_the_vm_with_a_message() {
    super::kvm::Vendor::loaded().disguise();
    let mut vm = filled(&["--clear-pages=256"]);
    stdout_of(Command::new("./key_user").arg("guest"));
    vm.send("c");
    assert_eq!(vm.wait(), Some(1));
    assert!(vm.messages.text().contains("CPU root no longer gives keys"));
    assert!(!vm.console.text().contains('!'), "it read wrong data");
}

fn a_handed_in_descriptor_serves_old_memories_and_new() {
    let new = || EncryptedMemory::new(Config::new(1 << 20)).unwrap();
    let (old, mut read) = (new(), [0; 4]);
    old.write(0, b"kept").unwrap();
    host::use_key_device(open_device().into());
    fs::remove_file(DEVICE).unwrap();
    old.read(0, &mut read).unwrap();
    assert_eq!(&read, b"kept");
    drop(old);
    assert_eq!(new().protection().key_root, KeyRoot::Cpu);
}

#[test]
#[ignore = "test-full"]
fn vms_and_the_library_use_it_and_fail_closed() {
    in_watched_lab(
        |_| {},
        || {
            assert_eq!(registers(), "A");
            our_guests_leave_the_master_alone_whatever_their_own_root();
            it_is_the_default_and_keeps_no_key_through_a_lock_a_rekey_and_a_snapshot();
            status_and_doctor_say_when_the_host_is_a_vm();
            memories_share_one_descriptor_and_close_it();
            a_lost_master_ends_the_vm_with_a_message();
            a_handed_in_descriptor_serves_old_memories_and_new();
        },
    );
}

#[test]
#[ignore = "test-full"]
fn linux_boots_beside_a_signer_on_one_cpu() {
    in_watched_lab(
        |lab| lab.memory_mib = 1024,
        || {
            sh("mkdir /run/keys");
            let keyring = Keyring::new("/run/keys".as_ref());
            keyring.add("ec", P256);
            let _signer = keyring.serve(&["--key=ec.age", "--api-sock=api"]);
            let status = Client::new("/run/keys/api").status().unwrap();
            assert_eq!(status.key_root, KeyRoot::Cpu);

            // Linux clears the debug registers as it starts.
            let mut guest = Guest::linux(&["--clear-pages=8192"]).start().booted();
            assert_eq!(guest.shell("echo alive"), "alive");
            keyring.sh(&format!(
                "openssl dgst -engine pkcs11 -keyform engine -sign '{}' -out signature ec.pub
                 openssl dgst -verify ec.pub -signature signature ec.pub",
                key_uri("ec").trim_start_matches("engine:pkcs11:")
            ));
            assert_eq!((registers(), words_in_ram()), ("A".into(), 0));
        },
    );
}
