//! The flags that chain the proxy to a corporate one. `paddock daemon` and `paddock run` share them.

use std::{env, path::PathBuf};

use agent_proxy::UpstreamProxy;
use anyhow::{Context, Result, ensure};

/// The value of `--upstream-proxy` that selects the standard variables. They are never used without it, since a daemon
/// may have inherited them on a host where direct connections work.
const FROM_ENVIRONMENT: &str = "env";

#[derive(clap::Args)]
#[group(id = "upstream_proxy_options")]
pub struct UpstreamOptions {
    /// Make Paddock's proxy connect through this HTTP proxy, such as http://proxy.example.org:3128. `env` takes it from
    /// HTTPS_PROXY and NO_PROXY, which are otherwise ignored
    // It is parsed later, because clap's errors would quote a password in it.
    #[arg(long, value_name = "URL")]
    upstream_proxy: Option<String>,
    /// A file with USER:PASSWORD for the upstream proxy, which only root can read
    #[arg(long, value_name = "FILE", requires = "upstream_proxy")]
    pub upstream_proxy_auth: Option<PathBuf>,
    /// Domains, addresses and CIDR ranges that bypass the upstream proxy, separated by commas as in NO_PROXY; repeatable
    #[arg(long, value_name = "LIST", requires = "upstream_proxy")]
    upstream_no_proxy: Vec<String>,
    /// Send the upstream proxy names instead of checked addresses also for traffic that Paddock does not decrypt. That
    /// proxy must then refuse private addresses itself
    #[arg(long, requires = "upstream_proxy")]
    upstream_proxy_resolves: bool,
}

impl UpstreamOptions {
    pub fn check(&self) -> Result<Option<UpstreamProxy>> {
        self.check_with(|name| env::var(name).ok())
    }

    fn check_with(&self, variable: impl Fn(&str) -> Option<String>) -> Result<Option<UpstreamProxy>> {
        let Some(url) = &self.upstream_proxy else { return Ok(None) };
        // As in curl, the lower case wins.
        let either = |name: &str| {
            [&name.to_lowercase(), name].into_iter().filter_map(&variable).find(|value| !value.is_empty())
        };
        let mut proxy;
        if url == FROM_ENVIRONMENT {
            let url = either("HTTPS_PROXY").context(
                "--upstream-proxy=env needs HTTPS_PROXY, which is not set; sudo keeps it only with -E",
            )?;
            proxy = UpstreamProxy::parse(&url).context("HTTPS_PROXY")?;
            proxy.add_exceptions(&either("NO_PROXY").unwrap_or_default()).context("NO_PROXY")?;
        } else {
            proxy = UpstreamProxy::parse(url).context("--upstream-proxy")?;
            ensure!(
                !proxy.has_login(),
                "every user can read a command line, so give the upstream proxy's login with --upstream-proxy-auth"
            );
        }
        for list in &self.upstream_no_proxy {
            proxy.add_exceptions(list).context("--upstream-no-proxy")?;
        }
        if let Some(file) = &self.upstream_proxy_auth {
            proxy.set_login_file(file.clone()).context("--upstream-proxy-auth")?;
        }
        proxy.resolves_names = self.upstream_proxy_resolves;
        Ok(Some(proxy))
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command, FromArgMatches};

    use super::*;

    fn check(flags: &str, variables: &[(&str, &str)]) -> Result<Option<(String, bool)>, String> {
        let command = UpstreamOptions::augment_args(Command::new("paddock").no_binary_name(true));
        let options =
            UpstreamOptions::from_arg_matches(&command.get_matches_from(flags.split_whitespace())).unwrap();
        let variable =
            |name: &str| variables.iter().find(|(own, _)| *own == name).map(|(_, value)| (*value).to_owned());
        let proxy = options.check_with(variable).map_err(|error| format!("{error:#}"))?;
        Ok(proxy.map(|proxy| (proxy.endpoint().to_string(), proxy.has_login())))
    }

    #[test]
    fn the_standard_variables_count_only_when_asked_for() {
        let variables = [("https_proxy", ""), ("HTTPS_PROXY", "http://me:hunter2@proxy.test:3128/")];
        assert_eq!(check("", &variables), Ok(None));
        assert_eq!(check("--upstream-proxy env", &variables), Ok(Some(("proxy.test:3128".to_owned(), true))));
        assert_eq!(
            check("--upstream-proxy other.test:8", &variables),
            Ok(Some(("other.test:8".to_owned(), false)))
        );
    }

    #[test]
    fn an_error_names_the_cause_and_never_the_password() {
        for (flags, variables, cause) in [
            ("http://me:hunter2@proxy.test:3128", &[][..], "--upstream-proxy-auth"),
            ("http://me:hunter2@proxy.test:port", &[], "http://HOST:PORT"),
            ("socks5://me:hunter2@proxy.test", &[], "SOCKS"),
            ("proxy.test --upstream-no-proxy a.test,10.*", &[], "--upstream-no-proxy: \"10.*\""),
            ("proxy.test --upstream-proxy-auth /nonexistent", &[], "/nonexistent"),
            ("env", &[], "not set"),
            ("env", &[("https_proxy", "http://me:hunter2@")], "HTTPS_PROXY: the upstream proxy's URL"),
            ("env", &[("https_proxy", "proxy.test"), ("NO_PROXY", "<local>")], "NO_PROXY: \"<local>\""),
        ] {
            let error = check(&format!("--upstream-proxy {flags}"), variables).unwrap_err();
            assert!(error.contains(cause) && !error.contains("hunter2"), "{error}");
        }
    }
}
