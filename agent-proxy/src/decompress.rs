//! Streaming decoders for the compression formats that servers use.

use std::{io::Write, sync::Arc};

use brotli_decompressor::{BrotliDecompressStream, BrotliResult, BrotliState, StandardAlloc};
use bytes::{Buf, Bytes};
use flate2::{Decompress, FlushDecompress, Status, write::MultiGzDecoder};
use hyper::{HeaderMap, header::HeaderName};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{
    body::{Filter, Unsearchable},
    headers,
    limits::DECODED_PIECE_BYTES,
};

/// The encodings that an error may name. Any other name could be the secret.
const UNSUPPORTED: [&str; 6] = ["zstd", "snappy", "lz4", "compress", "dcb", "dcz"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Coding {
    Gzip,
    Deflate,
    Brotli,
}

impl Coding {
    /// Removes the header, and returns the encodings that it lists, in the order in which they were applied.
    pub fn take_from(headers: &mut HeaderMap, name: HeaderName) -> Result<Vec<Self>, Unsearchable> {
        let items = headers::items(headers, name.clone());
        headers.remove(name);
        let parse = |item: &String| match item.as_str() {
            "" | "identity" => None,
            "gzip" | "x-gzip" => Some(Ok(Self::Gzip)),
            "deflate" => Some(Ok(Self::Deflate)),
            "br" => Some(Ok(Self::Brotli)),
            other => Some(Err(Unsearchable::Coding(
                UNSUPPORTED.into_iter().find(|&known| known == other).unwrap_or("an unknown encoding"),
            ))),
        };
        items.iter().filter_map(parse).collect()
    }

    pub fn corrupt(self) -> Unsearchable {
        Unsearchable::Corrupt(match self {
            Self::Gzip => "gzip",
            Self::Deflate => "deflate",
            Self::Brotli => "br",
        })
    }
}

/// A part of a sandbox's memory quota for decoding, in bytes. It is returned on drop.
pub struct Reservation {
    quota: Arc<Semaphore>,
    permits: Vec<OwnedSemaphorePermit>,
}

impl Reservation {
    pub fn empty(quota: &Arc<Semaphore>) -> Self {
        Self { quota: Arc::clone(quota), permits: Vec::new() }
    }

    /// Fails at once if the quota is used up, since responses that waited for each other's memory would never end.
    pub fn grow_to(&mut self, bytes: usize) -> Result<(), Unsearchable> {
        let more = bytes.saturating_sub(self.permits.iter().map(OwnedSemaphorePermit::num_permits).sum());
        if more > 0 {
            let more = u32::try_from(more).map_err(|_| Unsearchable::Memory)?;
            let permit = Arc::clone(&self.quota).try_acquire_many_owned(more);
            self.permits.push(permit.map_err(|_| Unsearchable::Memory)?);
        }
        Ok(())
    }
}

enum State {
    Gzip(Box<MultiGzDecoder<Vec<u8>>>),
    Deflate(Decompress),
    Brotli(Box<BrotliState<StandardAlloc, StandardAlloc, StandardAlloc>>),
    Ended,
}

pub struct Decoder {
    coding: Coding,
    /// None until the first byte. An empty body is valid in every encoding.
    state: Option<State>,
    window: Reservation,
}

impl Decoder {
    pub fn new(coding: Coding, quota: &Arc<Semaphore>) -> Self {
        Self { coding, state: None, window: Reservation::empty(quota) }
    }

    fn start(&self, first_byte: u8) -> State {
        match self.coding {
            Coding::Gzip => State::Gzip(Box::new(MultiGzDecoder::new(Vec::new()))),
            // `deflate` means the zlib format, but some servers leave out its header.
            Coding::Deflate => State::Deflate(Decompress::new(first_byte & 0x8f == 0x08)),
            // The strict decoder refuses a window of more than 16 MiB.
            Coding::Brotli => State::Brotli(Box::new(BrotliState::new_strict(
                StandardAlloc::default(),
                StandardAlloc::default(),
                StandardAlloc::default(),
            ))),
        }
    }
}

impl Filter for Decoder {
    fn step(&mut self, input: &mut Bytes) -> Result<Bytes, Unsearchable> {
        if let (None, Some(&first_byte)) = (&self.state, input.first()) {
            self.state = Some(self.start(first_byte));
        }
        let corrupt = self.coding.corrupt();
        let (mut consumed, mut output, mut has_ended) = (0, Vec::new(), false);
        match &mut self.state {
            None | Some(State::Ended) => {}
            Some(State::Gzip(decoder)) => {
                // One write decodes at most a buffer's worth.
                consumed = decoder.write(input).map_err(|_| corrupt)?;
                decoder.flush().map_err(|_| corrupt)?;
                output = std::mem::take(decoder.get_mut());
            }
            Some(State::Deflate(decoder)) => {
                output.reserve_exact(DECODED_PIECE_BYTES);
                let before = decoder.total_in();
                let status = decoder.decompress_vec(input, &mut output, FlushDecompress::None);
                has_ended = status.map_err(|_| corrupt)? == Status::StreamEnd;
                consumed = (decoder.total_in() - before) as usize;
            }
            Some(State::Brotli(decoder)) => {
                output.resize(DECODED_PIECE_BYTES, 0);
                let (mut unread, mut room, mut written) = (input.len(), output.len(), 0);
                let result = BrotliDecompressStream(
                    &mut unread,
                    &mut consumed,
                    input,
                    &mut room,
                    &mut written,
                    &mut output,
                    &mut 0,
                    decoder,
                );
                if matches!(result, BrotliResult::ResultFailure) {
                    return Err(corrupt);
                }
                has_ended = matches!(result, BrotliResult::ResultSuccess);
                output.truncate(written);
                self.window.grow_to(decoder.ringbuffer_size.unsigned_abs() as usize)?;
            }
        }
        if has_ended {
            self.state = Some(State::Ended);
        } else if !input.is_empty() && consumed == 0 && output.is_empty() {
            return Err(corrupt);
        }
        input.advance(consumed);
        // A small piece may wait long for the client, and must not keep a whole buffer meanwhile.
        output.shrink_to_fit();
        Ok(output.into())
    }

    fn finish(&mut self) -> Result<Bytes, Unsearchable> {
        match self.state.take() {
            None | Some(State::Ended) => Ok(Bytes::new()),
            Some(State::Gzip(decoder)) => {
                decoder.finish().map(Bytes::from).map_err(|_| self.coding.corrupt())
            }
            Some(State::Deflate(_) | State::Brotli(_)) => Err(self.coding.corrupt()),
        }
    }
}

/// Cuts decoded data into pieces of one size. Otherwise their sizes would show how well each read had compressed, and
/// so whether the client's own text in the response matches part of the secret.
#[derive(Default)]
pub struct EvenPieces(Vec<u8>);

impl Filter for EvenPieces {
    fn step(&mut self, input: &mut Bytes) -> Result<Bytes, Unsearchable> {
        self.0.extend_from_slice(&input.split_to(input.len().min(DECODED_PIECE_BYTES - self.0.len())));
        if self.0.len() == DECODED_PIECE_BYTES { self.finish() } else { Ok(Bytes::new()) }
    }

    fn finish(&mut self) -> Result<Bytes, Unsearchable> {
        Ok(std::mem::take(&mut self.0).into())
    }
}
