//! What it takes of `bpf(2)` to choose the socket for a connection.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

const MAP_CREATE: i32 = 0;
const MAP_UPDATE: i32 = 2;
const PROGRAM_LOAD: i32 = 5;
const LINK_CREATE: i32 = 28;
const MAP_OF_SOCKETS: u64 = 15;
const PROGRAM_FOR_LOOKUPS: u64 = 30;
const AT_LOOKUPS: u64 = 36;

/// `struct bpf_insn`: the operation, both registers, an offset and a value.
#[repr(C)]
pub(crate) struct Instruction(pub(crate) u8, pub(crate) u8, pub(crate) i16, pub(crate) i32);

/// Two fields of 32 bits.
fn pair(first: u64, second: u64) -> u64 {
    first | second << 32
}

fn number(file: &impl AsRawFd) -> u64 {
    file.as_raw_fd().cast_unsigned().into()
}

fn address<T: ?Sized>(of: &T) -> u64 {
    std::ptr::from_ref(of).expose_provenance() as u64
}

fn call(command: i32, fields: &[u64]) -> io::Result<i32> {
    // SAFETY: the kernel reads the fields, and what they point to. None asks it to write anywhere.
    let result =
        unsafe { libc::syscall(libc::SYS_bpf, command, fields.as_ptr(), size_of_val(fields)) };
    let result = i32::try_from(result).ok().filter(|&it| it >= 0);
    result.ok_or_else(io::Error::last_os_error)
}

fn create(command: i32, fields: &[u64]) -> io::Result<OwnedFd> {
    // SAFETY: each command that is given here returns a new descriptor.
    call(command, fields).map(|new| unsafe { OwnedFd::from_raw_fd(new) })
}

/// A map that has `socket` under the key 0.
pub(crate) fn map_of(socket: BorrowedFd<'_>) -> io::Result<OwnedFd> {
    let (key, value) = (0_u32, number(&socket));
    let map = create(MAP_CREATE, &[pair(MAP_OF_SOCKETS, 4), pair(8, 1)])?;
    call(MAP_UPDATE, &[number(&map), address(&key), address(&value)]).map(|_| map)
}

/// Runs `program` for each new connection in the namespace `network`, until the result is closed.
pub(crate) fn steer_lookups(
    program: &[Instruction],
    network: BorrowedFd<'_>,
) -> io::Result<OwnedFd> {
    let mut fields = [0; 9];
    fields[0] = pair(PROGRAM_FOR_LOOKUPS, program.len() as u64);
    // The kernel asks for a licence, and these helpers take any.
    (fields[1], fields[2]) = (address(program), address(c""));
    fields[8] = pair(0, AT_LOOKUPS);
    let program = create(PROGRAM_LOAD, &fields)?;
    let both = pair(number(&program), number(&network));
    create(LINK_CREATE, &[both, AT_LOOKUPS])
}
