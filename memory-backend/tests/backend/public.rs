//! Public pages: they cost no room in Clear, and no write ever lands in one.

use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;

use memory_backend::{
    EncryptedMemory, KernelCode, LockKey, Memory, Origin, PAGE_SIZE, PublicFiles, Recency, Snapshot,
};

use crate::{WORDS, config, eventually, lock, words};

const PAGES: usize = 2048;
const CLEAR: usize = 128;
const SECRET: u64 = 0x5345_4352_4554_2121;

fn memory() -> EncryptedMemory {
    let mut config = config((PAGES, CLEAR, 1), |_| {});
    config.public_pages = true;
    EncryptedMemory::new(config).unwrap()
}

/// The bytes of so many pages of a file.
fn file(pages: usize) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(pages as u64);
    (0..pages * PAGE_SIZE).map(|_| rng.u8(..)).collect()
}

fn load(memory: &EncryptedMemory, offset: usize, bytes: &[u8], origin: Origin) {
    for (chunk, offset) in bytes.chunks(1 << 16).zip((offset..).step_by(1 << 16)) {
        let mut buffer = memory.buffer(chunk.len()).unwrap();
        buffer.copy_from_slice(chunk);
        buffer.store_public(0..chunk.len(), offset, origin).unwrap();
    }
}

/// As a vCPU reads them.
fn seen(memory: &EncryptedMemory, pages: Range<usize>) -> Vec<u8> {
    let words = &words(memory)[pages.start * WORDS..pages.end * WORDS];
    let bytes = words.iter().map(|word| word.load(Relaxed).to_ne_bytes());
    bytes.flatten().collect()
}

fn copy_in(memory: &EncryptedMemory, first: usize, bytes: &[u8]) {
    for (word, bytes) in words(memory)[first * WORDS..]
        .iter()
        .zip(bytes.as_chunks().0)
    {
        word.store(u64::from_ne_bytes(*bytes), Relaxed);
    }
}

/// How many pages have a frame with the secret in it, by the kernel's account.
fn plaintext(memory: &EncryptedMemory) -> usize {
    let own = std::fs::File::open("/proc/self/mem").unwrap();
    let has_it = |page: &usize| {
        let (mut bytes, address) = ([0; PAGE_SIZE], memory.as_ptr().addr() + page * PAGE_SIZE);
        // This fails for a page that is not mapped, and brings none in.
        own.read_exact_at(&mut bytes, address as u64).is_ok()
            && bytes.as_chunks().0.contains(&SECRET.to_ne_bytes())
    };
    memory
        .hook_mapped_pages()
        .into_iter()
        .filter(has_it)
        .count()
}

/// Puts the first word of a page in a `pipe`, which then refers to its frame wherever that goes.
fn refer_to(memory: &EncryptedMemory, page: usize, pipe: &impl AsRawFd) {
    let word = libc::iovec {
        iov_base: memory.as_ptr().wrapping_add(page * PAGE_SIZE).cast(),
        iov_len: 8,
    };
    // SAFETY: `word` describes mapped memory.
    let spliced = unsafe { libc::vmsplice(pipe.as_raw_fd(), &word, 1, 0) };
    assert_eq!(spliced, 8);
}

struct AllInUse;

impl Recency for AllInUse {
    fn report(&mut self, touched: &mut dyn FnMut(usize)) -> io::Result<()> {
        (0..PAGES).for_each(touched);
        Ok(())
    }
}

#[test]
fn whole_pages_of_a_public_file_are_read_with_no_fault_and_no_frame_of_clear() {
    let (memory, mut file) = (memory(), file(1000));
    file[5 * PAGE_SIZE..6 * PAGE_SIZE].fill(0);
    load(&memory, 0, &file[..file.len() - 1], Origin::File);
    let stats = memory.stats();
    assert_eq!((stats.public, stats.crypt, stats.resident), (998, 1, 0));
    assert_eq!(memory.count_frames().unwrap(), crate::BOUNCE_FRAMES);

    assert!(seen(&memory, 6..999) == file[6 * PAGE_SIZE..999 * PAGE_SIZE]);
    let mut by_a_device = vec![0; file.len() - 1];
    memory.read(0, &mut by_a_device).unwrap();
    assert!(by_a_device == file[..file.len() - 1]);
    assert_eq!((memory.stats().faults, memory.stats().public), (0, 998));

    let strict = crate::memory(PAGES, CLEAR, 1);
    load(&strict, 0, &file, Origin::File);
    assert_eq!((strict.stats().public, strict.stats().crypt), (0, 999));
}

