//! Secrets are fetched for each request. They are remembered after rotation, since a server may still echo them.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex},
    time::Instant,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use hyper::{
    HeaderMap,
    header::{HeaderName, HeaderValue},
};

use super::{
    Credential, Error, SecretSource, SecretText,
    encodings::SecretEncodings,
    headers,
    limits::{REMEMBERED_CREDENTIALS, REMEMBERED_SECRETS, SHORTEST_SECRET},
    lock,
};

const KEY_HEADERS: &[&str] = &["api-key", "authorization", "x-api-key", "x-goog-api-key"];

pub struct Secret {
    header: HeaderName,
    value: HeaderValue,
    removed_headers: &'static [&'static str],
    /// The texts to redact from responses.
    texts: Vec<String>,
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Secret").field("header", &self.header).finish_non_exhaustive()
    }
}

impl Secret {
    pub(super) fn new(credential: &Credential, text: &SecretText) -> Result<Self, Error> {
        let (Credential { header, prefix, username, .. }, secret) = (credential, text.expose());
        let header = HeaderName::try_from(header)
            .ok()
            .filter(|name| !headers::is_hop_by_hop(name) && !headers::MANAGED.contains(&name.as_str()))
            .ok_or_else(|| Error::Header(header.clone()))?;
        let mut texts = vec![secret.to_owned()];
        // A source may hold `Bearer` followed by the token, and a server may echo the token alone.
        let last_word = secret.rsplit_once(' ').map(|(_, word)| word);
        texts.extend(last_word.filter(|word| word.len() >= SHORTEST_SECRET).map(str::to_owned));
        let value = match username {
            Some(username) => {
                let pair = STANDARD.encode(format!("{username}:{secret}"));
                texts.push(pair.clone());
                format!("Basic {pair}")
            }
            None => format!("{prefix}{secret}"),
        };
        let mut value = HeaderValue::try_from(value).map_err(|_| Error::Prefix)?;
        value.set_sensitive(true);
        let removed_headers = if credential.is_only_key { KEY_HEADERS } else { &[] };
        Ok(Self { header, value, removed_headers, texts })
    }

    /// Sets the header, replacing every value that the client sent in it.
    pub(super) fn inject(&self, headers: &mut HeaderMap) {
        headers::remove(headers, &[&self.header.as_str().replace('_', "-")]);
        headers::remove(headers, self.removed_headers);
        headers.insert(&self.header, self.value.clone());
    }
}

struct History {
    /// The texts of each secret, the newest first.
    secrets: Vec<Vec<String>>,
    encodings: Arc<SecretEncodings>,
    used: Instant,
}

/// The recent secrets of each source, for each user name that they were paired with.
#[derive(Default)]
pub struct SecretStore(Mutex<HashMap<(SecretSource, Option<String>), History>>);

impl SecretStore {
    /// Returns the current secret, with a matcher for it and its predecessors.
    pub async fn fetch(&self, credential: &Credential) -> Result<(Secret, Arc<SecretEncodings>), Error> {
        let secret = Secret::new(credential, &credential.source.current().await?)?;
        let key = (credential.source.clone(), credential.username.clone());
        let mut histories = lock(&self.0);
        let (secrets, encodings) = match histories.remove(&key) {
            Some(known) if known.secrets.contains(&secret.texts) => (known.secrets, known.encodings),
            known => {
                let mut secrets = known.map(|known| known.secrets).unwrap_or_default();
                secrets.insert(0, secret.texts.clone());
                secrets.truncate(REMEMBERED_SECRETS);
                let encodings = SecretEncodings::of(secrets.iter().flatten().map(String::as_str));
                (secrets, Arc::new(encodings))
            }
        };
        if histories.len() >= REMEMBERED_CREDENTIALS {
            let oldest = histories.values().map(|history| history.used).min();
            histories.retain(|_, history| Some(history.used) != oldest);
        }
        histories.insert(key, History { secrets, encodings: Arc::clone(&encodings), used: Instant::now() });
        Ok((secret, encodings))
    }
}
