//! Where plaintext and keys are, and where they are not.

use std::io::Read;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::Relaxed;

use memory_backend::{AccessError, EncryptedMemory, MAX_BUFFER, Memory, PAGE_SIZE, Paging};

use crate::{WORDS, is_alone, memory, until_the_others_sleep, words};

const MARK: u64 = 0x5345_4352_4554_2121;

fn has_mark(bytes: &[u8]) -> bool {
    bytes.windows(8).any(|word| word == MARK.to_ne_bytes())
}

fn mark(memory: &EncryptedMemory, pages: std::ops::Range<usize>) {
    for word in &words(memory)[pages.start * WORDS..pages.end * WORDS] {
        word.store(MARK, Relaxed);
    }
}

/// Marks page 0, runs `action`, and says whether the *physical frame* that the page had still
/// holds the mark. A pipe keeps a reference to that frame, wherever it goes.
fn frame_keeps_the_mark(action: fn(EncryptedMemory) -> Option<EncryptedMemory>) -> bool {
    let memory = memory(2048, 1024, 1);
    mark(&memory, 0..1);
    let (mut reader, writer) = std::io::pipe().unwrap();
    let page = libc::iovec {
        iov_base: memory.as_ptr().cast(),
        iov_len: PAGE_SIZE,
    };
    // SAFETY: `page` describes mapped memory.
    let spliced = unsafe { libc::vmsplice(writer.as_raw_fd(), &page, 1, 0) };
    assert_eq!(spliced, 4096);
    let _alive = action(memory);
    let mut frame = [0; PAGE_SIZE];
    reader.read_exact(&mut frame).unwrap();
    has_mark(&frame)
}

#[test]
fn no_frame_goes_back_to_the_kernel_unwiped() {
    assert!(frame_keeps_the_mark(Some), "the control");
    assert!(!frame_keeps_the_mark(|_dropped| None));
    assert!(!frame_keeps_the_mark(|memory| {
        memory.wipe().unwrap();
        Some(memory)
    }));
    assert!(!frame_keeps_the_mark(|memory| {
        memory.seal().unwrap();
        Some(memory)
    }));
    assert!(!frame_keeps_the_mark(|memory| {
        crate::lock(&memory, &[]);
        Some(memory)
    }));
    assert!(!frame_keeps_the_mark(|memory| {
        memory.discard(0..1).unwrap();
        Some(memory)
    }));
    assert!(!frame_keeps_the_mark(|memory| {
        for page in 1..400 {
            words(&memory)[page * 3 * WORDS].load(Relaxed);
        }
        memory.resize(128).unwrap();
        Some(memory)
    }));
}

#[test]
fn a_buffer_that_ends_with_its_packet_is_wiped_as_far_as_that_went() {
    let memory = memory(16, 128, 1);
    let (ours, wire) = std::os::unix::net::UnixDatagram::pair().unwrap();
    let source = std::fs::File::from(std::os::fd::OwnedFd::from(ours));
    // The scratch frame of a short buffer is a part of the long one.
    memory.write(0, &[7; PAGE_SIZE]).unwrap();
    memory.buffer(8).unwrap().load(0..8, 0).unwrap();
    assert!(
        memory
            .buffer(MAX_BUFFER)
            .unwrap()
            .iter()
            .all(|&byte| byte == 0)
    );
    for words in [1, 511, 512, 8192] {
        wire.send(&MARK.to_ne_bytes().repeat(words)).unwrap();
        let mut packet = memory.receive(&source, 5..MAX_BUFFER).unwrap().unwrap();
        assert!(packet.len() == 5 + 8 * words && has_mark(&packet));
        packet[..5].fill(1);
        packet.store(5..13, 0).unwrap();
        drop(packet);
        let same_frames = memory.buffer(MAX_BUFFER).unwrap();
        assert!(same_frames.iter().all(|&byte| byte == 0));
    }
}

#[test]
fn the_arena_holds_no_plaintext() {
    let memory = memory(1024, 128, 1);
    mark(&memory, 0..1024);
    assert!(memory.stats().crypt > 850);
    assert!(!(0..1024).any(|page| has_mark(&memory.hook_ciphertext(page))));
    assert_ne!(memory.hook_ciphertext(0), memory.hook_ciphertext(1));

    let mut opened = [0; PAGE_SIZE];
    memory.read(0, &mut opened).unwrap();
    assert!(has_mark(&opened), "the control");
}

#[test]
fn a_wipe_leaves_no_key_and_no_frame_but_the_bounce_reserve() {
    let memory = memory(1024, 128, 1);
    mark(&memory, 0..1024);
    let has_keys = || memory.hook_vault().iter().any(|&byte| byte != 0);
    assert!(has_keys() && memory.count_frames().unwrap() > 64);
    memory.wipe().unwrap();
    assert!(!has_keys());
    assert_eq!(memory.count_frames().unwrap(), crate::BOUNCE_FRAMES);
    assert_eq!(memory.read(0, &mut [0]), Err(AccessError::Wiped));
    assert!(memory.resize(256).is_err());
}

#[test]
fn a_thread_waits_after_a_wipe_until_the_memory_is_abandoned() {
    if !is_alone() {
        return;
    }
    let memory = memory(16, 128, 1);
    mark(&memory, 0..16);
    memory.wipe().unwrap();
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| words(&memory)[0].load(Relaxed));
        until_the_others_sleep();
        assert!(!reader.is_finished());
        memory.abandon().unwrap();
        assert_eq!(reader.join().unwrap(), 0);
    });
}

#[test]
fn plaintext_is_kept_from_swap_core_dumps_children_and_huge_pages() {
    let memory = memory(1024, 128, 1);
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let start = memory.as_ptr().addr();
    let holds_memory = |line: &str| {
        let bounds = line
            .split([' ', '-'])
            .map(|hex| usize::from_str_radix(hex, 16));
        matches!(bounds.take(2).collect::<Vec<_>>()[..], [Ok(a), Ok(b)] if (a..b).contains(&start))
    };
    let mut entry = maps.lines().skip_while(|line| !holds_memory(line));
    let flags = entry.find(|line| line.starts_with("VmFlags")).unwrap();
    for flag in [" dd", " dc", " nh"] {
        assert!(flags.contains(flag), "{flags}");
    }
    // A memfd's frames are locked through the pager's own view of it.
    if memory.paging() == Paging::Memfd {
        let views = maps.split("/memfd:cryptvmm").skip(1);
        let mut flags = views.filter_map(|entry| entry.lines().find(|l| l.starts_with("VmFlags")));
        assert_eq!(flags.any(|f| f.contains(" lo")), memory.is_unswappable());
    } else {
        assert_eq!(flags.contains(" lo"), memory.is_unswappable(), "{flags}");
    }
}
