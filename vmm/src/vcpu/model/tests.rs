//! On descriptions of what KVM offers on CPUs that the lab cannot emulate. They are written from
//! the bits' definitions, with the leaves that matter here, and are not dumps of real machines.

use kvm_bindings::kvm_msr_entry;

use super::Register::{Eax, Ebx, Ecx, Edx};
use super::features::Mismatch;
use super::*;

type Row = (u32, u32, [u32; 4]);

fn bits(numbers: &[u32]) -> u32 {
    numbers.iter().map(|number| 1 << number).sum()
}

/// Each row adds its bits to those of `base`.
fn with(base: &[Leaf], rows: &[Row]) -> Vec<Leaf> {
    let mut cpuid = base.to_vec();
    for &(function, index, values) in rows {
        let [eax, ebx, ecx, edx] = {
            let old = leaf(&cpuid, function, index);
            std::array::from_fn(|at| old[at] | values[at])
        };
        cpuid.retain(|leaf| (leaf.function, leaf.index) != (function, index));
        cpuid.push(Leaf {
            function,
            index,
            eax,
            ebx,
            ecx,
            edx,
            ..Default::default()
        });
    }
    cpuid
}

fn leaf(cpuid: &[Leaf], function: u32, index: u32) -> [u32; 4] {
    [Eax, Ebx, Ecx, Edx].map(|register| Bits(function, index, register, !0).within(cpuid))
}

/// SSE, AES, AVX2 and protection keys, under KVM.
fn any_cpu(vendor: &[u8; 12]) -> Vec<Leaf> {
    let word = |at: usize| u32::from_le_bytes(vendor[at..at + 4].try_into().unwrap());
    let supported = with(
        &[],
        &[
            (0, 0, [0x1F, word(0), word(8), word(4)]),
            (
                1,
                0,
                [
                    0,
                    0x4020_0800,
                    bits(&[0, 1, 9, 19, 20, 21, 25, 26, 28]),
                    bits(&[0, 4, 9, 25, 26]),
                ],
            ),
            (7, 0, [2, bits(&[0, 3, 5, 8]), bits(&[2, 3]), bits(&[29])]),
            (0xB, 0, [0, 0, 0, 77]),
            (0xD, 0, [bits(&[0, 1, 2, 9]), 0, 0, 0]),
            (0xD, 1, [0xF, 0, 0, 0]),
            (0xD, 2, [256, 576, 0, 0]),
            (0xD, 9, [8, 2688, 0, 0]),
            (
                0x4000_0001,
                0,
                [bits(&[0, 3, 4, 5, 6, 10, 14, 24]), 0, 0, 0],
            ),
            (0x8000_0001, 0, [0, 0, bits(&[0]), bits(&[20, 29])]),
            (0x8000_0007, 0, [0, 0, 0, bits(&[8])]),
        ],
    );
    available(&supported, true)
}

/// With VMX, the debug store, PDCM, WAITPKG and counters.
fn intel() -> Vec<Leaf> {
    let rows = [
        (1, 0, [0, 0, bits(&[2, 5, 15]), bits(&[21])]),
        (7, 0, [0, 0, bits(&[5]), 0]),
        (7, 2, [0, 0, 0, bits(&[0, 4])]),
        (0xA, 0, [0x0830_0802, 0, 0, 0x8603]),
        (0x1F, 0, [1, 2, 0x100, 77]),
    ];
    with(&any_cpu(b"GenuineIntel"), &rows)
}

/// `tiles` are the XSAVE components of AMX that the host's kernel lists.
fn sapphire_rapids(tiles: &[u32]) -> Vec<Leaf> {
    let rows = [
        (
            7,
            0,
            [0, bits(&[16, 17, 30, 31]), 0, bits(&[22, 23, 24, 25])],
        ),
        (0xD, 0, [bits(&[5, 6, 7]) | bits(tiles), 11008, 11008, 0]),
        (0xD, 1, [bits(&[4]), 0, 0, 0]),
        (0xD, 5, [64, 1088, 0, 0]),
        (0xD, 6, [512, 1152, 0, 0]),
        (0xD, 7, [1024, 1664, 0, 0]),
        (0xD, 17, [64, 2752, 2, 0]),
        (0xD, 18, [8192, 2816, 6, 0]),
        (0x1D, 1, [0x0400_2000, 0x8_0040, 16, 0]),
        (0x1E, 0, [0, 0x4010, 0, 0]),
    ];
    with(&intel(), &rows)
}

fn with_cet(cpu: &[Leaf]) -> Vec<Leaf> {
    let rows = [
        (7, 0, [0, 0, bits(&[7]), bits(&[20])]),
        (0xD, 1, [0, 0, bits(&[11, 12]), 0]),
        (0xD, 11, [16, 0, 1, 0]),
        (0xD, 12, [24, 0, 1, 0]),
    ];
    with(cpu, &rows)
}

