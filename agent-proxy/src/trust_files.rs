//! The files from which a sandbox's programs learn to trust the proxy's CA.

use std::path::Path;

use agent_sys::AtomicFile;
use pem::{EncodeConfig, LineEnding, Pem};
use ring::digest;
use rustls::pki_types::CertificateDer;

use super::{Error, roots};

/// The proxy's CA alone.
pub const CA_FILE: &str = "ca.pem";
/// The system's roots and the proxy's CA.
pub const BUNDLE_FILE: &str = "bundle.pem";
/// The same certificates for Java, which cannot use PEM as a trust store.
pub const KEYSTORE_FILE: &str = "bundle.jks";

/// The password that a JDK's own trust store has. It only seeds the checksum.
const KEYSTORE_PASSWORD: &str = "changeit";

pub fn publish(ca: &CertificateDer<'static>, directory: &Path) -> Result<(), Error> {
    agent_sys::create_public_directory(directory)?;
    let mut bundle = roots::of_system();
    bundle.retain(|root| root != ca);
    bundle.push(ca.clone());
    let write = |name, content: &[u8]| AtomicFile::PUBLIC.replace(&directory.join(name), content);
    write(CA_FILE, pem(ca).as_bytes())?;
    write(BUNDLE_FILE, String::from_iter(bundle.iter().map(|der| pem(der))).as_bytes())?;
    Ok(write(KEYSTORE_FILE, &java_keystore(&bundle))?)
}

fn pem(der: &[u8]) -> String {
    pem::encode_config(&Pem::new("CERTIFICATE", der), EncodeConfig::new().set_line_ending(LineEnding::LF))
}

/// Encodes trusted certificates as JKS, which every version of Java reads without a password.
fn java_keystore(certificates: &[CertificateDer<'_>]) -> Vec<u8> {
    const MAGIC_AND_VERSION: u64 = 0xfeed_feed_0000_0002;
    const TRUSTED_CERTIFICATE: u32 = 2;
    const CHECKSUM_SALT: &[u8] = b"Mighty Aphrodite";
    let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
    let mut store = MAGIC_AND_VERSION.to_be_bytes().to_vec();
    store.extend((certificates.len() as u32).to_be_bytes());
    for (index, certificate) in certificates.iter().enumerate() {
        let created_at = 0_u64;
        store.extend(TRUSTED_CERTIFICATE.to_be_bytes());
        store.extend(text(&format!("root-{index}")));
        store.extend(created_at.to_be_bytes());
        store.extend(text("X.509"));
        store.extend((certificate.len() as u32).to_be_bytes());
        store.extend(certificate.iter());
    }
    let password = Vec::from_iter(KEYSTORE_PASSWORD.encode_utf16().flat_map(u16::to_be_bytes));
    let signed = [&password, CHECKSUM_SALT, &store].concat();
    store.extend(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, &signed).as_ref());
    store
}
