//! The local CA, and the certificates that it issues for inspected hosts.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer,
    KeyPair, KeyUsagePurpose,
};
use rustls::{
    RootCertStore, ServerConfig,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier},
    crypto::CryptoProvider,
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::NoServerSessionStorage,
};
use time::{Duration, OffsetDateTime};

use super::{Error, Host, limits::CACHED_CERTIFICATES, lock};

const CA_LIFETIME: Duration = Duration::days(20 * 365);
const LEAF_LIFETIME: Duration = Duration::days(7);
/// The allowance for a sandbox's clock being behind, and also how long a leaf certificate is reused.
const SLACK: Duration = Duration::DAY;
pub const HTTP_1: &[u8] = b"http/1.1";
pub const HTTP_2: &[u8] = b"h2";

#[expect(deprecated, reason = "ring has no post-quantum key exchange, but aws-lc is a far heavier build")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub struct Authority {
    pub certificate: CertificateDer<'static>,
    issuer: Issuer<'static, KeyPair>,
    leaves: Mutex<HashMap<Host, (OffsetDateTime, Arc<ServerConfig>)>>,
}

impl Authority {
    /// Generates a new CA, and returns its certificate and key.
    pub fn generate(name: &str) -> Result<(Vec<u8>, Vec<u8>), Error> {
        let key = KeyPair::generate()?;
        Ok((ca_params(name).self_signed(&key)?.der().to_vec(), key.serialize_der()))
    }

    /// Loads a CA. Returns `None` unless the name, the certificate and the key belong together.
    pub fn load(name: &str, certificate: Vec<u8>, key: &[u8]) -> Option<Self> {
        let issuer = Issuer::new(ca_params(name), KeyPair::try_from(key).ok()?);
        let authority = Self { certificate: certificate.into(), issuer, leaves: Mutex::default() };
        let mut roots = RootCertStore::empty();
        roots.add(authority.certificate.clone()).ok()?;
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), provider()).build().ok()?;
        let (leaf, _) = authority.issue("paddock.test").ok()?;
        let host = ServerName::try_from("paddock.test").ok()?;
        verifier.verify_server_cert(&leaf, &[], &host, &[], UnixTime::now()).ok()?;
        Some(authority)
    }

    /// A TLS server configuration with a certificate for the host.
    pub fn server_for(&self, host: &Host) -> Result<Arc<ServerConfig>, Error> {
        let now = OffsetDateTime::now_utc();
        let mut leaves = lock(&self.leaves);
        if let Some((_, config)) = leaves.get(host).filter(|(issued, _)| (now - *issued).abs() < SLACK) {
            return Ok(Arc::clone(config));
        }
        let (leaf, key) = self.issue(&host.bare())?;
        let mut config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![leaf], key.into())?;
        config.alpn_protocols = vec![HTTP_2.to_vec(), HTTP_1.to_vec()];
        // Session resumption saves nothing on one machine, and would be state shared between sandboxes.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        if leaves.len() >= CACHED_CERTIFICATES {
            leaves.clear();
        }
        let config = Arc::new(config);
        leaves.insert(host.clone(), (now, Arc::clone(&config)));
        Ok(config)
    }

    /// Issues a leaf certificate. OpenSSL's strict mode requires the key identifiers and the key usage.
    fn issue(&self, host: &str) -> Result<(CertificateDer<'static>, KeyPair), Error> {
        // A host may be too long for a common name, and clients read only the alternative names.
        let mut params = params("Paddock proxy", LEAF_LIFETIME);
        params.subject_alt_names = CertificateParams::new([host.to_owned()])?.subject_alt_names;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        Ok((params.signed_by(&key, &self.issuer)?.into(), key))
    }
}

fn ca_params(name: &str) -> CertificateParams {
    let mut params = params(name, CA_LIFETIME);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

fn params(name: &str, lifetime: Duration) -> CertificateParams {
    let (mut params, now) = (CertificateParams::default(), OffsetDateTime::now_utc());
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    (params.not_before, params.not_after) = (now - SLACK, now + lifetime);
    params
}
