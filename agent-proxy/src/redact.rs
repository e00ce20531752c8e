//! Redacts secrets from a response by overwriting them, which preserves its length.
//!
//! A secret may span two chunks of a body, so the end of each chunk is held back until the next arrives. If only an
//! end that is a prefix of a secret were held back, a client that gets its own text echoed could learn the secret
//! byte by byte from the chunk boundaries. So every unfinished word is held back, however long the upstream pauses.
//! A server-sent event or a line ends in a newline, and is never delayed. Nor is a message whose end the protocol marks.

use std::sync::Arc;

use bytes::Bytes;
use hyper::{
    HeaderMap,
    ext::ReasonPhrase,
    header::{HeaderName, HeaderValue},
    http::response::Parts,
};

use super::{encodings::SecretEncodings, headers, limits::HELD_WORD_BYTES};

const REDACTION_BYTE: u8 = b'*';

#[derive(Clone)]
pub struct Redactor {
    secrets: Vec<Arc<SecretEncodings>>,
    /// The held-back bytes, unmodified, because a second match may overlap one that is already redacted.
    held: Vec<u8>,
    /// The same bytes as they will go out.
    redacted: Vec<u8>,
    /// How many of them have gone out already. They are kept in case the next message has the rest of a secret.
    sent: usize,
}

impl Redactor {
    pub fn new(secrets: Vec<Arc<SecretEncodings>>) -> Self {
        Self { secrets, held: Vec::new(), redacted: Vec::new(), sent: 0 }
    }

    /// Takes the next chunk, and returns the bytes that can be sent.
    pub fn push(&mut self, piece: &[u8]) -> Bytes {
        self.append(piece);
        // Rounded up, because the exact length would reveal how many of a secret's characters need escaping.
        let most = self.longest().next_power_of_two().max(HELD_WORD_BYTES);
        let word = self.last_word(&self.held[self.sent..], most);
        self.release(self.held.len() - word)
    }

    /// Takes the last chunk of a message, and returns all that is left of the message.
    pub fn end_message(&mut self, piece: &[u8]) -> Bytes {
        self.append(piece);
        self.finish()
    }

    pub fn finish(&mut self) -> Bytes {
        self.release(self.held.len())
    }

    pub fn held_back(&self) -> usize {
        self.held.len() - self.sent
    }

    fn append(&mut self, piece: &[u8]) {
        self.held.extend_from_slice(piece);
        self.redacted.extend_from_slice(piece);
        overwrite_secrets(&self.secrets, &self.held, &mut self.redacted);
    }

    fn longest(&self) -> usize {
        self.secrets.iter().map(|encodings| encodings.longest).max().unwrap_or(0)
    }

    /// The length of the unfinished word at the end of the bytes, up to `most`.
    fn last_word(&self, bytes: &[u8], most: usize) -> usize {
        let has_space = self.secrets.iter().any(|encodings| encodings.has_space);
        let is_in_word = |byte: &&u8| byte.is_ascii_graphic() || (has_space && **byte == b' ');
        bytes.iter().rev().take(most).take_while(is_in_word).count()
    }

    fn release(&mut self, end: usize) -> Bytes {
        let kept = self.last_word(&self.held[..end], self.longest());
        self.held.drain(..end - kept);
        let rest = self.redacted[end - kept..].to_vec();
        let start = std::mem::replace(&mut self.sent, kept);
        Bytes::from(std::mem::replace(&mut self.redacted, rest)).slice(start..end)
    }

    pub fn redact_head(&self, head: &mut Parts) {
        self.redact_headers(&mut head.headers);
        if head.extensions.get::<ReasonPhrase>().is_some_and(|reason| self.is_in(reason.as_bytes())) {
            head.extensions.remove::<ReasonPhrase>();
        }
    }

    pub fn redact_headers(&self, headers: &mut HeaderMap) {
        headers::remove_if(headers, |name| self.is_in(name.as_ref()));
        // gRPC's binary values are base64, and a client fails the call if it cannot decode one.
        let is_binary = |name: &HeaderName| name.as_str().ends_with("-bin");
        let binary = headers.iter().filter(|(name, value)| is_binary(name) && self.is_in(value.as_bytes()));
        for name in Vec::from_iter(binary.map(|(name, _)| name.clone())) {
            headers.remove(name);
        }
        for value in headers.values_mut().filter(|value| self.is_in(value.as_bytes())) {
            let mut redacted = value.as_bytes().to_vec();
            overwrite_secrets(&self.secrets, value.as_bytes(), &mut redacted);
            *value = HeaderValue::from_bytes(&redacted).unwrap_or(HeaderValue::from_static(""));
        }
    }

    fn is_in(&self, bytes: &[u8]) -> bool {
        self.secrets.iter().any(|encodings| encodings.found_in(bytes).next().is_some())
    }
}

fn overwrite_secrets(secrets: &[Arc<SecretEncodings>], original: &[u8], copy: &mut [u8]) {
    for found in secrets.iter().flat_map(|encodings| encodings.found_in(original)) {
        copy[found].fill(REDACTION_BYTE);
    }
}
