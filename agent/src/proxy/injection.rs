//! What a container is given: the variables that make its programs trust the proxy's CA and start without a real key,
//! `paddock why`, and what its profiles install.

use agent_api::{BindMount, Injection, JAVA_OPTIONS, PLACEHOLDER};
use agent_policy::{PathPattern, Policy};
use agent_proxy::trust_files::{BUNDLE_FILE, CA_FILE, KEYSTORE_FILE};

use super::{Error, ProxyService, Running, Variables};
use crate::shared_files;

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
    /// What a container of this policy needs. It blocks, as it starts the proxy if necessary.
    pub fn injection(&self, policy: &Policy) -> Result<Option<Injection>, Error> {
        let directory = &self.config.trust;
        let mut variables =
            vec![("PATH".to_owned(), shared_files::bin_directory(directory).display().to_string())];
        variables.extend(variables_of_profiles(policy));
        if policy.terminates_tls() {
            variables.extend(self.running()?.trust_variables(policy));
        }
        // NRI refuses a variable that is set twice.
        let variables = Vec::from_iter(std::collections::BTreeMap::from_iter(variables));
        let file = |(path, content): (&PathPattern, &String)| {
            Ok(BindMount {
                source: shared_files::publish(directory, content)?,
                destination: path.literal_part(),
            })
        };
        let files = policy.installs().into_iter().map(file).collect::<Result<_, Error>>()?;
        // If the directory could not be created, a container that needs nothing else from it still starts.
        Ok(directory.is_dir().then(|| Injection { variables, trust_directory: directory.clone(), files }))
    }

    /// Makes `paddock why` available to containers, once. Nothing else depends on it, so a failure is only logged.
    pub(super) fn publish_binary(&self) {
        self.binary_published.call_once(|| {
            if let Err(error) = shared_files::publish_binary(&self.config.trust) {
                tracing::warn!(
                    "containers have no `paddock why`, and their agents are not told of refusals: {error}"
                );
            }
        });
    }
}

/// The profiles' variables that need no home directory.
pub(super) fn variables_of_profiles(policy: &Policy) -> impl Iterator<Item = (String, String)> {
    let all = policy.profiles.iter().flat_map(|profile| profile.variables.clone());
    all.filter(|(_, value)| !value.starts_with("~/"))
}

impl Running {
    pub(super) fn trust_variables(&self, policy: &Policy) -> Variables {
        let path = |file| self.trust.join(file).display().to_string();
        let trust = BUNDLE.map(|name| (name, path(BUNDLE_FILE))).into_iter().chain([
            ("NODE_EXTRA_CA_CERTS", path(CA_FILE)),
            (JAVA_OPTIONS, format!("-Djavax.net.ssl.trustStore={}", path(KEYSTORE_FILE))),
        ]);
        let placeholders = (policy.credentials.iter())
            .filter_map(|credential| Some((credential.value.variable.as_deref()?, PLACEHOLDER.to_owned())));
        trust.chain(placeholders).map(|(name, value)| (name.to_owned(), value)).collect()
    }
}
