//! A descriptor chain that has been checked from end to end (2.7.4, 2.7.5).

use std::collections::VecDeque;
use std::ops::Range;

use memory_backend::{AccessError, Buffer, Origin};
use virtio_queue::DescriptorChain;
use vm_memory::GuestMemoryMmap;

use crate::GuestRam;
use crate::fault::Fault;

pub(crate) struct Chain {
    pub(crate) head: u16,
    pub(crate) readable: Segments,
    pub(crate) writable: Segments,
}

impl Chain {
    /// Copies the descriptors out once, so that the guest cannot change them after the checks.
    pub(crate) fn parse(
        descriptors: DescriptorChain<&GuestMemoryMmap>,
        ram: &GuestRam,
    ) -> Result<Self, Fault> {
        let head = descriptors.head_index();
        let (mut readable, mut writable) = (Segments::default(), Segments::default());
        // The iterator ends in silence at a loop or a bad index; only a last descriptor may end it.
        let mut is_whole = false;
        for descriptor in descriptors {
            let len = descriptor.len() as usize;
            let offset = (ram.offset(descriptor.addr().0, len))
                .ok_or(Fault::Driver("a descriptor that points outside RAM"))?;
            if descriptor.is_write_only() {
                writable.push(offset..offset + len);
            } else if writable.ranges.is_empty() {
                readable.push(offset..offset + len);
            } else {
                return Err(Fault::Driver("a readable descriptor after a writable one"));
            }
            is_whole = !descriptor.has_next();
        }
        if !is_whole {
            return Err(Fault::Driver("a descriptor chain with no end"));
        }
        Ok(Self {
            head,
            readable,
            writable,
        })
    }
}

/// Ranges of the memory, used up from the front as one stream of bytes.
#[derive(Clone, Default)]
pub(crate) struct Segments {
    ranges: VecDeque<Range<usize>>,
    len: usize,
}

impl Segments {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    fn push(&mut self, range: Range<usize>) {
        self.len += range.len();
        self.ranges.push_back(range);
    }

    pub(crate) fn ranges(&self) -> impl Iterator<Item = &Range<usize>> {
        self.ranges.iter()
    }

    /// Takes off the last byte, and returns its offset in the memory.
    pub(crate) fn pop_last_byte(&mut self) -> Option<usize> {
        self.len = self.len.saturating_sub(1);
        self.ranges.iter_mut().rev().find_map(Range::next_back)
    }

    /// Fills `part` of `buffer` from the front.
    pub(crate) fn load(
        &mut self,
        buffer: &mut Buffer<'_>,
        part: Range<usize>,
    ) -> Result<(), Fault> {
        self.consume(part, |part, offset| buffer.load(part, offset))
    }

    /// Writes `part` of `buffer` to the front.
    pub(crate) fn store(
        &mut self,
        buffer: &mut Buffer<'_>,
        part: Range<usize>,
    ) -> Result<(), Fault> {
        self.consume(part, |part, offset| buffer.store(part, offset))
    }

    /// The same for bytes of a public file.
    pub(crate) fn store_public(
        &mut self,
        buffer: &mut Buffer<'_>,
        part: Range<usize>,
    ) -> Result<(), Fault> {
        self.consume(part, |part, offset| {
            buffer.store_public(part, offset, Origin::File)
        })
    }

    fn consume(
        &mut self,
        mut part: Range<usize>,
        mut copy: impl FnMut(Range<usize>, usize) -> Result<(), AccessError>,
    ) -> Result<(), Fault> {
        while !part.is_empty() {
            let segment =
                (self.ranges.front_mut()).ok_or(Fault::Driver("a request that is too short"))?;
            let len = segment.len().min(part.len());
            copy(part.start..part.start + len, segment.start)?;
            part.start += len;
            segment.start += len;
            self.len -= len;
            if Range::is_empty(segment) {
                self.ranges.pop_front();
            }
        }
        Ok(())
    }
}
