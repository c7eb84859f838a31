//! A guest of a few instructions, for cold-boot experiments. It fills its RAM with a pattern, and
//! then for ever writes some of it to its disk, reads that back elsewhere, and checks and rewrites
//! pages meanwhile. The top of its RAM starts as public pages, which hold its initrd. Its vCPU fills half
//! of those, and its disk the other half, in requests that end in the middle of a page.
//!
//! It prints `.` after each round and `!` for anything wrong, and powers off at any input. Its file
//! holds two random halves and not the pattern, so the pattern exists only where the guest put it.
#![allow(unsafe_code)]

use std::io::{self, Read};
use std::ops::RangeInclusive;

const CODE_BYTES: usize = 1024;
const LOAD_ADDRESS: u64 = 1 << 20;
/// The descriptors; then a page each for the two rings, and for a request's header and status.
const QUEUE: usize = 0x11_0000;
const START: usize = 2 << 20;
/// Or a quarter of its RAM, if that is less.
const MOST_BY_DISK: usize = 8 << 20;

std::arch::global_asm!(
    r#"
    .pushsection .rodata.pattern_guest, "a"
    .global pattern_guest
pattern_guest:
    // While a guest blocks interrupts, Bochs holds back the host's too. So only the PIC masks them.
    mov al, 0xFF
    out 0x21, al
    sti

    mov esp, {queue}
    mov esi, {parameters}
    mov r8, [rsi]
    xor r8, [rsi + 16]
    mov r9, [rsi + 8]
    xor r9, [rsi + 24]
    mov r10, [rsi + 32]

    mov dx, 0x3F9
    mov al, 1
    out dx, al
    mov dx, 0x3FC
    mov al, 0x0B
    out dx, al

    mov ebx, 0xD0000000
    mov ebp, {queue}
    mov dword ptr [rbx + 0x70], 3
    mov dword ptr [rbx + 0x20], 1 << 9
    mov dword ptr [rbx + 0x24], 1
    mov dword ptr [rbx + 0x20], 1
    mov dword ptr [rbx + 0x70], 11
    mov dword ptr [rbx + 0x38], 4
    mov dword ptr [rbx + 0x80], {queue}
    mov dword ptr [rbx + 0x90], {queue} + 0x1000
    mov dword ptr [rbx + 0xA0], {queue} + 0x2000
    mov dword ptr [rbx + 0x44], 1
    mov dword ptr [rbx + 0x70], 15
    mov dword ptr [rbp], {queue} + 0x3000
    mov dword ptr [rbp + 8], 16
    mov dword ptr [rbp + 12], 0x10001
    mov dword ptr [rbp + 24], {io}
    mov dword ptr [rbp + 32], {queue} + 0x3010
    mov dword ptr [rbp + 40], 1
    mov dword ptr [rbp + 44], 2

    // The disk fills all from r11 on.
    mov rax, r10
    shr rax, 2
    mov ecx, {by_disk}
    cmp rax, rcx
    cmova rax, rcx
    mov r11, r10
    sub r11, rax

    mov edi, {start}
2:  mov [rdi], r8
    mov [rdi + 8], r9
    add rdi, 16
    cmp rdi, r11
    jb 2b

    mov edi, {start}
    mov eax, 1
    mov ecx, 0x20001
    call 22f
    call 23f
    lea rdi, [r10 - {io}]
5:  xor eax, eax
    mov ecx, 0x20003
    call 22f
    call 23f
    cmp rdi, r11
    lea rdi, [rdi - {io} + 2048]
    ja 5b
    mov rdi, r10

3:  lea rax, [rdi + 3 * {io}]
    cmp rax, r10
    jbe 4f
    mov edi, {start}
4:  mov eax, 1
    mov ecx, 0x20001
    call 22f
    add rdi, {io}
    call 25f
    call 23f
    xor eax, eax
    mov ecx, 0x20003
    call 22f
    call 23f
    call 25f
    mov al, 0x2E
    call 29f
    mov dx, 0x3FA
    in al, dx
    test al, 4
    jz 3b
    mov dx, 0x600
    mov al, 0x34
    out dx, al
    hlt

    // Submits a request of type eax for the bytes at rdi, whose descriptor has the flags in ecx.
22: mov [rbp + 0x3000], eax
    mov byte ptr [rbp + 0x3010], 0xFF
    mov [rbp + 16], rdi
    mov [rbp + 28], ecx
    inc word ptr [rbp + 0x1002]
    mov dword ptr [rbx + 0x50], 0
    ret

    // Waits for it.
23: mov ax, [rbp + 0x2002]
    cmp ax, [rbp + 0x1002]
    jne 23b
    cmp byte ptr [rbp + 0x3010], 0
    jne 28f
    ret

    // Checks and rewrites one request's worth of bytes at rdi, and moves past them.
25: lea rsi, [rdi + {io}]
    xor ecx, ecx
26: mov rax, [rdi]
    xor rax, r8
    or rcx, rax
    mov rax, [rdi + 8]
    xor rax, r9
    or rcx, rax
    mov [rdi], r8
    mov [rdi + 8], r9
    add rdi, 16
    cmp rdi, rsi
    jb 26b
    test rcx, rcx
    jnz 28f
    ret

28: mov al, 0x21
29: mov dx, 0x3F8
    out dx, al
    ret
    .org pattern_guest + {code_bytes}
    .popsection
    "#,
    parameters = const LOAD_ADDRESS + CODE_BYTES as u64,
    code_bytes = const CODE_BYTES,
    queue = const QUEUE,
    start = const START,
    by_disk = const MOST_BY_DISK,
    io = const PatternGuest::DISK_BYTES,
);

