//! The user's identity and settings for git inside the sandbox, without the user's credentials.

use std::path::{Path, PathBuf};

use agent_policy::holds_credential;

use super::config::Setting;

/// Git's own sections that say how to work. Any other may be a tool's, with its token under any name.
const SECTIONS: [&str; 32] = [
    "add",
    "advice",
    "alias",
    "am",
    "apply",
    "author",
    "blame",
    "branch",
    "checkout",
    "color",
    "column",
    "commit",
    "committer",
    "core",
    "diff",
    "fetch",
    "filter",
    "grep",
    "init",
    "log",
    "merge",
    "pretty",
    "pull",
    "push",
    "rebase",
    "rerere",
    "safe",
    "stash",
    "status",
    "submodule",
    "tag",
    "user",
];
/// The sandbox has no key to sign or log in with, and cannot reach a daemon outside.
const NEEDING_THE_HOST: [&str; 7] =
    ["askpass", "forcesignannotated", "fsmonitor", "gpgsign", "signingkey", "sshcommand", "templatedir"];
/// Each names a file or a directory that git reads, with where that is by default.
const PATHS: [(&str, Option<&str>); 4] = [
    ("commit.template", None),
    ("core.attributesfile", Some(".config/git/attributes")),
    ("core.excludesfile", Some(".config/git/ignore")),
    ("core.hookspath", None),
];

pub struct Identity {
    pub settings: Vec<Setting>,
    /// The absolute paths that those name.
    pub files: Vec<PathBuf>,
}

impl Identity {
    pub fn new(mut settings: Vec<Setting>, home: &Path) -> Self {
        settings.retain(|it| {
            SECTIONS.contains(&it.section()) && !NEEDING_THE_HOST.contains(&it.name()) && !has_credential(it)
        });
        let mut files = Vec::new();
        for (key, usual) in PATHS {
            let named =
                settings.iter().rfind(|it| it.key == key).map(|it| super::expand_home(&it.value, Some(home)));
            let usual = usual.map(|name| home.join(name)).filter(|file| file.exists());
            if let Some(file) = named.or(usual).filter(|file| file.is_absolute()) {
                settings.retain(|it| it.key != key);
                settings.push(Setting::new(key, file.to_string_lossy()));
                files.push(file);
            }
        }
        Self { settings, files }
    }
}

/// A subsection is a branch's or a remote's name, or a URL.
fn has_credential(setting: &Setting) -> bool {
    holds_credential(&format!("{} = {}", setting.name(), setting.value)) || holds_credential(&setting.key)
}

/// A repository's settings with no credential in them, or `None` if they have none anyway. A remote keeps its URL, without the user.
pub fn without_credentials(settings: &[Setting]) -> Option<Vec<Setting>> {
    let cleaned = |setting: &Setting| {
        let url = setting
            .value
            .split_once("://")
            .and_then(|(scheme, rest)| Some(format!("{scheme}://{}", rest.split_once('@')?.1)));
        [Some(setting.value.clone()), url]
            .into_iter()
            .flatten()
            .map(|value| Setting::new(&setting.key, value))
            .find(|it| !has_credential(it))
    };
    settings.iter().any(has_credential).then(|| settings.iter().filter_map(cleaned).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(pairs: &[(&str, &str)]) -> Vec<Setting> {
        pairs.iter().map(|(key, value)| Setting::new(key, *value)).collect()
    }

    #[test]
    fn the_users_settings_lose_credentials_and_signing() {
        let kept = [
            ("user.email", "dev@example.org"),
            ("alias.co", "checkout"),
            ("branch.token-refresh.rebase", "true"),
        ];
        let dropped = [
            ("commit.gpgsign", "true"),
            ("credential.helper", "store"),
            ("http.extraheader", "Authorization: Basic eA=="),
            ("some-tool.login", "made-up"),
            ("alias.up", "push https://dev:made-up@example.org/r"),
            ("core.excludesfile", "~/ignored"),
        ];
        let identity = Identity::new(settings(&[&kept[..], &dropped].concat()), "/nowhere".as_ref());
        assert_eq!(
            identity.settings,
            settings(&[&kept[..], &[("core.excludesfile", "/nowhere/ignored")]].concat())
        );
        assert_eq!(identity.files, [Path::new("/nowhere/ignored")]);
    }

    #[test]
    fn a_repositorys_settings_are_rewritten_only_if_they_hold_a_credential() {
        let clean =
            [("remote.origin.url", "https://example.org/r"), ("remote.ssh.url", "ssh://git@example.org/r")];
        assert_eq!(without_credentials(&settings(&clean)), None);
        let of_ci = [
            ("remote.origin.url", "https://ci:made-up@example.org/r"),
            ("http.https://example.org/.extraheader", "A: b"),
            clean[1],
        ];
        assert_eq!(without_credentials(&settings(&of_ci)), Some(settings(&clean)));
    }
}
