//! Finds the package registry that the user's own tool is configured with.
//!
//! The project's settings are not read, since a sandbox or a cloned repository could name any host there.

use std::path::PathBuf;

use agent_api::{Printable, redact_text};
use agent_common::files::Access;
use agent_policy::{Located, PathTrie, Policy, Profile, Registry, RegistryUrl};

use crate::launcher::{
    environment::of_caller, git::read_small, notice, tools::trusted_user_path, user::Home,
};

struct Found {
    value: String,
    origin: String,
    /// For a file in the home, its path there and its canonical path.
    in_home: Option<(String, PathBuf)>,
}

/// Gives the policy a registry for a language's profile unless it names one, and says which applies. Returns the file
/// in the home that configures it, if the sandbox may read that.
pub fn choose(policy: &mut Policy, profile: &Profile, home: Option<&Home>) -> Option<String> {
    let (name, registry) = (profile.name(), profile.registry.as_ref()?);
    let say = |text: &str| {
        let mut text = format!("profile {name}: {}", Printable(text));
        redact_text(&mut text);
        notice(text);
    };
    let found = configured(registry, home).filter(|_| !policy.registries.contains_key(name));
    if let Some(Found { value, origin, .. }) = &found {
        let mut urls = Vec::new();
        for parsed in RegistryUrl::all_in(value) {
            match parsed {
                Ok((url, _)) if url.may_have_token() => {
                    say(&format!("{origin} is ignored, as its URL seems to have a token in the path"));
                }
                Ok((url, has_password)) => {
                    if has_password {
                        say(&format!(
                            "the password in {origin} stays outside; to use it, add a credential to a policy"
                        ));
                    }
                    urls.push(url);
                }
                Err(cause) => say(&format!("{origin} is ignored: {cause}")),
            }
        }
        policy.registries.insert(name.to_owned(), Located { value: urls, position: None });
    }

    let urls = policy.registries.get(name).map_or(&[][..], |urls| &urls.value);
    if urls.is_empty() {
        say(&format!(
            "no registry is configured, so downloads are refused; allow one with --registry {name}=URL"
        ));
    }
    for url in urls {
        let what = if url.is_download_only() { "downloads" } else { "all requests" };
        let origin = found.as_ref().map(|found| format!(", as set in {}", found.origin)).unwrap_or_default();
        say(&format!("allowing {what} from {url}{origin}"));
    }
    let (file, real) = found?.in_home?;
    PathTrie::around(policy, &[&real]).ok()?.verdict(&real, Access::Read).allows().then_some(file)
}

fn configured(registry: &Registry, home: Option<&Home>) -> Option<Found> {
    let in_variable = registry.variables.iter().find_map(|name| {
        let value = of_caller(name)?.into_string().ok().filter(|value| value.contains("://"))?;
        Some(Found { value, origin: format!("${name}"), in_home: None })
    });
    in_variable.or_else(|| {
        registry.settings.iter().find_map(|setting| {
            let name = setting.file.strip_prefix("~/");
            let real = match name {
                Some(name) => trusted_user_path(home?, &home?.path.join(name))?,
                None => setting.file.clone().into(),
            };
            let value = setting.value_in(&String::from_utf8_lossy(&read_small(&real)?))?.to_owned();
            Some(Found {
                value,
                origin: setting.file.clone(),
                in_home: name.map(|name| (name.to_owned(), real)),
            })
        })
    })
}
