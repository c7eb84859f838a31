//! A guest of a few instructions that starts at once. It prints `>`, then obeys one letter at a
//! time from the console, and echoes each when it is done.
//!
//! | Letter | Action |
//! |---|---|
//! | `p`, `r`, `t` | power off, reboot, triple fault |
//! | `n`, `m` | tell pvpanic of a panic; mark the next reboot as a panic's |
//! | `w` | fill the [`DATA`] pages with the next word: [`PATTERN`], then that plus 1, … |
//! | `c` | check them, and print `!` for each that is wrong |
//! | `s` | read [`SCAN`] cold pages, and one of [`HOT`] pages between each two |
//! | `k` | print the first 16 of KVM's paravirtual feature bits, the lowest first |
//! | `x` | put a value made from [`IN_REGISTERS`] in XMM7 |
//! | `y` | check it, and print `!` if it is wrong |
//! | `f` | print 5000 dots |
#![allow(unsafe_code)]

use std::ops::Range;

/// The pages that `w` and `c` are about.
pub const DATA: Range<usize> = 4096..6144;
/// The word that the first `w` writes.
pub const PATTERN: u64 = 0x7A6B_5C4D_3E2F_1001;
/// The number of cold pages that `s` reads.
pub const SCAN: u64 = 4096;
/// The number of hot pages that `s` reads.
pub const HOT: u64 = 128;
/// The two words that `x` puts in a register are this plus 1 and plus 2. They are never in RAM.
pub const IN_REGISTERS: u64 = 0x1357_9BDF_2468_ACE0;

std::arch::global_asm!(
    r#"
    .pushsection .rodata.tiny_guest, "a"
    .global tiny_guest
tiny_guest:
    // While a guest blocks interrupts, Bochs holds back the host's too. So only the PIC masks them.
    mov al, 0xFF
    out 0x21, al
    sti
    mov r15, {pattern} - 1
    mov dx, 0x3F9
    mov al, 1
    out dx, al
    mov dx, 0x3FC
    mov al, 0x0B
    out dx, al
    mov bl, 0x3E
2:  mov dx, 0x3F8
    mov al, bl
    out dx, al
3:  mov dx, 0x3FA
    in al, dx
    test al, 4
    jz 3b
    mov dx, 0x3F8
    in al, dx
    mov bl, al
    mov edi, {data}
    cmp bl, 0x70
    je 4f
    cmp bl, 0x72
    je 5f
    cmp bl, 0x74
    je 6f
    cmp bl, 0x77
    je 7f
    cmp bl, 0x63
    je 8f
    cmp bl, 0x73
    je 22f
    cmp bl, 0x6B
    je 25f
    cmp bl, 0x78
    je 27f
    cmp bl, 0x79
    je 28f
    cmp bl, 0x6E
    je 32f
    cmp bl, 0x6D
    je 33f
    cmp bl, 0x66
    jne 2b
    mov ecx, 5000
    mov al, 0x2E
24: out dx, al
    loop 24b
    jmp 2b

25: mov eax, 0x40000001
    cpuid
    mov esi, eax
    mov dx, 0x3F8
    mov ecx, 16
26: mov eax, esi
    and al, 1
    add al, 0x30
    out dx, al
    shr esi, 1
    loop 26b
    mov bl, 0x6B
    jmp 2b

27: mov rax, cr4
    or eax, 1 << 9
    mov cr4, rax
    mov rax, {in_registers}
    inc rax
    movq xmm7, rax
    inc rax
    pinsrq xmm7, rax, 1
    jmp 2b

28: pextrq rax, xmm7, 1
    mov rsi, {in_registers}
    sub rax, rsi
    cmp rax, 2
    je 2b
    mov bl, 0x21
    jmp 2b

32: mov dx, 0x505
    mov al, 1
    out dx, al
    jmp 2b

33: mov eax, 0x472
    mov word ptr [rax], 0x1234
    jmp 2b

4:  mov dx, 0x600
    mov al, 0x34
    out dx, al
5:  mov al, 0xFE
    out 0x64, al
6:  ud2

7:  inc r15
    mov rax, r15
    mov ecx, ({data_end} - {data}) / 8
    rep stosq
    jmp 2b

8:  cmp [rdi], r15
    je 9f
    mov al, 0x21
    out dx, al
9:  add edi, 4096
    cmp edi, {data_end}
    jb 8b
    jmp 2b

22: xor ecx, ecx
23: imul eax, ecx, 3 * 4096
    mov rsi, [rax + 0x3000000]
    mov eax, ecx
    and eax, {hot} - 1
    imul eax, eax, 3 * 4096
    mov rsi, [rax + 0x2000000]
    inc ecx
    cmp ecx, {scan}
    jb 23b
    jmp 2b
    .org tiny_guest + 640
    .popsection
    "#,
    pattern = const PATTERN,
    data = const DATA.start * 4096,
    data_end = const DATA.end * 4096,
    in_registers = const IN_REGISTERS,
    hot = const HOT,
    scan = const SCAN,
);

// SAFETY: the assembly above defines it, read-only and of this size.
unsafe extern "C" {
    #[link_name = "tiny_guest"]
    safe static CODE: [u8; 640];
}

/// The guest as an ELF kernel.
pub fn kernel() -> Vec<u8> {
    images::elf_kernel(&CODE)
}
