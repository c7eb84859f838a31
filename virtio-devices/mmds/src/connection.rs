//! One TCP connection: a request, its reply, and the end.
//!
//! smoltcp's buffers are ordinary heap, so nothing secret may rest in them. What arrives is taken out
//! and wiped at once. What smoltcp sends, and keeps for sending again, is only zeros of the reply's
//! length: the bytes go from the sealed slot into each segment as it leaves.

use std::ops::Range;

use smoltcp::iface::{SocketHandle, SocketSet};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::Duration;
use smoltcp::wire::{IpEndpoint, TcpSeqNumber};

use crate::store::{MAX_REQUEST, Open};
use crate::{Error, Store, Version, http};

pub(crate) const PORT: u16 = 80;
const SEND_WINDOW: usize = 32 << 10;
/// A guest that is silent for this long loses its connection.
const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) struct Connection {
    pub(crate) socket: SocketHandle,
    pub(crate) guest: IpEndpoint,
    slot: Range<usize>,
    /// How many bytes of the slot have been written.
    used: usize,
    /// The number of the guest's next byte.
    expected: TcpSeqNumber,
    /// The number of the reply's first byte, once our SYN has left.
    pub(crate) reply_start: Option<TcpSeqNumber>,
    progress: Progress,
}

#[derive(Clone, Copy)]
enum Progress {
    /// The slot has this many bytes of the request.
    Reading(usize),
    /// The slot has the reply, of which smoltcp has been told of `queued` bytes.
    Replying { len: usize, queued: usize },
}

impl Connection {
    /// For the SYN that `guest` has sent with the number `syn`.
    pub(crate) fn new(
        sockets: &mut SocketSet<'static>,
        guest: IpEndpoint,
        syn: TcpSeqNumber,
        slot: Range<usize>,
    ) -> Self {
        let buffer = |len| SocketBuffer::new(vec![0; len]);
        let mut socket = Socket::new(buffer(MAX_REQUEST), buffer(SEND_WINDOW));
        socket.listen(PORT).expect("the socket is new");
        socket.set_timeout(Some(PATIENCE));
        socket.set_ack_delay(None);
        socket.set_nagle_enabled(false);
        // As in Firecracker, so that the guest does not route a reply on, to a container say.
        socket.set_hop_limit(Some(1));
        Self {
            socket: sockets.add(socket),
            guest,
            slot,
            used: 0,
            expected: syn + 1,
            reply_start: None,
            progress: Progress::Reading(0),
        }
    }

    /// Whether data from `number` on leaves no gap, behind which it would wait in smoltcp's buffer.
    pub(crate) fn is_in_order(&self, number: TcpSeqNumber) -> bool {
        number <= self.expected
    }

    /// Takes what has arrived, and sends as much of the reply as there is room for.
    pub(crate) fn serve(&mut self, socket: &mut Socket<'_>, store: &Store, version: Version) {
        if socket.can_recv()
            && store
                .open(|store| self.read(socket, store, version))
                .is_err()
        {
            // A lock has come between. The guest finds a reset after it.
            return socket.abort();
        }
        match &mut self.progress {
            Progress::Reading(_) if socket.state() == State::CloseWait => socket.close(),
            Progress::Reading(_) => {}
            Progress::Replying { len, queued } => {
                while let Ok(count @ 1..) = socket.send(|zeros| {
                    let count = zeros.len().min(*len - *queued);
                    (count, count)
                }) {
                    *queued += count;
                }
                if queued == len {
                    socket.close();
                }
            }
        }
    }

    fn read(
        &mut self,
        socket: &mut Socket<'_>,
        store: &mut Open<'_>,
        version: Version,
    ) -> Result<(), Error> {
        let mut new = Vec::new();
        let mut take = |bytes: &mut [u8]| {
            new.extend_from_slice(bytes);
            bytes.fill(0);
            (bytes.len(), ())
        };
        while socket.can_recv() && socket.recv(&mut take).is_ok() {}
        self.expected += new.len();
        let Progress::Reading(before) = self.progress else {
            return Ok(());
        };
        let mut request = vec![0; before];
        store.memory().read(self.slot.start, &mut request)?;
        request.extend(new);
        let (progress, bytes) = match http::answer(&request, version, store)? {
            None => (Progress::Reading(request.len()), request),
            Some(reply) => {
                let len = reply.len();
                (Progress::Replying { len, queued: 0 }, reply)
            }
        };
        let (len, limit) = (bytes.len(), self.slot.len());
        if len > limit {
            return Err(Error::TooLarge { len, limit });
        }
        store.memory().write(self.slot.start, &bytes)?;
        (self.progress, self.used) = (progress, self.used.max(len));
        Ok(())
    }

    /// Where in the memory the `len` bytes from `number` on are, if they are of the reply.
    pub(crate) fn place_of(&self, number: TcpSeqNumber, len: usize) -> Option<usize> {
        let Progress::Replying { queued, .. } = self.progress else {
            return None;
        };
        let offset = usize::try_from(number.0.wrapping_sub(self.reply_start?.0)).ok()?;
        (offset + len <= queued).then_some(self.slot.start + offset)
    }

    /// So that what the host has since deleted from the document does not live on here.
    pub(crate) fn clear_slot(&self, store: &Store) {
        // It fails only under a lock, which has sealed the slot.
        let _ = store.open(|store| store.memory().write(self.slot.start, &vec![0; self.used]));
    }
}
