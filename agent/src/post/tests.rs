//! A mock server on loopback, and the client against it.

use std::{collections::VecDeque, convert::Infallible, fs, os::unix::fs::PermissionsExt, sync::Mutex};

use agent_sys::WholeFile;
use hyper::{Response, body::Incoming, server, service::service_fn};
use rustls::{ServerConfig, pki_types::PrivateKeyDer};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::*;

#[derive(Default)]
struct Script {
    answers: VecDeque<Response<Full<Bytes>>>,
    requests: Vec<Request<Bytes>>,
}

/// It answers 200 once it has run out of answers.
pub struct Mock {
    pub url: Url,
    script: Arc<Mutex<Script>>,
    _server: JoinSet<()>,
}

impl Mock {
    pub async fn start(tls: Option<TlsAcceptor>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let scheme = if tls.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}", listener.local_addr().unwrap()).parse().unwrap();
        let (script, mut server) = (Arc::<Mutex<Script>>::default(), JoinSet::new());
        let shared = Arc::clone(&script);
        server.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                match &tls {
                    None => serve(stream, &shared).await,
                    Some(tls) => {
                        if let Ok(stream) = tls.accept(stream).await {
                            serve(stream, &shared).await;
                        }
                    }
                }
            }
        });
        Self { url, script, _server: server }
    }

    pub fn answer(&self, status: u16, headers: &[(&str, &str)], body: &str) {
        let head = headers.iter().fold(Response::builder().status(status), |head, &(k, v)| head.header(k, v));
        self.script.lock().unwrap().answers.push_back(head.body(body.to_owned().into()).unwrap());
    }

    /// Those since the last call.
    pub fn requests(&self) -> Vec<Request<Bytes>> {
        std::mem::take(&mut self.script.lock().unwrap().requests)
    }
}

async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin, script: &Mutex<Script>) {
    let service = service_fn(|request: Request<Incoming>| async {
        let (head, body) = request.into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        let mut script = script.lock().unwrap();
        script.requests.push(Request::from_parts(head, body));
        Ok::<_, Infallible>(script.answers.pop_front().unwrap_or_default())
    });
    let _ = server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service).await;
}

#[tokio::test]
async fn https_needs_a_trusted_certificate_and_a_rotated_token_is_used_at_once() {
    let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let key = PrivateKeyDer::Pkcs8(issued.signing_key.serialize_der().into());
    let config = ServerConfig::builder_with_provider(agent_proxy::tls_provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![issued.cert.der().clone()], key);
    let mock = Mock::start(Some(Arc::new(config.unwrap()).into())).await;
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("headers");
    WholeFile::UNSYNCED.replace(&file, b"").unwrap();

    let stranger = Poster::trusting(Vec::new, mock.url.clone(), Some(file.clone())).unwrap();
    assert!(matches!(stranger.post("{}".into()).await, Err(Error::Tls(_))));
    let poster = Poster::trusting(|| vec![issued.cert.der().clone()], mock.url.clone(), Some(file.clone()));
    let poster = poster.unwrap();
    for token in ["one", "two"] {
        fs::write(&file, format!("\u{feff}# ours\r\n\r\nAuthorization: Bearer {token}\r\n")).unwrap();
        assert_eq!(poster.post("{}".into()).await.unwrap().status, 200);
        let [request] = &mock.requests()[..] else { panic!("expected one request") };
        assert_eq!(request.headers()["authorization"], format!("Bearer {token}"));
        assert_eq!(request.headers()["content-type"], "application/json");
        assert_eq!(request.body(), "{}");
    }
}

#[test]
fn a_wrong_file_of_headers_is_refused_without_being_quoted() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let complaint = |content: &str| {
        fs::write(&file, content).unwrap();
        headers::read(file.path()).unwrap_err().to_string().replace(&format!("{:?}", file.path()), "F")
    };
    assert_eq!(
        complaint("A: b\nkey=hunter2"),
        "line 2 of F is not a header, as in `Authorization: Bearer TOKEN`"
    );
    assert_eq!(complaint("Content-Length: 1"), "line 1 of F has a header that Paddock sets itself");
    fs::set_permissions(&file, fs::Permissions::from_mode(0o644)).unwrap();
    assert!(complaint("A: b").contains("its mode is 0644"));
}

#[test]
fn a_url_gets_its_usual_port_and_path_and_never_shows_its_query() {
    for (text, port, shown) in [
        ("https://example.org", 443, "https://example.org/usual"),
        ("http://[::1]:4318/", 4318, "http://[::1]:4318/usual"),
        ("http://example.org/own?key=hunter2", 80, "http://example.org/own"),
    ] {
        let url = text.parse::<Url>().unwrap().or_path("/usual");
        assert_eq!((url.port, url.to_string().as_str()), (port, shown));
    }
    for text in
        ["example.org:4318", "grpc://example.org", "http://u:p@example.org", "http://example.org:99999"]
    {
        assert!(text.parse::<Url>().is_err(), "{text}");
    }
}

#[test]
fn retry_after_is_seconds_or_a_date() {
    let now = "2026-01-31T12:00:00Z".parse().unwrap();
    let texts = ["7", "Sat, 31 Jan 2026 12:01:30 GMT", "Sat, 31 Jan 2026 11:00:00 GMT", "soon"];
    assert_eq!(texts.map(|text| Some(delay(text, now)?.as_secs())), [Some(7), Some(90), Some(0), None]);
}
