//! The places in a kernel that hold its own virtual addresses (Linux: `arch/x86/tools/relocs.c`).

use super::{BootFile, Problem, Segment};

/// The low half of the virtual address to which the physical address 0 is linked.
const KERNEL_MAP: u32 = 0x8000_0000;

#[derive(Clone, Copy)]
enum Kind {
    Address64,
    /// A distance from the code to something that stays. Linux 6.15 has done away with these.
    Inverse32,
    Address32,
}

impl Kind {
    fn len(self) -> u64 {
        if let Self::Address64 = self { 8 } else { 4 }
    }
}

/// By their offsets in the ELF file, in rising order.
pub(super) struct Relocations(Vec<(u64, Kind)>);

impl Relocations {
    /// `lists` has one list for each kind, each after a zero.
    pub(super) fn parse(lists: &[u8], segments: &[Segment]) -> Option<Self> {
        let ([[0, 0, 0, 0], words @ ..], []) = lists.as_chunks::<4>() else {
            return None;
        };
        let lists: Vec<_> = words.split(|word| *word == [0; 4]).take(4).collect();
        let kinds: &[_] = match lists.len() {
            2 => &[Kind::Address64, Kind::Address32],
            3 => &[Kind::Address64, Kind::Inverse32, Kind::Address32],
            _ => return None,
        };
        let mut all = Vec::with_capacity(words.len());
        for (list, &kind) in lists.into_iter().zip(kinds) {
            for &word in list {
                let address = u64::from(u32::from_le_bytes(word).checked_sub(KERNEL_MAP)?);
                let in_file = |Segment {
                                   part,
                                   address: start,
                                   ..
                               }: &Segment| {
                    let offset = part.start + address.checked_sub(*start)?;
                    (offset + kind.len() <= part.end).then_some(offset)
                };
                all.push((segments.iter().find_map(in_file)?, kind));
            }
        }
        all.sort_by_key(|&(offset, _)| offset);
        Some(Self(all))
    }

    /// Moves the addresses in `chunk`, which is a copy of `file` from `offset` on, by `shift`.
    pub(super) fn apply(
        &self,
        shift: u64,
        file: &BootFile,
        chunk: &mut [u8],
        offset: u64,
    ) -> Result<(), Problem> {
        let (end, first) = (
            offset + chunk.len() as u64,
            self.0.partition_point(|it| it.0 + 8 <= offset),
        );
        for &(at, kind) in self.0[first..].iter().take_while(|it| it.0 < end) {
            // From the file, since it may lie across two chunks.
            let new = match kind {
                Kind::Address64 => file.structure::<u64>(at)?.wrapping_add(shift),
                Kind::Address32 => u64::from(file.structure::<u32>(at)?).wrapping_add(shift),
                Kind::Inverse32 => u64::from(file.structure::<u32>(at)?).wrapping_sub(shift),
            };
            for (at, byte) in (at..at + kind.len()).zip(new.to_le_bytes()) {
                let index = at
                    .checked_sub(offset)
                    .and_then(|it| usize::try_from(it).ok());
                if let Some(place) = index.and_then(|index| chunk.get_mut(index)) {
                    *place = byte;
                }
            }
        }
        Ok(())
    }
}
