//! Forwards one plain or inspected request: checks it, injects its secrets, sends it, and redacts the response.

use std::sync::{Arc, OnceLock};

use agent_api::{Origin, Target};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::{
    Method, Request, Response, StatusCode, Version,
    body::Body,
    header::{self, HeaderValue},
    http::request::Parts,
};
use tokio::time::timeout;

use super::{
    Caller, CallerSource, Credential, Inspection, Report,
    allowance::Allowance,
    body::{BodyError, Received},
    dial::Offer,
    headers,
    limits::{METHOD_BYTES, PATH_BYTES},
    path,
    problem::Problem,
    redact::Redactor,
    response,
    session::{Answer, NextProtocol, Session},
    target,
    token::{self, Pass},
    upload::Upload,
    websocket::WebSocket,
};

/// The result of checking a request that the rules allow. Using its credentials still requires the token.
struct Permit {
    origin: Origin,
    /// The methods that the rules had to allow.
    methods: Vec<Method>,
    path: String,
    is_inspected: bool,
    is_websocket: bool,
    credentials: Vec<Credential>,
}

/// A request that has got the head of its response.
struct Sent {
    response: Response<Received>,
    redactor: Option<Redactor>,
    allowance: Arc<Allowance>,
}

impl<K: CallerSource> Session<K> {
    pub async fn forward(
        &mut self,
        request: Request<Received>,
        caller: &Caller,
        report: &mut Report,
    ) -> Result<Answer, Problem> {
        let (head, body) = request.into_parts();
        let permit = self.check(&head, &body, caller, report)?;
        let (has_http1_client, upload) = (!self.is_stream(), Upload::new(body));
        let Sent { mut response, redactor, allowance } =
            match self.attempt(head.clone(), upload.clone(), &permit, caller, report).await {
                Err(Problem::NotProcessed(_)) if let Some(upload) = upload.take_back() => {
                    self.attempt(head, upload, &permit, caller, report).await?
                }
                outcome => outcome?,
            };
        drop(upload);
        let next_protocol = (response.status() == StatusCode::SWITCHING_PROTOCOLS).then(|| {
            NextProtocol::WebSocket(WebSocket {
                upgrade: hyper::upgrade::on(&mut response),
                origin: permit.origin.clone(),
                redactor: redactor.clone(),
                allowance: Arc::clone(&allowance),
            })
        });
        let has_http2_server = response.version() == Version::HTTP_2;
        let mut response = response::accept(response, &permit.origin, permit.is_websocket)?;
        if let Some(redactor) = redactor {
            let redacted = response::redact(response, redactor, &self.slot.decoding).await;
            response = redacted.map_err(|error| Problem::unusable(&permit.origin, &error))?;
        }
        if has_http1_client && has_http2_server {
            response::announce_grpc_trailers(response.headers_mut());
        }
        let watch = self.watch_body(permit.origin, allowance, report.clone());
        Ok(Answer { response: response.map(|body| body.map_err(watch).boxed_unsync()), next_protocol })
    }

    /// Connects, and sends the request with its secrets.
    async fn attempt(
        &mut self,
        mut head: Parts,
        mut upload: Upload,
        permit: &Permit,
        caller: &Caller,
        report: &mut Report,
    ) -> Result<Sent, Problem> {
        let allowance = self.allowance.hold(Allowance {
            endpoint: permit.origin.endpoint.clone(),
            inspection: Inspection::Inspected,
            request: Some((permit.methods.clone(), permit.path.clone())),
            credentials: permit.credentials.clone(),
            address: OnceLock::new(),
            report: report.clone(),
        });
        // This can wait for the client, so it needs the allowance, through which a policy change ends the request.
        if permit.is_inspected {
            let check = timeout(self.proxy.limits.head_timeout, check_no_body_in_get(&head, &mut upload));
            check.await.map_err(|_| Problem::ClientTimeout("the end of a request without a body"))??;
        }
        if !permit.credentials.is_empty() {
            let pass = self
                .inspected_tunnel
                .as_ref()
                .map_or_else(|| Pass::Token(token::presented(&head.headers)), |tunnel| tunnel.pass.clone());
            self.check_token(&pass, caller).await?;
        }
        let offer = match head.version {
            _ if permit.is_websocket => Offer::OnlyHttp1,
            Version::HTTP_2 => Offer::Both,
            _ if headers::is_grpc(&head.headers) => Offer::Both,
            _ => Offer::Http1First,
        };
        let upstream = self.connect_upstream(&permit.origin, offer, &*caller.rules, report).await?;
        allowance.address.get_or_init(|| upstream.route);
        rewrite(&mut head, &upload, permit, upstream.is_http2())?;
        let redactor = self.inject(&mut head, &permit.credentials).await?;
        report.credentials = permit.credentials.iter().map(|credential| credential.name.clone()).collect();
        let response = self.send(upstream, Request::from_parts(head, upload.clone())).await?;
        if let Some(upstream) = &mut self.upstream {
            upstream.upload = Some(upload.guard(Arc::clone(&allowance)));
        }
        Ok(Sent { response, redactor, allowance })
    }

