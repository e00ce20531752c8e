//! Forwards one plain or inspected request: checks it, injects its secrets, sends it, and redacts the response.

use std::sync::{Arc, OnceLock};

use agent_api::{Origin, Target};
use http_body_util::BodyExt;
use hyper::{
    Method, Request, Response, StatusCode, Version,
    body::{Body, Incoming},
    header::{self, HeaderValue},
    http::request::Parts,
};

use super::{
    Caller, CallerSource, Credential, Inspection, Report,
    body::{Outgoing, RedactedBody},
    grant::Grant,
    headers,
    limits::{METHOD_BYTES, PATH_BYTES},
    path,
    problem::Problem,
    redact::Redactor,
    session::{Answer, NextProtocol, Session},
    target, token,
};

/// The result of checking a request that the rules allow. Using its credentials still requires the token.
struct Permit {
    origin: Origin,
    path: String,
    is_inspected: bool,
    is_websocket: bool,
    credentials: Vec<Credential>,
}

impl<K: CallerSource> Session<K> {
    pub async fn forward(
        &mut self,
        request: Request<Incoming>,
        caller: &Caller,
        report: &mut Report,
    ) -> Result<Answer, Problem> {
        let (mut head, body) = request.into_parts();
        let permit = self.check(&head, &body, caller, report)?;
        let grant = self.grant.hold(Grant {
            endpoint: permit.origin.endpoint.clone(),
            inspection: Inspection::Inspected,
            request: Some((head.method.to_string(), permit.path.clone())),
            credentials: permit.credentials.clone(),
            address: OnceLock::new(),
            report: report.clone(),
        });
        if !permit.credentials.is_empty() {
            let token = self
                .inspected_tunnel
                .as_ref()
                .map_or_else(|| token::presented(&head.headers), |tunnel| tunnel.token.clone());
            self.check_token(token.as_deref(), caller).await?;
        }
        let upstream = self.connect_upstream(&permit.origin, &*caller.rules, report).await?;
        grant.address.get_or_init(|| upstream.address);
        rewrite(&mut head, &body, &permit)?;
        let redactor = self.inject(&mut head, &permit.credentials).await?;
        report.credentials = permit.credentials.iter().map(|credential| credential.name.clone()).collect();
        let mut response = self.send(upstream, Request::from_parts(head, body)).await?;
        check_response(&response, &permit)?;
        let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        let next_protocol = is_upgrade
            .then(|| NextProtocol::WebSocket(hyper::upgrade::on(&mut response), Arc::clone(&grant)));
        // The body holds the grant until its last byte.
        let holding = move |error| (error, &grant).0;
        Ok(Answer {
            response: self
                .prepare_response(response, redactor)
                .map(|body| body.map_err(holding).boxed_unsync()),
            next_protocol,
        })
    }

    fn check(
        &self,
        head: &Parts,
        body: &Incoming,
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
        // No rule could allow it, so this comes before the rules, which may list only the POST that the client falls
        // back on.
        if !credentials.is_empty() && origin.is_tls && headers::is_websocket(&head.headers) {
            return Err(Problem::NoWebSocket);
        }
        report.apply_verdict(
            caller.rules.request(host, port, method.as_str(), &path),
            caller.rules.is_audited(),
        )?;
        let has_body = !body.is_end_stream();
        // A server that does not expect a body may read it as the next request.
        if is_inspected && has_body && [Method::GET, Method::HEAD].contains(method) {
            return Err(Problem::forbidden(format_args!("an inspected {method} may have no body")));
        }
        if !credentials.is_empty() {
            check_safe_for_secrets(head, &origin)?;
        }
        let is_websocket =
            headers::is_websocket(&head.headers) && head.version == Version::HTTP_11 && !has_body;
        Ok(Permit { origin, path, is_inspected, is_websocket, credentials })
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

    fn prepare_response(
        &self,
        response: Response<Incoming>,
        redactor: Option<Redactor>,
    ) -> Response<Outgoing> {
        let (mut head, body) = response.into_parts();
        head.version = Version::HTTP_11;
        if head.headers.contains_key(header::TRANSFER_ENCODING) {
            head.headers.remove(header::CONTENT_LENGTH);
        }
        headers::remove_hop_by_hop(&mut head.headers);
        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            headers::mark_websocket(&mut head.headers);
        }
        let Some(redactor) = redactor else { return Response::from_parts(head, body.boxed_unsync()) };
        redactor.redact_head(&mut head);
        Response::from_parts(head, RedactedBody::new(body, redactor).boxed_unsync())
    }
}

fn check_safe_for_secrets(head: &Parts, origin: &Origin) -> Result<(), Problem> {
    let is_echo = ["TRACE", "TRACK"].iter().any(|echo| head.method.as_str().eq_ignore_ascii_case(echo));
    let unsupported = if !origin.is_tls {
        "plain HTTP"
    } else if is_echo {
        "TRACE"
    } else if head.headers.contains_key(header::UPGRADE) {
        "upgrade"
    } else {
        return Ok(());
    };
    Err(Problem::forbidden(format_args!("a host with a credential takes no {unsupported}")))
}

/// Rewrites the target and the framing, so that the upstream parses the request as the proxy did.
fn rewrite(head: &mut Parts, body: &Incoming, permit: &Permit) -> Result<(), Problem> {
    let query = head.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    head.uri = format!("{}{query}", permit.path).parse().map_err(Problem::malformed)?;
    head.version = Version::HTTP_11;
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
    }
    if permit.is_websocket {
        headers::mark_websocket(&mut passed);
    }
    match body.size_hint().exact() {
        Some(0) if !had_length => None,
        Some(length) => passed.insert(header::CONTENT_LENGTH, length.into()),
        None => passed.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked")),
    };
    head.headers.insert(header::HOST, permit.origin.authority().try_into().map_err(Problem::malformed)?);
    head.headers.extend(passed);
    Ok(())
}

fn check_response(response: &Response<Incoming>, permit: &Permit) -> Result<(), Problem> {
    let headers = response.headers();
    let is_encoded = headers::items(headers, header::CONTENT_ENCODING)
        .iter()
        .any(|coding| !matches!(coding.as_str(), "" | "identity"));
    let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    let fault = if headers::has_unknown_framing(headers) {
        "used a transfer coding other than chunked"
    } else if is_upgrade && !(permit.is_websocket && headers::is_websocket(headers)) {
        "switched to a protocol that was not asked for"
    } else if is_encoded && !permit.credentials.is_empty() {
        "sent an encoded response, which cannot be searched for the secret"
    } else {
        return Ok(());
    };
    Err(Problem::Upstream(format!("{} {fault}", permit.origin)))
}
