//! Snapshots of the tiny guest. One of Linux is in `go_sdk`.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};

use aho_corasick::AhoCorasick;
use control::Identity;
use integration::{Guest, Launch, PATIENCE, Thread, cryptvmm, eventually, in_lab, sh, tiny};
use memory_backend::{Config, EncryptedMemory, Memory, PAGE_SIZE, Snapshot};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::firecracker::{PAUSE, RESUME, with};

/// Writes the file `identity`, and returns its recipient.
pub fn make_identity() -> String {
    sh("rm -f identity; age-keygen -o identity; age-keygen -y identity")
        .trim()
        .into()
}

pub fn files(prefix: &str) -> Value {
    json!({"snapshot_path": format!("{prefix}state"), "mem_file_path": format!("{prefix}memory")})
}

pub fn save(vm: &Guest, prefix: &str) {
    vm.ask("PATCH /vm", PAUSE);
    vm.ask("PUT /snapshot/create", files(prefix));
}

/// All that a snapshot holds, decrypted with the file `identity`: the state, and the memory.
pub fn decrypted(path: &str) -> (Vec<u8>, EncryptedMemory) {
    let identity = Identity::parse(&fs::read("identity").unwrap(), || unreachable!()).unwrap();
    let snapshot = Snapshot::open(fs::File::open(path).unwrap()).unwrap();
    let key = identity.unwrap(str::from_utf8(snapshot.wrapped_key()).unwrap());
    let mut config = Config::new(snapshot.size());
    let (restore, state) = snapshot.unseal(&key.unwrap()).unwrap();
    config.restore = Some(restore);
    (state.to_vec(), EncryptedMemory::new(config).unwrap())
}

pub fn loader(arguments: &[&str]) -> Guest {
    let mut launch = Guest::firecracker(arguments);
    launch.command.env("CRYPTVMM_IDENTITY", "identity");
    launch.start().serving()
}

/// Checks the pages and the register. The guest prints `!` for each that is wrong.
pub fn assert_intact(vm: &mut Guest) {
    vm.send("cy");
    assert_eq!(vm.console.until("y"), "c");
}

/// A guest with data in its pages and a register.
pub fn filled(arguments: &[&str]) -> Guest {
    let lock_to = format!("--lock-to={}", make_identity());
    let mut vm = Guest::tiny(&[&[&*lock_to, "--memory=25M"], arguments].concat()).start();
    "wx".chars().for_each(|command| vm.order(command));
    vm
}