    /// A hook for the errors of a response's body. It holds the allowance until the last byte, and it reports a body that
    /// the proxy cuts short, since the client can no longer be told why.
    fn watch_body(
        &self,
        origin: Origin,
        allowance: Arc<Allowance>,
        report: Report,
    ) -> impl FnMut(BodyError) -> BodyError + use<K> {
        let (proxy, mut report) = (Arc::clone(&self.proxy), Some(report));
        move |error| {
            let _held = &allowance;
            if let Some(mut report) = report.take_if(|_| matches!(error, BodyError::Unsearchable(_))) {
                report.fail(&Problem::unusable(&origin, &error));
                let proxy = Arc::clone(&proxy);
                tokio::spawn(async move { proxy.callers.report(Report { status: None, ..report }).await });
            }
            error
        }
    }

    fn check(
        &self,
        head: &Parts,
        body: &Received,
        caller: &Caller,
        report: &mut Report,
    ) -> Result<Permit, Problem> {
        let (method, tunnel) = (&head.method, self.inspected_tunnel.as_ref().map(|tunnel| &tunnel.origin));
        if method.as_str().len() > METHOD_BYTES {
            return Err(Problem::malformed(format_args!("its method is longer than {METHOD_BYTES} bytes")));
        }
        report.set_target(Target::Malformed(Some(method.to_string())));
        let origin = target::origin_of(&head.uri, tunnel)?;
        let (host, port, written) = (&origin.endpoint.host, origin.endpoint.port, head.uri.path());
        report.host = Some(host.bare());
        let at = |path: &str| Target::Request {
            method: method.to_string(),
            origin: origin.clone(),
            path: path.to_owned(),
        };
        report.set_target(at(written));
        if written.len() > PATH_BYTES {
            return Err(Problem::LongPath);
        }
        target::check_origin(&origin, head, tunnel)?;
        if headers::has_unknown_framing(&head.headers) {
            return Err(Problem::malformed("it has a transfer coding other than chunked"));
        }
        let inspection = self.inspection(&origin.endpoint, caller, report)?;
        let credentials = caller.rules.credentials(host, port);
        let is_inspected = inspection == Inspection::Inspected || tunnel.is_some() || !credentials.is_empty();
        let path = match inspection {
            // No rule examines this path, and a request signature may cover its exact spelling.
            Inspection::Open if !is_inspected => written.to_owned(),
            _ => path::normalise(written).map_err(Problem::malformed)?,
        };
        report.set_target(at(&path));
        let is_websocket = headers::is_websocket(&head.headers)
            && (method, head.version) == (&Method::GET, Version::HTTP_11)
            && body.is_end_stream();
        // A WebSocket's handshake is a GET, but its messages can do whatever a POST can.
        let methods = if is_websocket { vec![Method::GET, Method::POST] } else { vec![method.clone()] };
        for needed in &methods {
            let decision = caller.rules.request(host, port, needed.as_str(), &path);
            report.apply_verdict(decision, caller.rules.is_audited()).map_err(|problem| match problem {
                // This is no violation, since a client that tries a WebSocket first may fall back on what is allowed.
                Problem::Refused(refusal)
                    if is_websocket && (needed != method || !credentials.is_empty()) =>
                {
                    Problem::NoWebSocket(refusal)
                }
                problem => problem,
            })?;
        }
        if !credentials.is_empty() {
            check_safe_for_secrets(head, &origin, is_websocket)?;
        }
        Ok(Permit { origin, methods, path, is_inspected, is_websocket, credentials })
    }

