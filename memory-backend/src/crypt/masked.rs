//! How tests get secrets, so that a search for them does not find the test's own copies.

/// The real secrets of a memory. Each is under [`mask`], so that these are no copies of them.
#[derive(Default)]
pub struct Secrets {
    /// The memory's key, from which the sections' keys are derived.
    pub root: Vec<u8>,
    /// The start of the prekey, or the secret that the TPM or the CPU wants to see.
    pub root_secret: Vec<u8>,
    /// The salt of each section that has a key.
    pub salts: Vec<Vec<u8>>,
    /// Those keys, warm or cold.
    pub keys: Vec<Vec<u8>>,
}

/// Hides `bytes` from a search, or reveals them again.
pub fn mask(bytes: &[u8]) -> Vec<u8> {
    bytes.iter().map(|byte| byte ^ 0xA5).collect()
}
