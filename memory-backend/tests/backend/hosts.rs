//! Settings of real hosts: NUMA, and a limit on the size of files.

use memory_backend::{EncryptedMemory, LockKey, Memory, PAGE_SIZE, Secret};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::{assert_filled, config, fill, is_alone, lock, memory};

/// The mode of the policy that the mapping at `address` has of its own, unless there is no NUMA.
pub fn own_policy(address: *const u8) -> Option<i32> {
    const MPOL_F_ADDR: usize = 2;
    let (mut mode, none) = (-1, 0usize);
    // SAFETY: `mode` is valid for writing, and no nodes are asked for.
    let result = unsafe {
        let call = libc::SYS_get_mempolicy;
        libc::syscall(call, &raw mut mode, none, none, address, MPOL_F_ADDR)
    };
    if result != 0 {
        eprintln!("no NUMA here, so only that case is tested");
    }
    (result == 0).then_some(mode)
}

#[test]
fn plaintext_has_a_numa_policy_of_its_own_which_is_the_operators_if_there_is_one() {
    let policies = || {
        let (memory, secret) = (memory(16, 128, 1), Secret::new(1).unwrap());
        fill(&memory);
        let buffer = memory.buffer(1).unwrap();
        [memory.as_ptr(), buffer.as_ptr(), secret.as_ptr()].map(own_policy)
    };
    let Some(ordinary) = own_policy(b"not plaintext".as_ptr()) else {
        return assert_eq!(policies(), [None; 3]);
    };
    assert_eq!(ordinary, libc::MPOL_DEFAULT, "the control");
    let choose = |mode: i32, nodes: u64| {
        // SAFETY: `nodes` has the bits that the call is told of. It binds this thread alone.
        let result = unsafe { libc::syscall(libc::SYS_set_mempolicy, mode, &nodes, 64usize) };
        assert_eq!(result, 0);
    };
    choose(libc::MPOL_DEFAULT, 0);
    assert_eq!(policies(), [Some(libc::MPOL_LOCAL); 3]);
    choose(libc::MPOL_INTERLEAVE, u64::MAX);
    assert_eq!(policies(), [Some(libc::MPOL_INTERLEAVE); 3]);
    choose(libc::MPOL_BIND | libc::MPOL_F_NUMA_BALANCING, u64::MAX);
    assert_eq!(policies(), [Some(libc::MPOL_BIND); 3]);
}

#[test]
fn a_limit_on_the_size_of_files_stops_only_real_files_and_is_named() {
    if !is_alone() {
        return;
    }
    let (current, maximum) = (Some(PAGE_SIZE as u64), None);
    setrlimit(Resource::Fsize, Rlimit { current, maximum }).unwrap();
    let memory = memory(1024, 128, 1);
    fill(&memory);
    memory.unlock(&lock(&memory, &[])).unwrap();
    assert_filled(&memory);
    assert!((64..=128).contains(&memory.count_frames().unwrap()));

    let (file, key) = (tempfile::tempfile().unwrap(), LockKey::generate().unwrap());
    let snapshot = memory.save(&file, key, &[], &[]).unwrap_err();
    let folder = tempfile::tempdir().unwrap();
    let in_a_file = config((1024, 128, 1), |protection| {
        protection.arena_file = Some(folder.path().join("arena"));
    });
    let arena = EncryptedMemory::new(in_a_file).err().unwrap();
    for message in [snapshot.to_string(), arena.to_string()] {
        assert!(message.contains("limit on the size of files"), "{message}");
    }
    memory.wipe().unwrap();
    assert_eq!(memory.count_frames().unwrap(), crate::BOUNCE_FRAMES);
}