    /// Adds the secrets. This must follow all header removals, so that a client cannot strip a secret by listing
    /// its header in `Connection`.
    async fn inject(
        &self,
        head: &mut Parts,
        credentials: &[Credential],
    ) -> Result<Option<Redactor>, Problem> {
        let mut injected = Vec::new();
        for credential in credentials {
            let (secret, encodings) =
                self.proxy.secrets.fetch(credential).await.map_err(|cause| Problem::Secret {
                    name: credential.name.clone(),
                    cause: cause.into(),
                })?;
            secret.inject(&mut head.headers);
            injected.push(encodings);
        }
        Ok((!injected.is_empty()).then(|| Redactor::new(injected)))
    }
}

/// Refuses a GET or HEAD with a body, which a server that does not expect one may read as the next request.
async fn check_no_body_in_get(head: &Parts, body: &mut Upload) -> Result<(), Problem> {
    while [Method::GET, Method::HEAD].contains(&head.method) && !body.is_end_stream() {
        // An HTTP/2 client may end such a request with an empty DATA frame.
        let may_be_empty = head.version == Version::HTTP_2
            && match body.frame().await {
                Some(frame) => {
                    frame.map_err(|_| Problem::Disconnected)?.data_ref().is_none_or(Bytes::is_empty)
                }
                None => break,
            };
        if !may_be_empty {
            return Err(Problem::forbidden(format_args!("an inspected {} may have no body", head.method)));
        }
    }
    Ok(())
}

fn check_safe_for_secrets(head: &Parts, origin: &Origin, is_websocket: bool) -> Result<(), Problem> {
    let is_echo = ["TRACE", "TRACK"].iter().any(|echo| head.method.as_str().eq_ignore_ascii_case(echo));
    let unsupported = if !origin.is_tls {
        "plain HTTP"
    } else if is_echo {
        "TRACE"
    } else if head.headers.contains_key(header::UPGRADE) && !is_websocket {
        "upgrade other than a WebSocket"
    } else {
        return Ok(());
    };
    Err(Problem::forbidden(format_args!("a host with a credential takes no {unsupported}")))
}

/// Rewrites the target and the framing, so that the upstream parses the request as the proxy did.
fn rewrite(head: &mut Parts, body: &Upload, permit: &Permit, to_http2: bool) -> Result<(), Problem> {
    let query = head.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    let (scheme, authority) =
        (if permit.origin.is_tls { "https" } else { "http" }, permit.origin.authority());
    let start = if to_http2 { format!("{scheme}://{authority}") } else { String::new() };
    head.uri = format!("{start}{}{query}", permit.path).parse().map_err(Problem::malformed)?;
    let from_http2 = head.version == Version::HTTP_2;
    head.version = if to_http2 { Version::HTTP_2 } else { Version::HTTP_11 };
    // A gRPC server refuses a call without `TE: trailers`.
    let wants_trailers = (from_http2 || to_http2)
        && headers::items(&head.headers, header::TE).iter().any(|item| item == "trailers");
    let had_length = head.headers.contains_key(header::CONTENT_LENGTH);
    let mut passed = std::mem::take(&mut head.headers);
    headers::remove_hop_by_hop(&mut passed);
    headers::remove(&mut passed, &headers::MANAGED);
    headers::remove(&mut passed, &["transfer-encoding"]);
    if permit.is_inspected {
        headers::remove(&mut passed, &headers::OVERRIDES);
    }
    if !permit.credentials.is_empty() {
        headers::remove(&mut passed, &headers::REDACTION_BYPASSES);
        passed.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        if headers::is_grpc(&passed) {
            passed.insert("grpc-accept-encoding", HeaderValue::from_static("identity"));
        }
    }
    if permit.is_websocket {
        headers::mark_websocket(&mut passed);
    }
    if wants_trailers {
        passed.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    match body.size_hint().exact() {
        Some(0) if !had_length => None,
        Some(length) => passed.insert(header::CONTENT_LENGTH, length.into()),
        None if to_http2 => None,
        None => passed.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked")),
    };
    if !to_http2 {
        head.headers.insert(header::HOST, authority.try_into().map_err(Problem::malformed)?);
    }
    if from_http2 && !to_http2 {
        headers::join_cookies(&mut passed);
        if wants_trailers {
            passed.insert(header::CONNECTION, HeaderValue::from_static("te"));
        }
    }
    head.headers.extend(passed);
    Ok(())
}