#[test]
#[ignore = "test-lab"]
fn a_guest_is_restored_twice_intact_from_files_that_hold_none_of_its_data() {
    in_lab(|| {
        let mut original = filled(&["--cpus=2"]);
        original.refuses("PUT /snapshot/create", files("/run/"), "paused VM");
        save(&original, "/run/");
        original.ask("PATCH /vm", RESUME);
        assert_intact(&mut original);

        let words = [tiny::PATTERN, tiny::IN_REGISTERS + 2].map(u64::to_le_bytes);
        let searcher = AhoCorasick::new(words).unwrap();
        let count = |bytes: &[u8]| searcher.find_iter(bytes).count();
        let saved = ["/run/state", "/run/memory"].map(|path| fs::read(path).unwrap());
        assert_eq!(saved.each_ref().map(|bytes| count(bytes)), [0, 0]);
        let ((state, memory), mut page) = (decrypted("/run/memory"), [0; PAGE_SIZE]);
        memory
            .read((tiny::DATA.end - 1) * PAGE_SIZE, &mut page)
            .unwrap();
        assert_eq!((count(&state), count(&page)), (2, 512), "the control");

        let lock_to = format!("--lock-to={}", sh("age-keygen -y identity").trim());
        let mut clones = [(); 2].map(|()| loader(&["--clear-pages=300", &lock_to]));
        for (clone, name) in clones.iter_mut().zip(["/run/a-", "/run/b-"]) {
            clone.ask("PUT /snapshot/load", files("/run/"));
            assert_eq!(clone.get("/")["state"], "Paused");
            assert!(clone.status().resident < 16, "the restore is lazy");
            clone.refuses("PUT /snapshot/load", files("/run/"), "after starting");
            clone.ask("PUT /snapshot/create", files(name));
            clone.ask("PATCH /vm", RESUME);
            assert_intact(clone);
            clone.order('w');
            assert!(clone.status().peak <= 300);
        }
        assert!(saved[1] == fs::read("/run/memory").unwrap());
        let generations = ["/run/memory", "/run/a-memory", "/run/b-memory"].map(|path| {
            let mut id = [0; 16];
            decrypted(path)
                .1
                .read(0xD_F000, &mut id)
                .map(|()| id)
                .unwrap()
        });
        let [first, a, b] = generations;
        assert!(first != a && first != b && a != b, "VMGenID");

        // Over the very file that both still read from, and in the middle of an `out`.
        let [mut clone, mut other] = clones;
        clone.send("f");
        clone.console.until(".");
        save(&clone, "/run/");
        assert_intact(&mut other);
        let mut third = loader(&[]);
        let backend = json!({"backend_type": "File", "backend_path": "/run/memory"});
        third.ask(
            "PUT /snapshot/load",
            json!({"snapshot_path": "/run/state", "mem_backend": backend, "resume_vm": true}),
        );
        clone.signal(Signal::SIGTERM);
        clone.wait();
        third.send("k");
        third.console.until("k");
        assert_eq!(
            (clone.console.text() + &third.console.text())
                .matches('.')
                .count(),
            5000
        );
        assert_intact(&mut third);
        the_tsc_goes_on_from_where_it_was(&lock_to);
    });
}

fn the_tsc_goes_on_from_where_it_was(lock_to: &str) {
    // It sets its TSC to 2^50, and then prints bits 48 to 55 of it as a digit, again and again.
    let code: [&[u8]; 5] = [
        // mov ecx, 0x10; xor eax, eax; mov edx, 1 << 18; wrmsr
        &[
            0xB9, 0x10, 0, 0, 0, 0x31, 0xC0, 0xBA, 0, 0, 4, 0, 0x0F, 0x30,
        ],
        // rdtsc; shr edx, 16; lea eax, [rdx + '0']
        &[0x0F, 0x31, 0xC1, 0xEA, 16, 0x8D, 0x42, b'0'],
        // mov dx, 0x3F8; out dx, al
        &[0x66, 0xBA, 0xF8, 0x03, 0xEE],
        // mov ecx, 1 << 20; loop $
        &[0xB9, 0, 0, 0x10, 0, 0xE2, 0xFE],
        // jmp to the rdtsc
        &[0xEB, 0xEA],
    ];
    fs::write("clock", images::elf_kernel(&code.concat())).unwrap();
    let run = ["run", "--kernel=clock", "--memory=4M", "--cpus=2", lock_to];
    let mut vm = Launch::new(cryptvmm(&run)).start();
    vm.console.until("4");
    save(&vm, "/run/");
    let clone = loader(&[]);
    clone.ask(
        "PUT /snapshot/load",
        with(files("/run/"), "resume_vm", true),
    );
    let digits = eventually("three readings", || {
        Some(clone.console.text()).filter(|it| it.len() > 2)
    });
    assert!(digits.starts_with("444"), "{digits}");
}

