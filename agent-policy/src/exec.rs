//! `process.exec`: which files a sandbox may run.

use std::{collections::BTreeSet, fs, os::unix::fs::MetadataExt, path::Path};

use agent_api::Mode;
use agent_common::{
    exec,
    files::{Access, Node},
    limits,
    rule::{Fixed, NO_RULE, RuleId, Verdict},
    sandbox::Settings,
    violation::Kind,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    Compiled, Error, Located, PathList, PathPattern, Policy,
    check::{Invalid, invalid, items, program_pattern},
    compiled::Rules,
    entries::{Effect, Entry},
    schema::{List, Restriction, Text, not_null},
    setting::Setting,
};

pub const ALLOW: &str = "process.exec.allow";
pub const DENY: &str = "process.exec.deny";

/// The directories that most distributions have made symlinks into `/usr`.
const MERGED_INTO_USR: [&str; 6] = ["bin", "lib", "lib32", "lib64", "libx32", "sbin"];
/// Directories that may be writable without a `write` entry, and that hold no program to protect.
const SCRATCH: [&str; 3] = ["/dev/shm", "/tmp", "/var/tmp"];
/// The program of a pod's first container, which only holds its namespaces.
const PAUSE: &str = "/pause";

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(rename = "Exec")]
pub struct Section {
    /// The only programs and libraries that may run, each with everything below it. Defaults to all.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "Vec<String>", length(min = 1))]
    allow: Restriction,
    /// Programs that may be neither run nor copied, each with everything below it. It takes precedence over `allow`.
    #[schemars(with = "Option<Vec<String>>")]
    deny: List<Text>,
    /// `deny` refuses to run anything that the sandbox could have written, memfds included. Defaults to `allow`.
    from_writable: Option<FromWritable>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum FromWritable {
    #[default]
    Allow,
    Deny,
}

/// The validated section.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Exec {
    /// Empty means everything.
    pub allow: Vec<Located<PathPattern>>,
    pub deny: Vec<Located<PathPattern>>,
    pub from_writable: FromWritable,
}

impl Exec {
    pub(crate) fn check(Section { allow, deny, from_writable }: Section) -> Result<Self, Invalid> {
        let mut all = allow.iter().flat_map(|list| list.value.iter().flatten()).chain(deny.iter().flatten());
        if let Some(excess) = all.nth(limits::PATHS) {
            return invalid(excess, format_args!("process.exec takes at most {} paths", limits::PATHS));
        }
        Ok(Self {
            allow: items(&allow, "allow", program_pattern)?,
            deny: deny.iter().flatten().map(program_pattern).collect::<Result<_, _>>()?,
            from_writable: from_writable.unwrap_or_default(),
        })
    }

    pub fn is_unset(&self) -> bool {
        *self == Self::default()
    }

    /// Each list's key, and its entries as they are written in a policy file.
    pub(crate) fn lists(&self) -> [(&'static str, Vec<String>); 2] {
        [(ALLOW, &self.allow), (DENY, &self.deny)]
            .map(|(key, list)| (key, list.iter().map(|entry| entry.value.to_string()).collect()))
    }

    pub(crate) fn setting(&self) -> Setting {
        Setting::switch(
            "process.exec.fromWritable",
            self.from_writable,
            self.from_writable == FromWritable::Allow,
        )
        .with_blind_spot(BLIND_SPOT)
    }

    /// Whether it may refuse a library that `old` allowed.
    pub(crate) fn is_stricter_than(&self, old: &Self) -> bool {
        let covers_all = |list: &[Located<PathPattern>], others: &[Located<PathPattern>]| {
            others.iter().all(|other| list.iter().any(|own| own.value.covers(&other.value)))
        };
        let allows_less =
            !self.allow.is_empty() && (old.allow.is_empty() || !covers_all(&self.allow, &old.allow));
        allows_less || !covers_all(&old.deny, &self.deny)
    }

    pub(crate) fn flags(&self) -> [(u64, bool); 3] {
        [
            (Settings::EXEC_RULES, !self.is_unset()),
            (Settings::EXEC_DENY, !self.deny.is_empty()),
            (Settings::NO_EXEC_FROM_WRITABLE, self.from_writable == FromWritable::Deny),
        ]
    }
}

pub const BLIND_SPOT: &str = "lets fewer files run, but allowed loads of libraries";

/// What the path trie needs for `process.exec`.
#[derive(Default)]
pub(crate) struct ExecEntries {
    /// Those of the automaton of `agent_common::exec`.
    pub own: Vec<Entry>,
    /// Those among the file rules, which keep a program at its path.
    pub protections: Vec<Entry>,
    /// The inode number and the size of each denied program of this machine, and its rule.
    pub denied_inodes: Vec<(u64, u64, RuleId)>,
}

impl Policy {
    /// Whether the kernel must see what its sandboxes run.
    pub(crate) fn needs_exec_hooks(&self) -> bool {
        !self.exec.is_unset() || !self.programs().is_empty()
    }

