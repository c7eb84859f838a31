//! Weighs what the program would hold against its limit.

use std::fmt::{self, Display};

use super::holdings::{self, Claim, Holdings};
use super::survey;
use crate::hooks::context::{ask, complain, context};
use crate::mailbox::Request;
use crate::sys::PAGE_SIZE;

pub fn is_limited() -> bool {
    !context().settings.allow_unprotected
}

/// Returns whether the program stays within its limit. If not, the user is told.
pub fn admit(claim: Claim) -> bool {
    if !is_limited() || holdings::with(|holdings| holdings.cover(claim)) {
        return true;
    }
    let clear = ask(Request::ClearPages);
    let limit = clear.unwrap_or(0).cast_unsigned();
    let Err(total) = holdings::with(|holdings| weigh(holdings, claim, limit)) else {
        return true;
    };
    complain(format_args!(
        "will not let the program hold {} of shared memory, which stays plaintext: the limit is one \
         Clear, {}. Run it in a container, where all memory is encrypted; or share less, raise \
         --clear-pages, or lift the limit with --allow-unprotected",
        Size(total),
        Size(limit)
    ));
    false
}

/// The error is what the program would hold.
fn weigh(holdings: &mut Holdings, claim: Claim, limit: usize) -> Result<(), usize> {
    let mut wanted = match claim {
        Claim::Held => None,
        Claim::Mapped(object) | Claim::Object(object) => Some(object),
        Claim::Remap(address, len) => match survey::mapped_at(holdings, address, len) {
            None => return Ok(()),
            window => window,
        },
    };
    if survey::update(holdings) && matches!(claim, Claim::Mapped(_)) {
        // It has been found under its real name.
        wanted = None;
    }
    holdings.admit(wanted, limit)
}

struct Size(usize);

impl Display for Size {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.saturating_mul(PAGE_SIZE >> 10) {
            kib @ ..10_240 => write!(out, "{kib} KiB"),
            kib => write!(out, "{} MiB", kib.div_ceil(1024)),
        }
    }
}
