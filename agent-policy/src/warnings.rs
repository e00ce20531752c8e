//! Warnings about things in a policy that are valid, but probably not intended.

use std::{fmt::Display, path::PathBuf};

use super::{
    AppliedProfile, Error, Located, Lookups, PathList, PathPattern, PathRule, PodMatch, Policy, Position,
    Resolvers, name_services,
};

impl Policy {
    /// Set `needs_match` for a policy that the daemon loads, which does nothing without a `match`.
    pub fn warnings(&self, needs_match: bool) -> Vec<Error> {
        let mut warnings = Vec::new();
        for rule in &self.paths {
            warnings.extend(
                self.through_symlink(&rule.value.pattern, rule.position)
                    .into_iter()
                    .chain(self.run_together(rule))
                    .chain(self.unfiltered_dns(rule)),
            );
        }
        let allowed = self.exec.allow.iter().map(|it| Located { value: &it.value, position: it.position });
        warnings.extend(
            allowed
                .chain(self.located_programs())
                .filter_map(|it| self.through_symlink(it.value, it.position)),
        );
        warnings.extend(self.exec_warnings());
        if needs_match {
            warnings.extend(self.absent_roots());
            if self.selectors.is_empty() && !self.matches_images() {
                warnings.push(self.warning(None, "with no `match`, it confines nothing"));
            }
        }
        // `run` takes keys and registries from its caller, and says what is missing.
        if !self.is_of_run && (needs_match || !self.selectors.is_empty() || self.matches_images()) {
            warnings.extend(self.profiles.iter().flat_map(|profile| self.unmet_needs(profile)));
        }
        let is_any_namespace =
            |pod: &Located<PodMatch>| pod.value.namespace.as_deref().is_none_or(|name| name == "*");
        if let Some(credential) = self.credentials.first().filter(|_| self.pods.iter().any(is_any_namespace))
        {
            let cause = "a `pod` match names no namespace, so whoever can create a pod in any namespace can use this credential";
            warnings.push(self.warning(credential.position, cause));
        }
        if !self.container_layer.is_listed()
            && (self.is_of_run || (self.selectors.is_empty() && !self.matches_images()))
        {
            let cause = "files.containerLayer has no effect under `paddock run`; it needs a `match` for containers or pods";
            warnings.push(self.warning(None, cause));
        }
        if let Some(secret) = self.secret_matching_bundles().filter(|_| self.has_writable_layer()) {
            let cause = format!(
                "the secret {secret} matches CA bundles, so packages such as ca-certificates and certifi cannot be installed in the layer"
            );
            warnings.push(self.warning(None, &cause));
        }
        if self.resolvers == Resolvers::Listed(Vec::new()) {
            let cause = "network.resolvers is empty, so this host is reachable only if Docker's embedded DNS server resolves it";
            let direct = self.hosts.iter().find(|rule| !rule.value.needs_proxy);
            warnings.extend(direct.map(|rule| self.warning(rule.position, cause)));
        } else if self.lookups == Lookups::Listed && self.hosts.is_empty() {
            let cause = "no `host` rule lists a name, so every DNS query is refused; list the names, or set network.lookups to `any`";
            warnings.push(self.warning(None, cause));
        }
        warnings
    }

    /// Builds a warning. It names the policy, since a file may hold several.
    pub(super) fn warning(&self, position: Option<Position>, cause: impl Display) -> Error {
        self.error(position, format_args!("policy {}: {cause}", self.name))
    }

    /// Whether it matches containers or pods, which have their own file systems.
    pub fn matches_images(&self) -> bool {
        !(self.containers.is_empty() && self.pods.is_empty())
    }

    pub fn matches_only_images(&self) -> bool {
        !self.is_of_run && self.selectors.is_empty() && self.matches_images()
    }

    /// Warnings about write roots that do not exist. `run` omits these: its command often creates the root, and it
    /// explains each refusal immediately.
    pub fn absent_roots(&self) -> impl Iterator<Item = Error> {
        let may_share_files = !self.selectors.is_empty() || !self.matches_images();
        let roots =
            self.paths.iter().filter(move |rule| may_share_files && rule.value.list == PathList::Write);
        roots.filter_map(|rule| {
            let path = rule.value.pattern.literal_part();
            // `check` may run as a user who cannot look there.
            path.try_exists().is_ok_and(|exists| !exists).then(|| {
                let cause = format!("files.write: {path:?} does not exist on this machine");
                self.warning(
                    rule.position,
                    format_args!(
                        "{cause}; the rule applies once it is created, and in sandboxes that have the path"
                    ),
                )
            })
        })
    }

    fn unmet_needs(&self, profile: &AppliedProfile) -> impl Iterator<Item = Error> {
        let state = profile.state.first().filter(|_| !self.selectors.is_empty()).map(|state| {
            format!(
                "with a `cgroup` match, ~/{state} is not made writable, as the same program outside would execute \
                 what is written there; give the sandbox a HOME inside a write root"
            )
        });
        let registry = profile.lacks_registry.then(|| {
            format!("downloads are refused, as network.registries has no URL for `{}`", profile.name)
        });
        let causes = [state, profile.missing_key.clone(), registry].into_iter().flatten();
        causes.map(|cause| self.warning(None, format_args!("profile {}: {cause}", profile.name)))
    }

    fn through_symlink(&self, pattern: &PathPattern, position: Option<Position>) -> Option<Error> {
        let path = PathBuf::from(pattern.to_string());
        let (link, real) =
            path.ancestors().find_map(|directory| Some((directory, directory.canonicalize().ok()?)))?;
        // A pod has files of its own, and its policy is often checked on a laptop.
        (path.is_absolute() && link != real && self.pods.is_empty()).then(|| {
            let cause =
                format!("on this machine {link:?} resolves to {real:?}, and rules apply to paths after symlinks are resolved");
            self.warning(position, format_args!("{cause}; list the real path too"))
        })
    }

    fn unfiltered_dns(&self, rule: &Located<PathRule>) -> Option<Error> {
        let is_opened = |socket: &&str| socket.parse().is_ok_and(|socket| rule.value.pattern.covers(&socket));
        let matters = rule.value.list == PathList::UnixSockets && self.lookups == Lookups::Listed;
        let socket = name_services::FOR_HOSTS.into_iter().filter(|_| matters).find(is_opened)?;
        let cause = "through which a sandbox can look up any name, and whose answers no `host` rule sees";
        Some(self.warning(rule.position, format_args!("network.unixSockets opens {socket}, {cause}")))
    }

    /// Warns about a path that looks like two. YAML joins items that lack a comma or are indented unevenly, and such a
    /// secret protects nothing.
    fn run_together(&self, rule: &Located<PathRule>) -> Option<Error> {
        let is_odd = |name: &String| name.ends_with(|c: char| c.is_whitespace() || c == ',');
        let path = rule.value.pattern.to_string();
        rule.value.pattern.components().iter().any(is_odd).then(|| {
            let cause =
                format!("{path:?} is read as one path, with a component that ends in a space or a comma");
            self.warning(rule.position, format_args!("{cause}; give each path an item of its own"))
        })
    }
}
