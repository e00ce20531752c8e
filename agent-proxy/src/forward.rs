//! One plain or inspected request: judged, given its secrets, sent on, and its response cleaned.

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
    Caller, Credential, Keeper, Passage, Report,
    body::{Outgoing, Scrubbed},
    claim::Claim,
    headers,
    limits::{METHOD_BYTES, PATH_BYTES},
    path,
    problem::Problem,
    scrub::Scrubber,
    session::{Answer, Sequel, Session},
    target, token,
};

/// A request that the rules let go, and on which terms. Its credentials still need the token.
struct Permit {
    origin: Origin,
    path: String,
    is_inspected: bool,
    is_websocket: bool,
    credentials: Vec<Credential>,
}

impl<K: Keeper> Session<K> {
    pub async fn forward(
        &mut self,
        request: Request<Incoming>,
        caller: &Caller,
        report: &mut Report,
    ) -> Result<Answer, Problem> {
        let (mut head, body) = request.into_parts();
        let permit = self.judge(&head, &body, caller, report)?;
        let claim = self.claim.hold(Claim {
            endpoint: permit.origin.endpoint.clone(),
            passage: Passage::Inspected,
            request: Some((head.method.to_string(), permit.path.clone())),
            credentials: permit.credentials.clone(),
            address: OnceLock::new(),
            report: report.clone(),
        });
        if !permit.credentials.is_empty() {
            let token = self
                .inside
                .as_ref()
                .map_or_else(|| token::presented(&head.headers), |inside| inside.token.clone());
            self.check_token(token.as_deref(), caller).await?;
        }
        let upstream = self.reach(&permit.origin, &*caller.rules, report).await?;
        claim.address.get_or_init(|| upstream.address);
        rewrite(&mut head, &body, &permit)?;
        let scrubber = self.inject(&mut head, &permit.credentials).await?;
        report.credentials = permit.credentials.iter().map(|credential| credential.name.clone()).collect();
        let mut response = self.send(upstream, Request::from_parts(head, body)).await?;
        check_response(&response, &permit)?;
        let is_upgrade = response.status() == StatusCode::SWITCHING_PROTOCOLS;
        let sequel =
            is_upgrade.then(|| Sequel::WebSocket(hyper::upgrade::on(&mut response), Arc::clone(&claim)));
        // The body holds the claim until its last byte.
        let holding = move |error| (error, &claim).0;
        Ok(Answer {
            response: self.pass_back(response, scrubber).map(|body| body.map_err(holding).boxed_unsync()),
            sequel,
        })
    }

    fn judge(
        &self,
        head: &Parts,
        body: &Incoming,
        caller: &Caller,
        report: &mut Report,
    ) -> Result<Permit, Problem> {
        let (method, tunnel) = (&head.method, self.inside.as_ref().map(|inside| &inside.origin));
        if method.as_str().len() > METHOD_BYTES {
            return Err(Problem::malformed(format_args!("its method is longer than {METHOD_BYTES} bytes")));
        }
        report.aim(Target::Malformed(Some(method.to_string())));
        let origin = target::origin_of(&head.uri, tunnel)?;
        let (host, port, written) = (&origin.endpoint.host, origin.endpoint.port, head.uri.path());
        report.host = Some(host.bare());
        let at = |path: &str| Target::Request {
            method: method.to_string(),
            origin: origin.clone(),
            path: path.to_owned(),
        };
        report.aim(at(written));
        if written.len() > PATH_BYTES {
            return Err(Problem::LongPath);
        }
        target::check_origin(&origin, head, tunnel)?;
        if headers::has_unknown_framing(&head.headers) {
            return Err(Problem::malformed("it has a transfer coding other than chunked"));
        }
        let passage = self.passage(&origin.endpoint, caller, report)?;
        let credentials = caller.rules.credentials(host, port);
        let is_inspected = passage == Passage::Inspected || tunnel.is_some() || !credentials.is_empty();
        let path = match passage {
            // No rule looks at this path, and a signature may cover its spelling.
            Passage::Open if !is_inspected => written.to_owned(),
            _ => path::normalise(written).map_err(Problem::malformed)?,
        };
        report.aim(at(&path));
        report.weigh(caller.rules.request(host, port, method.as_str(), &path), caller.rules.is_audited())?;
        let has_body = !body.is_end_stream();
        // A server that does not expect a body may read it as the next request.
        if is_inspected && has_body && [Method::GET, Method::HEAD].contains(method) {
            return Err(Problem::forbidden(format_args!("an inspected {method} may have no body")));
        }
        if !credentials.is_empty() {
            check_fit_for_secrets(head, &origin)?;
        }
        let is_websocket =
            headers::is_websocket(&head.headers) && head.version == Version::HTTP_11 && !has_body;
        Ok(Permit { origin, path, is_inspected, is_websocket, credentials })
    }

    /// Comes after all removals, so that `Connection` cannot name a secret's header away.
    async fn inject(
        &self,
        head: &mut Parts,
        credentials: &[Credential],
    ) -> Result<Option<Scrubber>, Problem> {
        let mut injected = Vec::new();
        for credential in credentials {
            let (proxy, wanted) = (Arc::clone(&self.proxy), credential.clone());
            let fetched = tokio::task::spawn_blocking(move || proxy.vault.fetch(&wanted)).await;
            let (secret, forms) = fetched
                .map_err(|_| Problem::Upstream("the proxy failed while reading a secret".to_owned()))?
                .map_err(|cause| Problem::Secret { name: credential.name.clone(), cause: cause.into() })?;
            secret.inject(&mut head.headers);
            injected.push(forms);
        }
        Ok((!injected.is_empty()).then(|| Scrubber::new(injected)))
    }

    fn pass_back(&self, response: Response<Incoming>, scrubber: Option<Scrubber>) -> Response<Outgoing> {
        let (mut head, body) = response.into_parts();
        head.version = Version::HTTP_11;
        if head.headers.contains_key(header::TRANSFER_ENCODING) {
            head.headers.remove(header::CONTENT_LENGTH);
        }
        headers::remove_hop_by_hop(&mut head.headers);
        if head.status == StatusCode::SWITCHING_PROTOCOLS {
            headers::mark_websocket(&mut head.headers);
        }
        let Some(scrubber) = scrubber else { return Response::from_parts(head, body.boxed_unsync()) };
        scrubber.clean_head(&mut head);
        Response::from_parts(head, Scrubbed::new(body, scrubber).boxed_unsync())
    }
}

fn check_fit_for_secrets(head: &Parts, origin: &Origin) -> Result<(), Problem> {
    let is_echo = ["TRACE", "TRACK"].iter().any(|echo| head.method.as_str().eq_ignore_ascii_case(echo));
    let unfit = if !origin.is_tls {
        "plain HTTP"
    } else if is_echo {
        "TRACE"
    } else if head.headers.contains_key(header::UPGRADE) {
        "upgrade"
    } else {
        return Ok(());
    };
    Err(Problem::forbidden(format_args!("a host with a credential takes no {unfit}")))
}

/// The target and the framing are written anew, so the upstream reads the request as the proxy did.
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
        headers::remove(&mut passed, &headers::DISGUISES);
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
