//! Searches the lab's physical RAM for the real secrets of a VM.
//!
//! The released binary has no hook that tells them, so the VM is built from the library. The
//! secrets leave the lab masked; only for the last image, the control, are they unmasked in it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use aho_corasick::AhoCorasick;
use control::Identity;
use integration::{Stream, eventually, observe_in_lab, role, stdout_of, tiny};
use memory_backend::hooks::mask;
use memory_backend::{EncryptedMemory, KeyRoot, Memory, Protection};
use ring::aead::{AES_256_GCM, LessSafeKey, UnboundKey};
use vmm::{Console, Controller, Host, Vm, VmConfig};

const LONG: Duration = Duration::from_secs(3600);
const WARM: usize = 4;

/// Each kind of secret, masked.
type Secrets = BTreeMap<String, Vec<Vec<u8>>>;

struct Running {
    memory: Arc<EncryptedMemory>,
    controller: Controller,
    console: (Console, Stream),
    identity: Identity,
    thread: JoinHandle<()>,
    secrets: Secrets,
}

impl Running {
    /// The tiny guest, with data in Crypt and a known value in a register.
    fn new(change: impl FnOnce(&mut Protection)) -> Self {
        std::fs::write("tiny", tiny::kernel()).unwrap();
        let ((identity, recipient), mut config) = (Identity::generate(), VmConfig::new("tiny"));
        (config.memory, config.clear_pages) = (32 << 20, Some(256.into()));
        config.lock_to = vec![recipient];
        change(&mut config.protection);
        let ((output, input), mut host) = (std::io::pipe().unwrap(), Host::default());
        host.console = Box::new(input);
        let vm = Vm::new(&config, host).unwrap();
        let mut running = Self {
            memory: vm.encrypted_memory().unwrap().clone(),
            controller: vm.controller(),
            console: (vm.console(), Stream::collect(output)),
            identity,
            thread: thread::spawn(move || assert_eq!(vm.run().unwrap(), vmm::Exit::Stopped)),
            secrets: Secrets::new(),
        };
        running.order("wcx");
        running
    }

    fn order(&mut self, commands: &str) {
        self.console.0.send(commands.as_bytes());
        self.console.1.until(commands);
    }

    /// Learns the secrets as they are now.
    fn learn(&mut self) {
        let secrets = self.memory.hook_secrets();
        self.secrets = Secrets::from([
            ("root".into(), vec![secrets.root]),
            ("root secret".into(), vec![secrets.root_secret]),
            ("salts".into(), secrets.salts),
            ("keys".into(), secrets.keys),
        ]);
        std::fs::write("secrets", serde_json::to_vec(&self.secrets).unwrap()).unwrap();
    }

    /// As a device would, which changes no key.
    fn use_every_key(&self) {
        for page in tiny::DATA.step_by(32) {
            self.memory.read(page * 4096, &mut [0]).unwrap();
        }
    }

    fn lock_and_unlock(&mut self) {
        self.controller.lifecycle().lock().unwrap();
        lab::request_image("locked").unwrap();
        let wrapped = self.controller.lifecycle().wrapped_key().unwrap();
        (self
            .controller
            .lifecycle()
            .unlock(&self.identity.unwrap(&wrapped).unwrap()))
        .unwrap();
        self.order("cy");
    }

    /// Wipes, and then makes the control by putting every secret in RAM as a careless program would.
    fn finish(mut self) {
        self.learn();
        self.controller.wipe();
        self.thread.join().unwrap();
        lab::request_image("wiped").unwrap();
        let plain: Vec<_> = self.secrets.values().flatten().map(|s| mask(s)).collect();
        let expand = |key: &Vec<u8>| UnboundKey::new(&AES_256_GCM, &mask(key)).unwrap();
        let expanded = self.secrets["keys"].iter().map(expand);
        let expanded: Vec<_> = expanded
            .map(|key| Box::new(LessSafeKey::new(key)))
            .collect();
        let held = std::hint::black_box((plain, expanded));
        lab::request_image("control").unwrap();
        std::hint::black_box(held);
    }
}

/// How many secrets of each kind an image has any 16 aligned bytes of.
#[derive(Debug, Default, PartialEq)]
struct Found {
    root: usize,
    /// The start of the prekey, or the secret for the TPM or the CPU.
    root_secret: usize,
    salts: usize,
    keys: usize,
    /// Keys of which a later round key is there.
    round_keys: usize,
    by_aeskeyfind: usize,
    registers: usize,
}

/// Searches each image of the calling test, and checks those that every VM has.
fn images(equip: impl FnOnce(&mut lab::Lab)) -> BTreeMap<String, Found> {
    let (mut images, mut keys) = (BTreeMap::new(), 0);
    let configure = |lab: &mut lab::Lab| {
        lab.memory_mib = 256;
        equip(lab);
    };
    observe_in_lab(configure, |label, ram, folder| {
        let secrets = std::fs::read(folder.join("secrets")).unwrap();
        let secrets: Secrets = serde_json::from_slice(&secrets).unwrap();
        keys = secrets["keys"].len();
        images.insert(label.to_owned(), search(ram, &secrets));
    });
    images.iter().for_each(|image| println!("{image:?}"));
    let everything = Found {
        root: 1,
        root_secret: 1,
        salts: keys,
        keys,
        round_keys: keys,
        // It misses a schedule that straddles two frames.
        by_aeskeyfind: images["control"].by_aeskeyfind.max(keys / 2),
        registers: 0,
    };
    assert!(keys >= 14);
    assert_eq!(images["control"], everything);
    assert_eq!(images["locked"], Found::default());
    assert_eq!(images["wiped"], Found::default());
    images
}

