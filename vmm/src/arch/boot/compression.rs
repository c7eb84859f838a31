//! The compressions that Linux's images and initrds commonly have.

use std::io::{BufRead, Read};

pub(super) const ZSTD: [u8; 4] = [0x28, 0xB5, 0x2F, 0xFD];
pub(super) const GZIP: [u8; 2] = [0x1F, 0x8B];

/// What `stream` unpacks to, if it starts as one of them does.
pub(super) fn decoder<'a>(mut stream: impl BufRead + 'a) -> Option<Box<dyn Read + 'a>> {
    Some(match *stream.fill_buf().ok()?.first_chunk()? {
        ZSTD => Box::new(zstd::Decoder::with_buffer(stream).ok()?),
        [0x02, 0x21, 0x4C, 0x18] => Box::new(lz4_flex::frame::FrameDecoder::new(stream)),
        [0xFD, b'7', b'z', b'X'] => Box::new(lzma_rust2::XzReader::new(stream, false)),
        start if start.starts_with(&GZIP) => Box::new(flate2::bufread::GzDecoder::new(stream)),
        _ => return None,
    })
}
