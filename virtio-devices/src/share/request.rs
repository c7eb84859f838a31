//! One chain: a FUSE request, and room for its reply (5.11.6.1).

use std::mem::offset_of;
use std::sync::atomic::Ordering::SeqCst;

use fuse_backend_rs::abi::fuse_abi::InHeader;
use memory_backend::{Buffer, MAX_BUFFER, Memory};

use super::message::{Effect, Fields, IN_HEADER, OUT_HEADER, operation};
use super::session::Session;
use crate::chain::Chain;
use crate::fault::Fault;

/// Enough for the reply to any request that has an effect.
const SMALL_REPLY: usize = 256;

/// The reply to a request that has had its effect, which a lock has kept from the guest. It has only
/// what the host knows of its own files.
pub(super) type Unsent = Option<Vec<u8>>;

/// Returns the bytes written to the chain. After a lock, call it again with the same chain.
pub(super) fn serve(
    session: &mut Session,
    memory: &dyn Memory,
    chain: &mut Chain,
    unsent: &mut Unsent,
) -> Result<usize, Fault> {
    if unsent.is_none() {
        let len = chain.readable.len();
        if !(IN_HEADER..=MAX_BUFFER - OUT_HEADER).contains(&len) {
            return Err(Fault::Driver("a file request of an impossible length"));
        }
        let room = chain.writable.len().clamp(OUT_HEADER, MAX_BUFFER - len);
        let mut buffer = memory.buffer(len + room)?;
        chain.readable.load(&mut buffer, 0..len)?;
        let number = buffer.u32_at(offset_of!(InHeader, opcode))?;
        if operation(number).is_none_or(|(_, effect)| effect == Effect::None) {
            let (request, reply) = buffer.split_at_mut(len);
            let written = session.answer(request, reply).min(chain.writable.len());
            chain.writable.store(&mut buffer, len..len + written)?;
            return Ok(written);
        }
        *unsent = Some(serve_once(session, buffer, len)?);
    }
    let reply = unsent.as_deref().unwrap_or_default();
    // A request to forget has no room for a reply, and needs none.
    let written = reply.len().min(chain.writable.len());
    let mut buffer = memory.buffer(written)?;
    buffer.copy_from_slice(&reply[..written]);
    chain.writable.store(&mut buffer, 0..written)?;
    *unsent = None;
    Ok(written)
}

/// No lock or wipe changes the request meanwhile, since zeros would then be written, or another
/// file removed.
fn serve_once(session: &mut Session, mut buffer: Buffer<'_>, len: usize) -> Result<Vec<u8>, Fault> {
    session.share.is_busy.store(true, SeqCst);
    let reply = buffer.spare_from_wipes().map(|()| {
        let mut reply = [0; SMALL_REPLY];
        let written = session.answer(&mut buffer[..len], &mut reply);
        reply[..written].to_vec()
    });
    drop(buffer);
    session.share.is_busy.store(false, SeqCst);
    Ok(reply?)
}