fn hybrid_core() -> Vec<Leaf> {
    let rows = [
        (4, 2, [0xFC01_C143, 0x03C0_003F, 0x7FF, 0]),
        (4, 3, [0xFC1F_C163, 0x02C0_003F, 0x9FFF, 4]),
        (7, 0, [0, 0, 0, bits(&[15, 19])]),
        (0x1A, 0, [0x2000_0001, 0, 0, 0]),
        (0x1F, 1, [3, 4, 0x301, 77]),
        (0x1F, 2, [7, 24, 0x202, 77]),
        (0x1F, 3, [0, 0, 3, 77]),
    ];
    with(&intel(), &rows)
}

/// A Genoa: SVM, the core's counters and version 2 of them, IBPB, and automatic IBRS.
fn epyc() -> Vec<Leaf> {
    let rows = [
        (0x8000_0001, 0, [0, 0, bits(&[2, 22, 23]), 0]),
        (
            0x8000_0008,
            0,
            [0x3934, bits(&[0, 12, 14, 15, 24]), 0x70BF, 0],
        ),
        (0x8000_000A, 0, [1, 8, 0, 0xFF]),
        (0x8000_001D, 3, [0x3_C163, 0x03C0_003F, 0x7FFF, 1]),
        (0x8000_001E, 0, [77, 0x126, 0x301, 0]),
        (0x8000_0021, 0, [bits(&[0, 2, 6, 8]), 0, 0, 0]),
        (0x8000_0022, 0, [1, 6, 0, 0]),
    ];
    with(&any_cpu(b"AuthenticAMD"), &rows)
}

fn guest_on(host: &[Leaf]) -> Vec<Leaf> {
    for_vcpu(&for_a_new_guest(host), 3, 6, true)
}

fn msrs(list: &[(u32, u64)]) -> Vec<kvm_msr_entry> {
    let entry = |&(index, data)| kvm_msr_entry {
        index,
        data,
        ..Default::default()
    };
    list.iter().map(entry).collect()
}

#[test]
fn a_sapphire_rapids_keeps_avx_512_and_shows_nothing_of_amx_whatever_its_kernel_lists() {
    for tiles in [&[][..], &[17], &[17, 18]] {
        let guest = guest_on(&sapphire_rapids(tiles));
        assert_eq!(leaf(&guest, 0xD, 0), [0x2E7, 2696, 2696, 0]);
        assert_eq!(leaf(&guest, 0xD, 1), [0xF, 0, 0, 0]);
        assert_eq!(leaf(&guest, 7, 0)[3], bits(&[23, 29]));
        for (function, index) in [(0xD, 17), (0xD, 18), (0x1D, 1), (0x1E, 0)] {
            assert_eq!(leaf(&guest, function, index), [0; 4]);
        }
        assert_eq!(xsave_components(&guest), 0xE7);
    }
}

#[test]
fn a_guest_cannot_tell_that_its_host_has_cet() {
    for host in [intel(), epyc()] {
        let (plain, other) = (guest_on(&host), guest_on(&with_cet(&host)));
        assert!(plain.len() == other.len() && other.iter().all(|leaf| plain.contains(leaf)));
    }
}

#[test]
fn a_hybrid_core_is_equal_cores_with_no_counters_no_nesting_and_no_waitpkg() {
    let guest = guest_on(&hybrid_core());
    let [_, ebx, ecx, edx] = leaf(&guest, 1, 0);
    assert_eq!(
        (ebx, ecx & bits(&[2, 5, 15, 24, 31])),
        (0x0308_0800, bits(&[24, 31]))
    );
    assert_eq!(edx & bits(&[21, 28]), bits(&[28]));
    assert_eq!(
        leaf(&guest, 7, 0),
        [2, bits(&[0, 3, 5, 6, 8, 13]), bits(&[2, 3]), bits(&[29])]
    );
    assert_eq!([leaf(&guest, 0xA, 0), leaf(&guest, 0x1A, 0)], [[0; 4]; 2]);
    for function in [0xB, 0x1F] {
        let levels = [0, 1, 2, 3].map(|index| leaf(&guest, function, index));
        assert_eq!(
            levels,
            [[1, 2, 0x100, 3], [3, 6, 0x201, 3], [0, 0, 2, 3], [0; 4]]
        );
    }
    assert_eq!(
        [2, 3].map(|index| leaf(&guest, 4, index)[0]),
        [0x0C00_4143, 0x0C01_C163]
    );
    assert_eq!(leaf(&guest, 0x4000_0001, 0)[0], bits(&[0, 3, 5, 24]));
}