// SAFETY: the assembly above defines it, read-only and of this size.
unsafe extern "C" {
    #[link_name = "pattern_guest"]
    safe static CODE: [u8; CODE_BYTES];
}

/// The guest, with a pattern of its own.
pub struct PatternGuest {
    halves: [[u8; 16]; 2],
    memory: usize,
}

impl PatternGuest {
    /// The size that its one disk must have, and that of each request.
    pub const DISK_BYTES: usize = 256 << 10;
    /// The pages that it touches in a round.
    pub const PAGES_PER_ROUND: usize = 2 * Self::DISK_BYTES / 4096;
    /// The sizes of RAM that it can fill.
    pub const MEMORY: RangeInclusive<usize> = 8 << 20..=3 << 30;

    /// One for `memory` bytes of RAM.
    pub fn new(memory: usize) -> io::Result<Self> {
        let mut halves = [[0; 16]; 2];
        std::fs::File::open("/dev/urandom")?.read_exact(halves.as_flattened_mut())?;
        Ok(Self { halves, memory })
    }

    pub(crate) fn from_kernel(kernel: &[u8]) -> Option<Self> {
        let (rest, memory) = kernel.split_last_chunk()?;
        let (rest, second) = rest.split_last_chunk()?;
        let (halves, memory) = (
            [*rest.last_chunk()?, *second],
            usize::from_le_bytes(*memory),
        );
        (Self::MEMORY.contains(&memory)).then_some(Self { halves, memory })
    }

    /// Call it only outside the lab, or in what is being audited.
    pub fn pattern(&self) -> [u8; 16] {
        std::array::from_fn(|at| self.halves[0][at] ^ self.halves[1][at])
    }

    /// How many pages it fills.
    pub fn pages(&self) -> usize {
        (self.memory - START) / 4096
    }

    /// An initrd for it to overwrite.
    pub fn initrd(&self) -> Vec<u8> {
        vec![0x5A; 2 * MOST_BY_DISK.min(self.memory / 4)]
    }

    /// Its kernel file.
    pub fn kernel(&self) -> Vec<u8> {
        elf_kernel(
            &[
                &CODE,
                self.halves.as_flattened(),
                &self.memory.to_le_bytes(),
            ]
            .concat(),
        )
    }
}

/// An ELF kernel that loads 64-bit `code` at 1 MiB and starts there.
pub fn elf_kernel(code: &[u8]) -> Vec<u8> {
    let len = code.len() as u64;
    let header = [
        0x0001_0102_464C_457F,
        0,
        0x0001_003E_0002,
        LOAD_ADDRESS,
        64,
        0,
        0x0038_0040 << 32,
        1,
    ];
    let segment = [7 << 32 | 1, 120, LOAD_ADDRESS, LOAD_ADDRESS, len, len, 1];
    let headers = header.into_iter().chain(segment).flat_map(u64::to_le_bytes);
    headers.chain(code.iter().copied()).collect()
}
