//! One buffer to fill with random bytes (5.4.6).

use memory_backend::Memory;

use super::backend;
use crate::chain::Chain;
use crate::fault::Fault;

/// A device may fill less than the whole buffer.
const MAX_BYTES: usize = 64 << 10;

/// Returns the bytes written to the chain.
pub(super) fn serve(memory: &dyn Memory, chain: &mut Chain) -> Result<usize, Fault> {
    let len = chain.writable.len().min(MAX_BYTES);
    let mut random = memory.buffer(len)?;
    backend::fill(&mut random)?;
    chain.writable.store(&mut random, 0..len)?;
    Ok(len)
}
