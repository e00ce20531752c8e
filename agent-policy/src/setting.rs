//! A key of a policy that has one value, as reports and `replay` see it.

use serde::Serialize;

pub struct Setting {
    pub key: &'static str,
    /// As a file writes it. `None` if it was left out.
    pub value: Option<String>,
    /// A higher one allows more. That of a limit is the limit in force.
    pub laxness: u32,
    pub is_limit: bool,
    /// If what it allows leaves no event: completes "the policy ... are not recorded", for one that is stricter.
    pub blind_spot: Option<&'static str>,
}

impl Setting {
    /// `value` may be an `Option`.
    pub fn switch(key: &'static str, value: impl Serialize, is_lax: bool) -> Self {
        let value = serde_json::json!(value).as_str().map(str::to_owned);
        Self { key, value, laxness: is_lax.into(), is_limit: false, blind_spot: None }
    }

    pub fn limit(key: &'static str, written: Option<u32>, in_force: u32) -> Self {
        let blind_spot = Some("lowers a limit on processes, and their peaks");
        Self { key, value: written.map(word), laxness: in_force, is_limit: true, blind_spot }
    }

    pub fn with_blind_spot(self, blind_spot: &'static str) -> Self {
        Self { blind_spot: Some(blind_spot), ..self }
    }
}

/// A value as a file writes it.
pub fn word(value: impl Serialize) -> String {
    serde_json::json!(value).to_string().replace('"', "")
}
