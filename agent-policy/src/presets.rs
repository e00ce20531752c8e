//! The presets of `files.use`. Each is the file rules of the built-in profile of the same name.

use std::{collections::BTreeMap, sync::LazyLock};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ProfileFile;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Preset {
    Python,
    Node,
    Rust,
    Go,
    Java,
    ProtectWorkspace,
}

impl Preset {
    pub const KEY: &str = "files.use";

    /// The rule that events report when this preset decides.
    pub fn rule(self) -> agent_api::Rule {
        agent_api::Rule::Entry(Self::KEY.into(), self.name().to_owned())
    }

    pub const LANGUAGES: [Self; 5] = [Self::Python, Self::Node, Self::Rust, Self::Go, Self::Java];

    pub fn name(self) -> &'static str {
        match self {
            Self::Python => "python",
            Self::Node => "node",
            Self::Rust => "rust",
            Self::Go => "go",
            Self::Java => "java",
            Self::ProtectWorkspace => "protect-workspace",
        }
    }

    /// The paths that the preset makes writable in each home directory. Configuration files and installed programs are
    /// not included.
    pub fn caches(self) -> &'static [String] {
        static CACHES: LazyLock<BTreeMap<Preset, Vec<String>>> = LazyLock::new(|| {
            let of = |preset: Preset| {
                let file = ProfileFile::built_in().find(|file| file.name == preset.name());
                let profile = file.and_then(|file| file.load().ok()).expect("a valid built-in profile");
                (preset, profile.applied.home_paths.into_iter().map(|(_, path)| path).collect())
            };
            Preset::LANGUAGES.map(of).into()
        });
        if self == Self::ProtectWorkspace { &[] } else { &CACHES[&self] }
    }
}

/// The hooks that are read-only in any `.git/hooks`. They are listed by name because `git init` must be able to write
/// samples there.
pub const GIT_HOOKS: &[&str] = &[
    "applypatch-msg",
    "commit-msg",
    "fsmonitor-watchman",
    "p4-changelist",
    "p4-post-changelist",
    "p4-pre-submit",
    "p4-prepare-changelist",
    "post-applypatch",
    "post-checkout",
    "post-commit",
    "post-index-change",
    "post-merge",
    "post-receive",
    "post-rewrite",
    "post-update",
    "pre-applypatch",
    "pre-auto-gc",
    "pre-commit",
    "pre-merge-commit",
    "pre-push",
    "pre-rebase",
    "pre-receive",
    "prepare-commit-msg",
    "proc-receive",
    "push-to-checkout",
    "reference-transaction",
    "sendemail-validate",
    "update",
];

/// Files that a shell, an editor or an agent would execute or load. They are read-only at the top of each write root.
/// Deeper down they stay writable, or a repository that tracks one could not be cloned.
pub const STARTUP_FILES: &[&str] = &[
    ".aider.conf.yml",
    ".bash_login",
    ".bash_logout",
    ".bash_profile",
    ".bashrc",
    ".claude",
    ".codex",
    ".config/fish",
    ".config/git",
    ".config/nvim",
    ".cursor",
    ".devcontainer",
    ".dir-locals.el",
    ".envrc",
    ".exrc",
    ".gemini",
    ".gitconfig",
    ".github/hooks",
    ".helix",
    ".idea",
    ".kiro",
    ".lazy.lua",
    ".mcp.json",
    ".nvim.lua",
    ".nvimrc",
    ".opencode",
    ".profile",
    ".vimrc",
    ".vscode",
    ".windsurf",
    ".zed",
    ".zlogin",
    ".zprofile",
    ".zshenv",
    ".zshrc",
    "opencode.json",
    "opencode.jsonc",
];
