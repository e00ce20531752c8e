//! Overwrites secrets in a response, keeping its length.
//!
//! A secret may straddle two pieces of a body, so the end of each piece waits for the next. Were that only
//! an end which starts a secret, a client that has its own text echoed could learn the secret byte by byte,
//! from where the pieces are cut. So any unfinished word waits, however long the upstream pauses. An event
//! or a line ends in a newline, and never waits.

use std::sync::Arc;

use bytes::Bytes;
use hyper::{HeaderMap, ext::ReasonPhrase, header::HeaderValue, http::response::Parts};

use super::{forms::Forms, headers, limits::HELD_WORD_BYTES};

const MASK: u8 = b'*';

pub struct Scrubber {
    secrets: Vec<Arc<Forms>>,
    /// What waits, as it came: a second match may overlap one that is already masked.
    held: Vec<u8>,
    /// The same bytes as they will go out.
    masked: Vec<u8>,
}

impl Scrubber {
    pub fn new(secrets: Vec<Arc<Forms>>) -> Self {
        Self { secrets, held: Vec::new(), masked: Vec::new() }
    }

    /// Takes the next piece, and gives what can go out.
    pub fn push(&mut self, piece: &[u8]) -> Bytes {
        self.held.extend_from_slice(piece);
        self.masked.extend_from_slice(piece);
        mask(&self.secrets, &self.held, &mut self.masked);
        let longest = self.secrets.iter().map(|forms| forms.longest).max().unwrap_or(0);
        // Rounded, as the exact length would tell how many of a secret's characters need escapes.
        let most = longest.next_power_of_two().max(HELD_WORD_BYTES);
        let has_space = self.secrets.iter().any(|forms| forms.has_space);
        let is_in_word = |byte: &&u8| byte.is_ascii_graphic() || (has_space && **byte == b' ');
        let word = self.held.iter().rev().take(most).take_while(is_in_word).count();
        self.release(self.held.len() - word)
    }

    pub fn finish(&mut self) -> Bytes {
        self.release(self.held.len())
    }

    fn release(&mut self, length: usize) -> Bytes {
        self.held.drain(..length);
        let rest = self.masked.split_off(length);
        std::mem::replace(&mut self.masked, rest).into()
    }

    pub fn clean_head(&self, head: &mut Parts) {
        self.clean_headers(&mut head.headers);
        if head.extensions.get::<ReasonPhrase>().is_some_and(|reason| self.is_in(reason.as_bytes())) {
            head.extensions.remove::<ReasonPhrase>();
        }
    }

    pub fn clean_headers(&self, headers: &mut HeaderMap) {
        headers::remove_if(headers, |name| self.is_in(name.as_ref()));
        for value in headers.values_mut().filter(|value| self.is_in(value.as_bytes())) {
            let mut masked = value.as_bytes().to_vec();
            mask(&self.secrets, value.as_bytes(), &mut masked);
            *value = HeaderValue::from_bytes(&masked).unwrap_or(HeaderValue::from_static(""));
        }
    }

    fn is_in(&self, bytes: &[u8]) -> bool {
        self.secrets.iter().any(|forms| forms.found_in(bytes).next().is_some())
    }
}

fn mask(secrets: &[Arc<Forms>], original: &[u8], copy: &mut [u8]) {
    for found in secrets.iter().flat_map(|forms| forms.found_in(original)) {
        copy[found].fill(MASK);
    }
}
