//! The compressions that Linux's images and initrds commonly have.

use std::io::Read;

/// What `stream` unpacks to, if it starts as one of them does.
pub(super) fn decoder<'a>(stream: &'a [u8]) -> Option<Box<dyn Read + 'a>> {
    Some(match stream {
        [0x28, 0xB5, 0x2F, 0xFD, ..] => Box::new(zstd::Decoder::with_buffer(stream).ok()?),
        [0x02, 0x21, 0x4C, 0x18, ..] => Box::new(lz4_flex::frame::FrameDecoder::new(stream)),
        [0xFD, b'7', b'z', b'X', ..] => Box::new(lzma_rust2::XzReader::new(stream, false)),
        [0x1F, 0x8B, ..] => Box::new(flate2::read::GzDecoder::new(stream)),
        _ => return None,
    })
}
