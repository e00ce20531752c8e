//! Who may see the page and its data, and what a browser may do with them.

use std::{
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use axum::{
    Extension,
    extract::{Request, State},
    http::{HeaderMap, HeaderValue, StatusCode, header, uri::Authority},
    middleware::Next,
    response::{IntoResponse, Response},
};
use ring::hmac;

use super::{
    assets,
    problem::Problem,
    visitors::{Origin, Visitor, Visitors},
};
use crate::{policy::PathPattern, proxy};

const SHORTEST_TOKEN: usize = 16;
const TOKEN_FILE_BYTES: usize = 1024;
const HEADERS: [(&str, &str); 7] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; \
         trusted-types 'none'",
    ),
    ("cache-control", "no-store"),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
];

#[derive(clap::Args, Default)]
#[group(skip)]
pub struct Options {
    /// A file that only root may read, with the token that the page and its API then ask for. They need one unless --listen is loopback
    #[arg(long, value_name = "FILE")]
    pub(super) page_token_file: Option<PathBuf>,
    /// A name under which the page is opened, besides localhost and addresses; repeatable
    #[arg(long, value_name = "NAME", value_parser = host_name)]
    pub(super) page_host: Vec<String>,
}

fn host_name(text: &str) -> Result<String, &'static str> {
    let is_name = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    (is_name && !text.is_empty())
        .then(|| plain_name(text))
        .ok_or("expected a host's name, with no scheme, port or wildcard")
}

fn plain_name(host: &str) -> String {
    host.trim_end_matches('.').to_ascii_lowercase()
}

fn pattern_of(file: &Path) -> Option<PathPattern> {
    let literal = |path: PathBuf| PathPattern::literal(path.to_str()?).ok();
    std::path::absolute(file).ok().and_then(literal).or_else(|| literal(file.canonicalize().ok()?))
}

impl Options {
    pub fn check(&self, listen: SocketAddr) -> Result<Access> {
        let token =
            self.page_token_file.as_deref().map(Token::read).transpose().context("--page-token-file")?;
        Ok(Access {
            token,
            is_local: listen.ip().to_canonical().is_loopback(),
            hosts: self.page_host.clone(),
        })
    }

    /// What no sandbox may read.
    pub fn secret_files(&self) -> impl Iterator<Item = PathPattern> {
        self.page_token_file
            .as_deref()
            .and_then(pattern_of)
            .into_iter()
            .flat_map(|file| file.with_real_name())
    }
}

/// It is kept as a MAC, as `ring` compares those in constant time.
struct Token(hmac::Key, hmac::Tag);

impl Token {
    fn read(file: &Path) -> Result<Self> {
        let content = proxy::read_private(file, TOKEN_FILE_BYTES)?;
        let token = content.trim_ascii();
        ensure!(
            token.len() >= SHORTEST_TOKEN && token.iter().all(u8::is_ascii_graphic),
            "{file:?} must hold one word of at least {SHORTEST_TOKEN} ASCII characters, as from `openssl rand -hex 32`"
        );
        ensure!(pattern_of(file).is_some(), "no rule can name {file:?} to hide it from sandboxes; move it");
        let key = hmac::Key::new(hmac::HMAC_SHA256, b"page");
        let tag = hmac::sign(&key, token);
        Ok(Self(key, tag))
    }

    fn is_in(&self, headers: &HeaderMap) -> bool {
        let given = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        given.is_some_and(|(scheme, token)| {
            scheme.eq_ignore_ascii_case("bearer")
                && hmac::verify(&self.0, token.trim().as_bytes(), self.1.as_ref()).is_ok()
        })
    }
}

pub struct Access {
    token: Option<Token>,
    is_local: bool,
    hosts: Vec<String>,
}

impl Access {
    /// Another site can point its own name at this machine, but cannot pass for an address or for localhost.
    fn knows_host(&self, headers: &HeaderMap) -> bool {
        let host = headers.get(header::HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
        host.filter(|host| !host.as_str().contains('@')).is_some_and(|host| {
            let name = plain_name(host.host());
            name == "localhost"
                || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
                || self.hosts.contains(&name)
        })
    }

    pub(super) fn check_request(&self, headers: &HeaderMap) -> Result<(), Problem> {
        if self.token.is_none() && !self.is_local {
            return Err(Problem::forbidden(
                "the daemon listens on more than loopback, so its page and API need a token. Remedy: start it with --page-token-file",
            ));
        }
        if !self.knows_host(headers) {
            return Err(Problem::forbidden(
                "the page is not served under this Host. Remedy: use localhost or an address, or start the daemon with --page-host NAME",
            ));
        }
        if self.token.as_ref().is_some_and(|token| !token.is_in(headers)) {
            let cause = "this needs the daemon's token, as `Authorization: Bearer TOKEN`";
            return Err(Problem(StatusCode::UNAUTHORIZED, cause.to_owned()));
        }
        Ok(())
    }

    pub(super) fn check_origin(&self, origin: Origin) -> Result<(), Problem> {
        match origin {
            Origin::Sandbox => Err(Problem::forbidden("the page and its API are not for sandboxes")),
            Origin::Unknown(cause) if self.token.is_none() => Err(Problem::forbidden(format!(
                "cannot tell whether this comes from a sandbox: {cause}. Remedy: start the daemon with --page-token-file"
            ))),
            Origin::Host | Origin::Unknown(_) => Ok(()),
        }
    }
}

pub async fn guard(
    State(gate): State<Arc<(Access, Visitors)>>,
    Extension(visitor): Extension<Arc<Visitor>>,
    request: Request,
    next: Next,
) -> Response {
    let (access, visitors) = &*gate;
    let (is_page, headers) = (request.uri().path() == "/", request.headers());
    // Another site could not read the answers, but could keep the daemon busy.
    let site =
        headers.get("sec-fetch-site").filter(|&site| !is_page && site != "same-origin" && site != "none");
    let verdict = match access.check_request(headers) {
        Ok(()) if site.is_some() => Err(Problem::forbidden("the API answers only its own page")),
        Ok(()) => access.check_origin(visitors.origin(&visitor).await),
        refusal => refusal,
    };
    match verdict {
        Ok(()) => next.run(request).await,
        Err(problem) if problem.0 == StatusCode::UNAUTHORIZED => {
            // The page is empty by itself, and asks for the token.
            let body = if is_page { assets::page() } else { problem.into_response() };
            (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], body).into_response()
        }
        Err(problem) => problem.into_response(),
    }
}

pub async fn add_headers(mut response: Response) -> Response {
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
