//! The numbers and structures of PKCS#11, as on x86-64 Linux.

/// `CK_ULONG`
pub type Word = usize;
/// The error is a `CKR_` number.
pub type Outcome<T = ()> = Result<T, Word>;

pub const CKR_SLOT_ID_INVALID: Word = 0x3;
pub const CKR_FUNCTION_FAILED: Word = 0x6;
pub const CKR_ARGUMENTS_BAD: Word = 0x7;
pub const CKR_ATTRIBUTE_SENSITIVE: Word = 0x11;
pub const CKR_ATTRIBUTE_TYPE_INVALID: Word = 0x12;
pub const CKR_DATA_LEN_RANGE: Word = 0x21;
pub const CKR_DEVICE_ERROR: Word = 0x30;
pub const CKR_FUNCTION_NOT_SUPPORTED: Word = 0x54;
pub const CKR_KEY_HANDLE_INVALID: Word = 0x60;
pub const CKR_KEY_TYPE_INCONSISTENT: Word = 0x63;
pub const CKR_MECHANISM_INVALID: Word = 0x70;
pub const CKR_MECHANISM_PARAM_INVALID: Word = 0x71;
pub const CKR_OBJECT_HANDLE_INVALID: Word = 0x82;
pub const CKR_OPERATION_ACTIVE: Word = 0x90;
pub const CKR_OPERATION_NOT_INITIALIZED: Word = 0x91;
pub const CKR_SESSION_HANDLE_INVALID: Word = 0xB3;
pub const CKR_TOKEN_NOT_PRESENT: Word = 0xE0;
pub const CKR_BUFFER_TOO_SMALL: Word = 0x150;
pub const CKR_CRYPTOKI_NOT_INITIALIZED: Word = 0x190;
pub const CKR_CRYPTOKI_ALREADY_INITIALIZED: Word = 0x191;

pub const UNAVAILABLE: Word = Word::MAX;
pub const VERSION: [u8; 2] = [2, 40];

#[repr(C)]
pub struct Info {
    pub cryptoki_version: [u8; 2],
    pub manufacturer: [u8; 32],
    pub flags: Word,
    pub description: [u8; 32],
    pub version: [u8; 2],
}

#[repr(C)]
pub struct SlotInfo {
    pub description: [u8; 64],
    pub manufacturer: [u8; 32],
    pub flags: Word,
    pub versions: [u8; 4],
}

#[repr(C)]
pub struct TokenInfo {
    pub label: [u8; 32],
    pub manufacturer: [u8; 32],
    pub model: [u8; 16],
    pub serial: [u8; 16],
    pub flags: Word,
    /// Of sessions (four), the PIN's length (two) and memory (four).
    pub counts: [Word; 10],
    pub versions: [u8; 4],
    pub time: [u8; 16],
}

/// `CK_ATTRIBUTE`, and `CK_MECHANISM`, which has the same shape.
#[repr(C)]
pub struct Tagged {
    pub kind: Word,
    pub value: *mut u8,
    pub len: Word,
}

#[repr(C)]
pub struct FunctionList {
    pub version: [u8; 2],
    pub functions: [*const (); 68],
}

/// Text as the structures have it: filled up with spaces.
pub fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|index| *text.as_bytes().get(index).unwrap_or(&b' '))
}