fn search(ram: &Path, secrets: &Secrets) -> Found {
    let image = std::fs::read(ram).unwrap();
    let count = |secrets: &[Vec<u8>]| {
        let parts = secrets.iter().flat_map(|secret| secret.chunks(16));
        let searcher = AhoCorasick::new(parts).unwrap();
        let owner = |part: aho_corasick::Match| part.pattern().as_usize() / (secrets[0].len() / 16);
        searcher
            .find_iter(&image)
            .map(owner)
            .collect::<BTreeSet<_>>()
            .len()
    };
    let of = |kind: &str| secrets[kind].iter().map(|s| mask(s)).collect::<Vec<_>>();
    let keys = of("keys");
    let later_rounds: Vec<_> = keys.iter().map(|key| schedule(key).split_off(32)).collect();
    let reported = stdout_of(Command::new("aeskeyfind").arg("-q").arg(ram));
    let is_reported = |key: &&Vec<u8>| reported.contains(&hex::encode(key));
    let register = [1, 2].map(|word| (tiny::IN_REGISTERS + word).to_le_bytes());
    Found {
        root: count(&of("root")),
        root_secret: count(&of("root secret")),
        salts: count(&of("salts")),
        keys: count(&keys),
        round_keys: count(&later_rounds),
        by_aeskeyfind: keys.iter().filter(is_reported).count(),
        registers: count(&[register.concat()]),
    }
}

/// The 15 round keys of AES-256 (FIPS 197, 5.2). The control shows that they are right.
fn schedule(key: &[u8]) -> Vec<u8> {
    let double = |byte: u8| byte << 1 ^ (0x1B * (byte >> 7));
    // The powers of 3 are all the non-zero elements of the field.
    let powers: Vec<u8> = std::iter::successors(Some(1), |&x| Some(x ^ double(x)))
        .take(255)
        .collect();
    let substitute = |byte: u8| {
        let logarithm = powers.iter().position(|&power| power == byte);
        let inverse = logarithm.map_or(0, |logarithm| powers[(255 - logarithm) % 255]);
        (0..5).fold(0x63, |sum, shift| sum ^ inverse.rotate_left(shift))
    };
    let mut bytes = key.to_vec();
    for at in (32..240).step_by(4) {
        let mut word: [u8; 4] = bytes[at - 4..].try_into().unwrap();
        if at % 16 == 0 {
            word = word.map(substitute);
        }
        if at % 32 == 0 {
            word.rotate_left(1);
            word[0] ^= 1 << (at / 32 - 1);
        }
        (0..4).for_each(|byte| bytes.push(bytes[at - 32 + byte] ^ word[byte]));
    }
    bytes
}

#[test]
#[ignore = "test-lab"]
fn with_the_root_in_memory_no_key_is_left_when_idle_locked_or_wiped() {
    if role().is_some() {
        let mut vm = Running::new(|p| {
            (p.key_root, p.drop_keys_after) = (KeyRoot::Memory, Duration::from_secs(1))
        });
        eventually("idleness", || {
            (vm.memory.stats().warm_keys == 0).then_some(())
        });
        vm.learn();
        lab::request_image("idle").unwrap();
        // The lock must meet warm keys, and they must be the known ones.
        vm.use_every_key();
        vm.lock_and_unlock();
        return vm.finish();
    }
    let idle = &images(|_| {})["idle"];
    assert_eq!(
        (idle.root, idle.keys, idle.round_keys, idle.by_aeskeyfind),
        (0, 0, 0, 0)
    );
    // What it takes to derive them is there, and so are the registers.
    assert!(idle.root_secret == 1 && idle.salts >= 14 && idle.registers == 1);
}

#[test]
#[ignore = "test-lab"]
fn with_a_tpm_a_running_vm_has_no_root_and_only_its_warm_keys() {
    if role().is_some() {
        let mut vm = Running::new(|p| {
            p.key_root = KeyRoot::Tpm("/dev/tpmrm0".into());
            (p.warm_keys, p.drop_keys_after) = (WARM.try_into().ok(), LONG);
        });
        vm.learn();
        vm.use_every_key();
        assert_eq!(vm.memory.stats().warm_keys, WARM);
        lab::request_image("running").unwrap();
        vm.lock_and_unlock();
        return vm.finish();
    }
    let running = &images(|lab| lab.tpm = true)["running"];
    assert_eq!((running.root, running.keys), (0, WARM));
    assert!(running.round_keys == 0 && running.by_aeskeyfind == 0 && running.registers == 1);
}

#[test]
#[ignore = "test-full"]
fn with_the_root_in_the_cpu_a_vm_has_no_key_just_after_it_has_used_them_all() {
    if role().is_some() {
        let mut vm = Running::new(|p| (p.key_root, p.drop_keys_after) = (KeyRoot::Cpu, LONG));
        vm.learn();
        vm.use_every_key();
        lab::request_image("running").unwrap();
        vm.lock_and_unlock();
        return vm.finish();
    }
    let running = &images(|lab| lab.key_module = true)["running"];
    assert_eq!(
        (running.keys, running.round_keys, running.by_aeskeyfind),
        (0, 0, 0)
    );
    assert!(running.root_secret == 1 && running.salts >= 14);
}