#[test]
fn an_epyc_keeps_its_mitigations_and_shows_no_counters_and_no_nesting() {
    let (host, guest) = (epyc(), guest_on(&epyc()));
    assert_eq!(leaf(&guest, 0x8000_0001, 0)[2], bits(&[0, 22]));
    assert_eq!(
        [leaf(&guest, 0x8000_000A, 0), leaf(&guest, 0x8000_0022, 0)],
        [[0; 4]; 2]
    );
    assert_eq!(leaf(&guest, 0x8000_0021, 0), leaf(&host, 0x8000_0021, 0));
    assert_eq!(
        leaf(&guest, 0x8000_0008, 0)[1..3],
        [leaf(&host, 0x8000_0008, 0)[1], 0x3005]
    );
    assert_eq!(leaf(&guest, 0x8000_001E, 0), [3, 0x101, 0, 0]);
    assert_eq!(leaf(&guest, 7, 0)[3], 0);
    assert!(!msrs::needs_counters(&guest, &msrs(&[(0xC001_0000, 0)])));
}

#[test]
fn a_snapshot_needs_what_its_guest_has_seen_and_nothing_that_was_hidden() {
    let (server, laptop) = (with_cet(&sapphire_rapids(&[17, 18])), hybrid_core());
    assert_eq!(check_covers(&server, &guest_on(&laptop)), Ok(()));
    let refusal = check_covers(&laptop, &guest_on(&server))
        .unwrap_err()
        .to_string();
    assert!(
        refusal.ends_with("(CPUID 0x7.0, EBX bits 0xc0030000)"),
        "{refusal}"
    );
    assert_eq!(
        check_covers(&epyc(), &guest_on(&laptop)),
        Err(Mismatch::Vendor)
    );
    for (host, feature) in [
        (intel(), Bits(7, 2, Edx, 1 << 4)),
        (intel(), Bits(0x8000_0007, 0, Edx, 1 << 8)),
        (epyc(), Bits(0x8000_0008, 0, Ebx, 1 << 12)),
        (epyc(), Bits(0x8000_0021, 0, Eax, 1 << 8)),
    ] {
        let (mut guest, mut older) = (guest_on(&host), host.clone());
        // OSXSAVE and OSPKE, which a running guest has turned on.
        guest = with(
            &guest,
            &[(1, 0, [0, 0, 1 << 27, 0]), (7, 0, [0, 0, 1 << 4, 0])],
        );
        assert_eq!(check_covers(&host, &guest), Ok(()));
        feature.set(&mut older, 0);
        assert_eq!(check_covers(&older, &guest), Err(Mismatch::Lacks(feature)));
    }
}

#[test]
fn a_guest_of_the_first_release_keeps_what_is_now_hidden() {
    for host in [sapphire_rapids(&[]), with_cet(&hybrid_core()), epyc()] {
        assert_eq!(check_covers(&host, &for_vcpu(&host, 0, 2, false)), Ok(()));
    }
    let mut without_counters = intel();
    Bits(1, 0, Ecx, 1 << 15).set(&mut without_counters, 0);
    assert_eq!(check_covers(&without_counters, &intel()), Ok(()));
    assert!(msrs::needs_counters(&epyc(), &[]));
    assert!(msrs::needs_counters(
        &[],
        &msrs(&[(0xC001_0000, 0x53_0076)])
    ));
}

#[test]
fn registers_of_one_model_are_neither_saved_nor_restored_and_the_timer_comes_last() {
    let saved = msrs::to_save(&[0x10, 0x345, 0x48B, 0x4000_0070, 0x4B56_4D01]);
    assert!(saved.starts_with(&[0x10, 0x4B56_4D01, 0x200]) && saved.contains(&0x2FF));
    let saved = msrs(&[
        (0x6E0, 0),
        (0x10, 999),
        (0x345, 0x32C5),
        (0x48B, 7),
        (0x174, 8),
        (0x1A0, 1),
    ]);
    let fresh = msrs(&[(0x345, 0x2000), (0x1A0, 1)]);
    assert_eq!(msrs::to_restore(&saved, &fresh), [(0x174, 8), (0x6E0, 999)]);
}

#[test]
fn only_a_difference_that_the_guest_has_made_sets_two_tscs_apart() {
    const HZ: u64 = 3_000_000_000;
    let lead = |saved| msrs::tsc_lead(saved, 10 * HZ, 3_000_000);
    assert_eq!([lead(10 * HZ + 50_000), lead(10 * HZ - 50_000)], [0, 0]);
    assert_eq!([lead(12 * HZ), lead(0)], [2 * HZ, (10 * HZ).wrapping_neg()]);
}
