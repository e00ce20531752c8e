//! Proxy tokens. A token holds an expiry, a nonce, and an HMAC over those and a subject. It does not hold the subject.
//!
//! The subject is taken from the sandbox that presents the token, so the HMAC is invalid in any other sandbox.

use std::time::{Duration, SystemTime};

use agent_api::SandboxRef;
use base64::{
    Engine,
    engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD},
};
use hyper::{HeaderMap, header};
use ring::{
    hmac,
    rand::{SecureRandom, SystemRandom},
};
use serde::{Deserialize, Serialize};

pub const KEY_BYTES: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    #[error("the token was not made for this sandbox")]
    WrongSandbox,
    #[error("the token has expired")]
    Expired,
    #[error("the token belongs to an earlier sandbox of this name")]
    Pinned,
    #[error("too many tokens are in use")]
    TooMany,
}

pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("getrandom does not fail on a supported kernel");
    bytes
}

/// The time `span` from now, in milliseconds since the epoch.
pub fn time_in(span: Duration) -> u64 {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    now.saturating_add(span).as_millis().try_into().unwrap_or(u64::MAX)
}

/// The password in `Proxy-Authorization: Basic`.
pub fn presented(headers: &HeaderMap) -> Option<String> {
    let (scheme, pair) = headers.get(header::PROXY_AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let pair = String::from_utf8(STANDARD.decode(pair.trim()).ok()?).ok()?;
    let (_, password) = pair.split_once(':')?;
    (scheme.eq_ignore_ascii_case("basic") && !password.is_empty()).then(|| password.to_owned())
}

pub struct Signer(hmac::Key);

impl Signer {
    pub fn new(key: [u8; KEY_BYTES]) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, &key))
    }

    pub fn sign(&self, subject: &str, lifetime: Duration) -> String {
        let claims = [time_in(lifetime).to_be_bytes(), random()].concat();
        let signature = hmac::sign(&self.0, &[&claims, subject.as_bytes()].concat());
        URL_SAFE_NO_PAD.encode([&claims, signature.as_ref()].concat())
    }

    pub fn verify(&self, token: &str, sandbox: &SandboxRef) -> Option<TokenClaims> {
        let bytes = URL_SAFE_NO_PAD.decode(token).ok()?;
        let (expiry, rest) = bytes.split_first_chunk()?;
        let (nonce, signature) = rest.split_first_chunk()?;
        let is_for = |subject: &str| {
            let signed = [&expiry[..], &nonce[..], subject.as_bytes()].concat();
            !subject.is_empty() && hmac::verify(&self.0, &signed, signature).is_ok()
        };
        let is_genuine = is_for(&sandbox.name) || is_for(&sandbox.title());
        is_genuine
            .then(|| TokenClaims { expiry: u64::from_be_bytes(*expiry), nonce: u64::from_be_bytes(*nonce) })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TokenClaims {
    pub expiry: u64,
    nonce: u64,
}

/// What a client has to show for the use of its policy's credentials.
#[derive(Clone)]
pub enum Pass {
    /// It was configured with the proxy, and sent this token.
    Token(Option<String>),
    /// The kernel redirected it, so it needs no token.
    Redirected,
}