#[test]
fn any_write_makes_a_page_private_first_however_hits_are_sampled() {
    let (memory, mut model) = (memory(), file(PAGES));
    memory.set_recency(Some(Box::new(AllInUse)));
    load(&memory, 0, &model, Origin::File);
    let mut rng = fastrand::Rng::with_seed(5);
    for _ in 0..6000 {
        let (page, word) = (rng.usize(..PAGES), rng.usize(..WORDS));
        let (start, secret) = (page * PAGE_SIZE, SECRET.to_ne_bytes());
        let new = match rng.u8(..5) {
            0 => {
                words(&memory)[page * WORDS + word].store(SECRET, Relaxed);
                (start + word * 8, secret.to_vec())
            }
            1 => {
                memory.write(start + word * 8, &secret).unwrap();
                (start + word * 8, secret.to_vec())
            }
            2 => {
                memory.write(start, &secret.repeat(WORDS)).unwrap();
                (start, secret.repeat(WORDS))
            }
            3 => {
                memory.discard(page..page + 1).unwrap();
                (start, vec![0; PAGE_SIZE])
            }
            _ => {
                load(&memory, start, &file(1), Origin::File);
                (start, file(1))
            }
        };
        model[new.0..][..new.1.len()].copy_from_slice(&new.1);
    }
    let stats = memory.stats();
    assert!(
        stats.hits_seen > 0 && stats.public > 300 && stats.peak <= CLEAR,
        "{stats:?}"
    );
    assert!(memory.count_frames().unwrap() <= CLEAR);
    assert!((1..=CLEAR).contains(&plaintext(&memory)));
    memory.seal().unwrap();
    assert_eq!(plaintext(&memory), 0);
    assert!(seen(&memory, 0..PAGES) == model);
}

#[test]
fn a_copy_of_a_public_file_leaves_clear_even_in_use_and_one_with_a_secret_does_not() {
    let (memory, file, mut files) = (memory(), file(500), PublicFiles::default());
    file.chunks(PAGE_SIZE).for_each(|page| files.add(page));
    memory.set_public_files(files);
    let mut changed = file.clone();
    for page in changed.chunks_mut(PAGE_SIZE) {
        page[8..16].copy_from_slice(&SECRET.to_ne_bytes());
    }
    copy_in(&memory, 1000, &changed);
    assert_eq!(memory.stats().public, 0);
    copy_in(&memory, 100, &file);
    eventually(|| memory.stats().public == 500);
    let faults = memory.stats().faults;
    assert!(seen(&memory, 100..600) == file);
    assert_eq!(memory.stats().faults, faults);
    assert!(seen(&memory, 1000..1500) == changed);
}

/// With 300 pages of a kernel's code, each patched with the secret, and 200 pages of a file after them.
fn with_patched_code() -> (EncryptedMemory, Vec<u8>) {
    let (memory, bytes) = (memory(), file(500));
    let (code, file) = bytes.split_at(300 * PAGE_SIZE);
    memory.set_kernel_code(KernelCode::new(0, code));
    load(&memory, 0, code, Origin::Kernel);
    load(&memory, code.len(), file, Origin::File);
    (0..300).for_each(|page| words(&memory)[page * WORDS].store(SECRET, Relaxed));
    // A read-ahead may have taken some of the file's pages.
    load(&memory, code.len(), file, Origin::File);
    eventually(|| memory.stats().public == 500);
    assert_eq!(plaintext(&memory), 300);
    let all = seen(&memory, 0..500);
    (memory, all)
}

#[test]
fn a_lock_seals_patched_code_and_an_unlock_brings_it_back_as_public() {
    let (memory, all) = with_patched_code();
    let key = lock(&memory, &[]);
    assert_eq!((plaintext(&memory), memory.stats().public), (0, 200));
    memory.unlock(&key).unwrap();
    assert_eq!(memory.stats().public, 500);
    assert!(seen(&memory, 0..500) == all);
}