#[test]
#[ignore = "test-lab"]
fn what_cannot_be_saved_or_loaded_is_refused_and_a_crash_loses_no_snapshot() {
    in_lab(|| {
        for (flags, named) in [
            (&[][..], "--lock-to"),
            (&["--encryption=off"], "never plaintext"),
        ] {
            let vm = Guest::tiny(flags).start().serving();
            vm.ask("PATCH /vm", PAUSE);
            vm.refuses("PUT /snapshot/create", files("/run/"), named);
        }
        assert_eq!(
            sh("ls -A /run | grep -c -e state -e memory -e saving || true"),
            "0\n"
        );

        let mut vm = filled(&[]);
        save(&vm, "/run/");
        sh("cp /run/memory /run/good");
        sh("mkdir /run/small; mount -t tmpfs -o size=1M tmpfs /run/small");
        vm.refuses(
            "PUT /snapshot/create",
            files("/run/small/"),
            "No space left",
        );
        assert_eq!(sh("ls -A /run/small"), "");
        kill_while_saving(&mut vm);
        sh("cmp /run/good /run/memory");

        let load = "PUT /snapshot/load";
        Guest::firecracker(&[])
            .start()
            .serving()
            .refuses(load, files("/run/"), "--identity");
        loader(&["--encryption=off"]).refuses(load, files("/run/"), "never plaintext");
        sh("age-keygen -o other");
        loader(&["--identity=other"]).refuses(load, files("/run/"), "not the identity of");

        let mut vm = loader(&[]);
        let len = fs::metadata("/run/memory").unwrap().len();
        for (cut_to, flip_at, named) in [
            (0, None, "/run/bad-memory"),
            (len - 1, None, "cut short"),
            (len, Some(1), "not the memory file"),
            (len, Some(17), "format version 257"),
            (len, Some(100), "is damaged"),
            (len, Some(2000), "state is damaged"),
        ] {
            damage(cut_to, flip_at);
            vm.refuses(load, files("/run/bad-"), named);
        }
        for (text, named) in [
            ("cryptvmm snapshot, version 2\n", "version 2"),
            ("cryptvmm", "cut short"),
        ] {
            fs::write("/run/bad-state", text).unwrap();
            vm.refuses(load, files("/run/bad-"), named);
        }

        // The pages are at the end, in order.
        damage(
            len,
            Some(len - (25 << 20) + (tiny::DATA.end * PAGE_SIZE) as u64 - 1),
        );
        vm.ask(load, files("/run/bad-"));
        vm.ask("PATCH /vm", RESUME);
        vm.order('y');
        vm.send("c");
        assert_eq!((vm.wait(), &*vm.console.text()), (Some(1), "y"));
        assert!(vm.messages.text().contains("error: page"));
        assert!(!vm.socket().exists());
    });
}

/// Copies the snapshot, with its memory file cut to `len` and perhaps one bit flipped.
fn damage(len: u64, flip_at: Option<u64>) {
    sh("cp /run/state /run/bad-state; cp /run/memory /run/bad-memory");
    let file = fs::File::options()
        .read(true)
        .write(true)
        .open("/run/bad-memory")
        .unwrap();
    file.set_len(len).unwrap();
    if let Some(at) = flip_at {
        let mut byte = [0];
        file.read_exact_at(&mut byte, at).unwrap();
        file.write_all_at(&[byte[0] ^ 1], at).unwrap();
    }
}

/// Kills the VMM once a new memory file has some of its pages.
fn kill_while_saving(vm: &mut Guest) {
    let is_partial = |file: fs::DirEntry| {
        let is_draft = file.file_name().to_string_lossy().contains("saving");
        is_draft && file.metadata().is_ok_and(|it| it.blocks() > 16)
    };
    // Below this thread, which then sees each step of the save.
    for Thread { id, .. } in vm.threads() {
        sh(&format!("renice 19 {id} || test ! -e /proc/{id}"));
    }
    let (api, start) = (vm.api(), std::time::Instant::now());
    let saving = std::thread::spawn(move || {
        api.call("PUT", "/snapshot/create", &files("/run/").to_string())
    });
    while !fs::read_dir("/run").unwrap().flatten().any(is_partial) {
        assert!(!saving.is_finished() && start.elapsed() < PATIENCE);
    }
    vm.signal(Signal::SIGKILL);
    assert!(vm.wait().is_none() && saving.join().unwrap().is_err());
}