    pub(crate) fn exec_entries(&self, rules: &mut Rules) -> ExecEntries {
        let mut entries = ExecEntries::default();
        if !self.needs_exec_hooks() {
            return entries;
        }
        let entry = |pattern: &PathPattern, effect, rule| Entry { pattern: pattern.clone(), effect, rule };
        let built_in = |path: &str| PathPattern::literal(path).expect("a valid path");
        if self.exec.allow.is_empty() {
            entries.own.push(entry(&built_in("/"), Effect::ExecAllow, Fixed::AnyProgram.id()));
        }
        let rule = rules.add(None, "every sandbox may run `paddock why`, and a pod its pause container");
        let pause = (!self.pods.is_empty()).then_some(PAUSE);
        for path in [agent_sys::SHARED_BINARY].into_iter().chain(pause).filter(|_| !self.exec.is_unset()) {
            entries.own.push(entry(&built_in(path), Effect::ExecAllow, rule));
            entries.protections.push(entry(&built_in(path), Effect::Protect, rule));
        }
        for Located { value: pattern, .. } in &self.exec.allow {
            entries.own.push(entry(pattern, Effect::ExecAllow, rules.add(Some(ALLOW), pattern)));
        }
        for Located { value: pattern, .. } in &self.exec.deny {
            let rule = rules.add(Some(DENY), pattern);
            for alias in self.aliases(pattern) {
                entries.own.push(entry(&alias, Effect::Secret, rule));
                // A `write` entry for the same path overrides this, which gives the effect of a `noexec` mount.
                if !SCRATCH.contains(&alias.to_string().as_str()) {
                    entries.protections.push(entry(&alias, Effect::Protect, rule));
                }
            }
            let file = self.file_on_host(pattern).filter(fs::Metadata::is_file);
            entries.denied_inodes.extend(file.map(|file| (file.ino(), file.size(), rule)));
        }
        let was_writable = self.was_writable.iter();
        entries.own.extend(was_writable.map(|root| entry(root, Effect::Flag(Node::WAS_WRITABLE), NO_RULE)));
        entries.own.extend(self.program_entries());
        entries
    }

    /// The file that a pattern names on this machine, if the policy's sandboxes see this machine's files.
    pub(crate) fn file_on_host(&self, pattern: &PathPattern) -> Option<fs::Metadata> {
        let is_on_host = pattern.is_literal() && !self.matches_only_images();
        is_on_host.then(|| fs::metadata(pattern.to_string()).ok())?
    }

    /// The paths that a denied program may really have. The kernel sees them with symlinks resolved, and a rule that
    /// missed would look enforced.
    fn aliases(&self, pattern: &PathPattern) -> BTreeSet<PathPattern> {
        let is_merged = |name: &String| MERGED_INTO_USR.contains(&name.as_str());
        let twin = match pattern.components() {
            [first, ..] if is_merged(first) => format!("/usr{pattern}").parse().ok(),
            [usr, second, ..] if usr == "usr" && is_merged(second) => {
                pattern.to_string()["/usr".len()..].parse().ok()
            }
            _ => None,
        };
        let resolved = self.file_on_host(pattern).map(|_| pattern.with_resolved_path());
        [pattern.clone()].into_iter().chain(twin).chain(resolved.into_iter().flatten()).collect()
    }