#[test]
fn the_frame_of_patched_code_goes_back_to_the_kernel_wiped() {
    let keeps_the_patch = |action: fn(&EncryptedMemory)| {
        let ((memory, _), (mut reader, writer)) = (with_patched_code(), io::pipe().unwrap());
        refer_to(&memory, 0, &writer);
        action(&memory);
        let mut found = [0; 8];
        reader.read_exact(&mut found).unwrap();
        found == SECRET.to_ne_bytes()
    };
    assert!(keeps_the_patch(|_| {}), "the control");
    assert!(!keeps_the_patch(|memory| drop(lock(memory, &[]))));
    assert!(!keeps_the_patch(|memory| memory.wipe().unwrap()));
    assert!(!keeps_the_patch(|memory| memory.write(9, &[1]).unwrap()));
}

#[test]
fn code_that_is_reused_for_anything_else_is_public_no_more() {
    let (memory, _) = with_patched_code();
    copy_in(&memory, 0, &SECRET.to_ne_bytes().repeat(20 * WORDS));
    eventually(|| memory.stats().public == 200);
    assert!(plaintext(&memory) <= CLEAR);
}

#[test]
fn a_snapshot_has_the_public_pages_and_its_code_becomes_public_again() {
    let (memory, all) = with_patched_code();
    let (file, key) = (tempfile::tempfile().unwrap(), LockKey::generate().unwrap());
    let bytes = key.expose().to_vec();
    memory.save(&file, key, &[], &[]).unwrap();

    let mut config = config((PAGES, CLEAR, 1), |_| {});
    config.restore = Some(Snapshot::open(file).unwrap().unseal(&bytes).unwrap().0);
    config.public_pages = true;
    let restored = EncryptedMemory::new(config).unwrap();
    restored.set_kernel_code(memory.kernel_code());
    for memory in [memory, restored] {
        assert!(seen(&memory, 0..500) == all);
        eventually(|| memory.stats().public == 300);
    }
}

#[test]
fn with_an_arena_file_a_page_goes_from_public_to_crypt_and_back() {
    let (folder, file) = (tempfile::tempdir().unwrap(), file(400));
    let arena = Some(folder.path().join("arena"));
    let mut config = config((PAGES, CLEAR, 1), |it| it.arena_file = arena);
    config.public_pages = true;
    let memory = EncryptedMemory::new(config).unwrap();
    load(&memory, 0, &file, Origin::File);
    copy_in(&memory, 0, &SECRET.to_ne_bytes().repeat(400 * WORDS));
    assert!(memory.stats().public == 0 && plaintext(&memory) <= CLEAR);
    load(&memory, 0, &file, Origin::File);
    assert_eq!((memory.stats().public, memory.stats().crypt), (400, 0));
    assert!(seen(&memory, 0..400) == file);
}

/// The wiper writes to every page that has a frame, and a write to a public one waits for the pager.
#[test]
fn public_pages_do_not_keep_the_wiper_from_clear() {
    if std::env::var_os("CHILD").is_some() {
        let (memory, _) = with_patched_code();
        words(&memory)[1000 * WORDS].store(SECRET, Relaxed);
        refer_to(&memory, 1000, &io::stderr());
        for thread in std::fs::read_dir("/proc/self/task").unwrap() {
            let children = std::fs::read_to_string(thread.unwrap().path().join("children"));
            (children.unwrap().split_whitespace()).for_each(|id| println!("\nwiper {id}"));
        }
        // SAFETY: it only ends this process.
        unsafe { libc::raise(libc::SIGKILL) };
    }
    let (mut frame, writer) = io::pipe().unwrap();
    let mut child = std::process::Command::new(std::env::current_exe().unwrap());
    child.args([
        "--exact",
        std::thread::current().name().unwrap(),
        "--nocapture",
    ]);
    let said = child
        .env("CHILD", "1")
        .stderr(writer)
        .output()
        .unwrap()
        .stdout;
    let said = String::from_utf8(said).unwrap();
    let wiper = said.lines().find_map(|line| line.strip_prefix("wiper "));
    let status = format!("/proc/{}/status", wiper.unwrap());
    eventually(|| !std::fs::read_to_string(&status).is_ok_and(|it| it.contains("VmSize")));
    let mut found = [1; 8];
    frame.read_exact(&mut found).unwrap();
    assert_eq!(found, [0; 8]);
}
