//! The variables that make a sandbox's programs trust the proxy's CA, and start without a real key.

use agent_api::{Injection, JAVA_OPTIONS, PLACEHOLDER};
use agent_policy::Policy;
use agent_proxy::trust_files::{BUNDLE_FILE, CA_FILE, KEYSTORE_FILE};

use super::{Error, ProxyService, Running};

/// The variables that replace a program's own CA bundle.
const BUNDLE: [&str; 8] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];

impl ProxyService {
    /// What a container of this policy needs, if anything. It blocks, as it starts the proxy if necessary.
    pub fn injection(&self, policy: &Policy) -> Result<Option<Injection>, Error> {
        Ok(if policy.terminates_tls() { self.running()?.injection(policy) } else { None })
    }
}

impl Running {
    pub(super) fn injection(&self, policy: &Policy) -> Option<Injection> {
        let path = |file| self.trust.join(file).display().to_string();
        let trust = BUNDLE.map(|name| (name, path(BUNDLE_FILE))).into_iter().chain([
            ("NODE_EXTRA_CA_CERTS", path(CA_FILE)),
            (JAVA_OPTIONS, format!("-Djavax.net.ssl.trustStore={}", path(KEYSTORE_FILE))),
        ]);
        let placeholders = (policy.credentials.iter())
            .filter_map(|credential| Some((credential.value.variable.as_deref()?, PLACEHOLDER.to_owned())));
        let variables = trust.chain(placeholders).map(|(name, value)| (name.to_owned(), value)).collect();
        policy.terminates_tls().then(|| Injection { variables, trust_directory: self.trust.clone() })
    }
}
