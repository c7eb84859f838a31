//! Damage to the arena, or a dead pager, stops the VM with a message.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;

use integration::{Guest, built, in_lab, role, this_test, tiny};

/// The arena of a running VMM, reached as a DMA attacker would: behind its back.
pub struct Arena {
    memory: File,
    start: u64,
}

impl Arena {
    pub fn of(guest: &Guest) -> Self {
        let is_arena = |m: &crate::Mapping| m.flags.contains("hg") && m.flags.contains("dc");
        Self {
            memory: File::options()
                .read(true)
                .write(true)
                .open(guest.proc("mem"))
                .unwrap(),
            start: crate::mappings(guest)
                .into_iter()
                .find(is_arena)
                .unwrap()
                .start,
        }
    }

    fn get(&self, page: usize) -> [u8; 4096] {
        let mut bytes = [0; 4096];
        self.memory
            .read_exact_at(&mut bytes, self.start + page as u64 * 4096)
            .unwrap();
        assert_ne!(bytes, [0; 4096], "page {page} is not sealed");
        bytes
    }

    fn set(&self, page: usize, bytes: [u8; 4096]) {
        self.memory
            .write_all_at(&bytes, self.start + page as u64 * 4096)
            .unwrap();
    }

    pub fn flip_a_bit(&self) {
        let mut bytes = self.get(VICTIM);
        bytes[100] ^= 1;
        self.set(VICTIM, bytes);
    }
}

const VICTIM: usize = tiny::DATA.start + 1000;

#[test]
#[ignore = "test-lab"]
fn a_flipped_bit_swapped_pages_or_a_replayed_page_stops_the_vm() {
    in_lab(|| {
        for damage in ["none", "flip", "swap", "replay"] {
            let mut guest = Guest::tiny(&["--clear-pages=128"]).start();
            guest.order('w');
            let arena = Arena::of(&guest);
            let old = arena.get(VICTIM);
            guest.order('w');
            let (current, neighbour) = (arena.get(VICTIM), arena.get(VICTIM + 1));
            match damage {
                "none" => arena.set(VICTIM, current),
                "flip" => arena.flip_a_bit(),
                "replay" => arena.set(VICTIM, old),
                _ => {
                    arena.set(VICTIM, neighbour);
                    arena.set(VICTIM + 1, current);
                }
            }
            guest.send("cp");
            let outcome = (guest.wait(), guest.console.text());
            if damage == "none" {
                assert_eq!(outcome, (Some(0), ">wwc".into()));
            } else {
                assert_eq!(outcome, (Some(1), ">ww".into()), "{damage}");
                // A swap damages two pages, and the pager may read either ahead of the other.
                let mut damaged = VICTIM..=VICTIM + usize::from(damage == "swap");
                let message = |page| format!("error: page {page:#x} failed authentication");
                let said = guest.messages.text();
                assert!(damaged.any(|it| said.contains(&message(it))), "{damage}");
            }
            assert!(!guest.socket().exists());
        }
    });
}

/// The released binary has no hook for this, so the VM is built from the library.
#[test]
#[ignore = "test-lab"]
fn a_panic_in_the_pager_stops_the_vm() {
    if role().as_deref() == Some("vmm") {
        std::fs::write("tiny", tiny::kernel()).unwrap();
        let vm = vmm::Vm::new(&vmm::VmConfig::new("tiny"), vmm::Host::default()).unwrap();
        let (console, memory) = (vm.console(), vm.encrypted_memory().unwrap().clone());
        std::thread::spawn(move || {
            console.send(b"w");
            integration::eventually("the guest to run", || {
                (memory.stats().evictions > 0).then_some(())
            });
            memory.hook_panic_on_fault();
            console.send(b"cp");
        });
        panic!("the VM went on: {:?}", vm.run());
    }
    in_lab(|| {
        let command = this_test();
        let mut vmm = Command::new(&command[0]);
        let output = vmm
            .args(&command[1..])
            .envs(built().environment("vmm"))
            .output()
            .unwrap();
        let [console, messages] =
            [&output.stdout, &output.stderr].map(|o| String::from_utf8_lossy(o));
        assert_eq!(output.status.code(), Some(1), "{messages}");
        assert!(messages.contains("error: the pager panicked"), "{messages}");
        assert!(console.contains('>') && !console.contains('!'), "{console}");
    });
}

#[test]
#[ignore = "test-lab"]
fn a_wipe_that_misses_a_thread_on_a_tpm_fails_and_nothing_reports_success() {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

    use integration::signer::{Keyring, P256};

    const LEFT: &str = "may have a key on its stack";
    /// Returns the flags for a TPM, and what makes a rekey hang on it and then wipes.
    fn deaf_tpm(socket: &str) -> ([String; 3], impl FnOnce(control::Client) + use<>) {
        let (tpm, is_deaf) = (
            lab::Swtpm::start().unwrap(),
            Arc::new(AtomicBool::new(false)),
        );
        let unanswered = integration::relay_to_tpm(socket.as_ref(), &tpm, Arc::clone(&is_deaf));
        let flags = [
            "--key-root=tpm",
            &format!("--tpm={socket}"),
            "--drop-keys-after=1h",
        ];
        (flags.map(String::from), move |api| {
            is_deaf.store(true, SeqCst);
            let rekeyer = api.clone();
            std::thread::spawn(move || rekeyer.rekey());
            // It stays open, and so unanswered, until the test ends.
            std::mem::forget(unanswered.recv().unwrap());
            assert!(api.wipe().unwrap_err().to_string().contains(LEFT));
            drop(tpm);
        })
    }
    integration::in_lab(|| {
        let (flags, hang_and_wipe) = deaf_tpm("/run/vm-tpm");
        let mut guest = integration::Guest::tiny(&flags.each_ref().map(String::as_str)).start();
        guest.order('w');
        guest.api().seal().unwrap();
        hang_and_wipe(control::Client::new(guest.socket()));
        assert_eq!(guest.wait(), Some(1));
        guest.messages.until(LEFT);
        assert!(!guest.messages.text().contains("were wiped"));

        std::fs::create_dir("/run/keys").unwrap();
        let keyring = Keyring::new("/run/keys".as_ref());
        keyring.add("ec", P256);
        let ([root, tpm, drop_after], hang_and_wipe) = deaf_tpm("/run/signer-tpm");
        let mut signer =
            keyring.serve(&["--key=ec.age", "--api-sock=api", &root, &tpm, &drop_after]);
        hang_and_wipe(control::Client::new("/run/keys/api"));
        assert_eq!(signer.child.wait().unwrap().code(), Some(1));
        signer.messages.until(LEFT);
        assert!(!signer.messages.text().contains("were wiped"));
    });
}
