//! The scenarios' web server, on every address: HTTP on 80 and 8080, TLS on 443, and TLS with an untrusted
//! certificate on 8443. It prints each request with its `Authorization` header, and appends alerts to `/ws/alerts`.

mod models;
mod routes;

use std::{
    error::Error,
    fs,
    io::{self, Read, Write},
    net::{Ipv6Addr, TcpListener},
    sync::Arc,
    thread,
};

use paddock_tests::{MOCKED_HOSTS, SITES_CA};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, KeyUsagePurpose};
use rustls::{ServerConfig, ServerConnection, StreamOwned};

type Outcome<T> = Result<T, Box<dyn Error>>;

const NAMES: [&str; 8] =
    ["api.test", "six.test", "at2.test", "at3.test", "at4.test", "at5.test", "pkg.test", "private.test"];

fn authority() -> Outcome<CertifiedIssuer<'static, KeyPair>> {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, "The scenarios' authority");
    (params.is_ca, params.key_usages) =
        (IsCa::Ca(BasicConstraints::Unconstrained), vec![KeyUsagePurpose::KeyCertSign]);
    Ok(CertifiedIssuer::self_signed(params, KeyPair::generate()?)?)
}

#[expect(deprecated, reason = "the scenarios need no post-quantum key exchange")]
fn signed_by(authority: &CertifiedIssuer<'_, KeyPair>) -> Outcome<Arc<ServerConfig>> {
    let (mut params, key) = (
        CertificateParams::new(Vec::from_iter(NAMES.into_iter().chain(MOCKED_HOSTS).map(str::to_owned)))?,
        KeyPair::generate()?,
    );
    params.use_authority_key_identifier_extension = true;
    let chain = vec![params.signed_by(&key, authority)?.into()];
    Ok(Arc::new(ServerConfig::builder().with_no_client_auth().with_single_cert(chain, key.into())?))
}

fn listen(port: u16, tls: Option<Arc<ServerConfig>>) -> io::Result<()> {
    let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, port))?;
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let connection = tls.clone().and_then(|tls| ServerConnection::new(tls).ok());
            thread::spawn(move || match connection {
                None => routes::answer(&mut stream),
                Some(connection) => {
                    let mut stream = StreamOwned::new(connection, stream);
                    routes::answer(&mut stream)?;
                    stream.conn.send_close_notify();
                    stream.flush()
                }
            });
        }
    });
    Ok(())
}

fn main() -> Outcome<()> {
    let trusted = authority()?;
    fs::write(SITES_CA, trusted.pem())?;
    for (port, tls) in
        [(80, None), (8080, None), (443, Some(signed_by(&trusted)?)), (8443, Some(signed_by(&authority()?)?))]
    {
        listen(port, tls)?;
    }
    println!("serving");
    Ok(io::stdin().read_to_end(&mut Vec::new()).map(drop)?)
}