    /// Warns about rules that would keep every program from starting, or that other keys undo.
    pub(crate) fn exec_warnings(&self) -> impl Iterator<Item = Error> {
        let has_libraries = |entry: &Located<PathPattern>| match entry.value.components() {
            [] => true,
            [only] if ["usr", "nix"].contains(&only.as_str()) => true,
            names => names.iter().any(|name| name.starts_with("lib") || name == "store"),
        };
        let (has_allowlist, denies_writable) =
            (!self.exec.allow.is_empty(), self.exec.from_writable == FromWritable::Deny);
        let is_all_writable = self.has_writable_layer() && self.listed(PathList::ReadOnly).next().is_none();
        let relies_on_files = (denies_writable && self.modes.process == Mode::Enforce)
            || (!self.programs().is_empty() && self.modes.network == Mode::Enforce);
        let causes = [
            (
                has_allowlist && !self.exec.allow.iter().any(has_libraries),
                "process.exec.allow lists no libraries, such as /usr/lib, so only static programs can start",
            ),
            (
                is_all_writable && denies_writable,
                "in a writable container layer, `fromWritable: deny` lets no program of the image run; \
                 list their directories in files.readOnly",
            ),
            (
                is_all_writable && has_allowlist && !denies_writable,
                "in a writable container layer, a sandbox can add any program to what process.exec.allow lists; \
                 list those paths in files.readOnly",
            ),
            (
                relies_on_files && self.modes.files == Mode::Audit,
                "while `files` is in audit mode a sandbox can write anywhere, which defeats `fromWritable` and `programs`",
            ),
        ];
        causes.into_iter().filter(|(holds, _)| *holds).map(|(_, cause)| self.warning(None, cause))
    }
}

impl Compiled {
    /// As `Policy::needs_exec_hooks`, without a search of the rules.
    pub fn needs_exec_hooks(&self) -> bool {
        self.settings.has(Settings::EXEC_RULES | Settings::PROGRAMS)
    }

    pub(crate) fn can_write(&self, path: &Path, in_layer: bool) -> bool {
        match in_layer && self.policy.has_writable_layer() {
            true => self.path_trie.verdict_in_layer(path, Access::Write).allows(),
            false => self.path_trie.verdict(path, Access::Write).allows(),
        }
    }

    /// Whether a sandbox could have written the file at this path, now or under a grant that has ended.
    pub(crate) fn could_write(&self, path: &Path, in_layer: bool) -> bool {
        self.can_write(path, in_layer)
            || self.path_trie.exec_state(path).is_some_and(|at| at.flags & Node::WAS_WRITABLE != 0)
    }

    pub(crate) fn exec_verdict(&self, path: &Path, in_layer: bool) -> Verdict {
        let Some(mut at) = self.path_trie.exec_state(path) else {
            return Verdict::allow(Fixed::AnyProgram.id());
        };
        let file = fs::metadata(path).ok().filter(|file| file.nlink() > 1 && at.exec_denied_by() == NO_RULE);
        if let Some(denied) = file.and_then(|file| self.path_trie.denied_inode(file.ino(), file.size())) {
            at = denied;
        }
        exec::verdict(&self.settings, &at, self.could_write(path, in_layer))
    }

    /// The refusal to read a denied program. A file that this machine lacks is taken to be one.
    pub(crate) fn copy_refusal(&self, path: &Path, in_layer: bool) -> Option<Verdict> {
        let is_program =
            || fs::metadata(path).map_or(true, |file| file.is_file() && file.mode() & 0o111 != 0);
        let verdict = (!self.policy.exec.deny.is_empty()).then(|| self.exec_verdict(path, in_layer))?;
        (verdict.is(Kind::ExecDenied) && !self.could_write(path, in_layer) && is_program()).then_some(verdict)
    }

    /// The verdict on running a file that has no path, such as a memfd.
    pub(crate) fn memfd_verdict(&self) -> Verdict {
        let root = self.path_trie.exec_state("/".as_ref());
        root.map_or(Verdict::allow(Fixed::AnyProgram.id()), |root| exec::verdict(&self.settings, &root, true))
    }

    /// Rejects an entry of `allow` under which nothing could run.
    pub(crate) fn reject_ineffective_exec(&self) -> Result<(), Error> {
        for Located { value: pattern, position } in &self.policy.exec.allow {
            let verdict = self.exec_verdict(pattern.to_string().as_ref(), false);
            if !verdict.allows() && self.policy.was_writable.is_empty() {
                let winner = Self::rule_of(Some(self), verdict.rule());
                return Err(self
                    .policy
                    .error(*position, format_args!("{ALLOW}: {pattern} has no effect against {winner}")));
            }
        }
        Ok(())
    }
}
