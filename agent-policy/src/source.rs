//! Reads policies from files and directories.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::Read,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use agent_api::hex;
use agent_common::limits;
use agent_sys::Sha256;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_saphyr::{MessageFormatter, UserMessageFormatter};

use super::{
    Error, Policy, Position,
    builtin::SECRETS_DIRECTORY,
    check,
    directory::Listing,
    profiles::profile_directory,
    resource::{Heading, Manifest},
    schema::Document,
};

/// A fingerprint of the metadata of policy and profile files. It changes whenever a file does, or a symlink that leads
/// to one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FilesFingerprint(Vec<(PathBuf, Option<[u64; 5]>)>);

impl FilesFingerprint {
    pub fn of(paths: &[PathBuf]) -> Self {
        let listed = |path: &PathBuf| Listing::of(path).unwrap_or_default().files;
        // A profile uses a key if its file exists.
        let files = paths.iter().chain(&[profile_directory()]).flat_map(listed).collect::<Vec<_>>();
        Self::of_files(files.into_iter().chain([SECRETS_DIRECTORY.into()]))
    }

    pub(super) fn of_files(files: impl Iterator<Item = PathBuf>) -> Self {
        let facts = |file: fs::Metadata| {
            [file.dev(), file.ino(), file.size(), file.ctime() as u64, file.ctime_nsec() as u64]
        };
        Self(files.map(|file| (file.clone(), file.metadata().ok().map(facts))).collect())
    }
}

/// A policy file, and the digest of what it held when it was read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceFile {
    pub path: String,
    digest: String,
}

impl SourceFile {
    /// `None` unless it is a regular file that can be read.
    pub fn of(file: &Path) -> Option<Self> {
        let text = file.is_file().then(|| read(file).ok()).flatten()?;
        Some(Self { path: file.to_str()?.to_owned(), digest: hex(&Sha256::digest(text)) })
    }

    pub fn has_changed(&self) -> bool {
        Self::of(self.path.as_ref()).is_some_and(|now| now != *self)
    }
}

/// Loads all policies in `paths`, or returns the first error.
pub fn load(paths: &[PathBuf]) -> Result<Vec<Policy>, Error> {
    load_matches(paths)?.into_iter().map(Policy::with_profiles).collect()
}

/// Loads the policies without their profiles, which match nothing. A fault in a profile thus hides no match.
pub fn load_matches(paths: &[PathBuf]) -> Result<Vec<Policy>, Error> {
    let mut policies: Vec<Policy> = Vec::new();
    let mut sources = HashMap::new();
    for path in paths {
        for file in files_at(path)? {
            let source = file.display().to_string();
            let text = read(&file).map_err(|cause| Error::new(&source, None, cause))?;
            for mut policy in parse_without_profiles(&text, &source)? {
                policy.set_provenance(&file, &text);
                if let Some(first) = sources.insert(policy.name.clone(), source.clone()) {
                    return Err(policy.error(
                        policy.position,
                        format_args!("the name `{}` is also used in {first}", policy.name),
                    ));
                }
                if policies.len() == limits::POLICIES {
                    return Err(policy.error(
                        policy.position,
                        format_args!("a node takes at most {} policies", limits::POLICIES),
                    ));
                }
                policies.push(policy);
            }
        }
    }
    Ok(policies)
}

pub fn load_one(path: &Path) -> Result<Policy, Error> {
    load_without_profiles(path)?.with_profiles()
}

/// Loads one policy, and leaves it to the caller to merge its profiles.
pub fn load_without_profiles(path: &Path) -> Result<Policy, Error> {
    <[Policy; 1]>::try_from(load_matches(&[path.to_owned()])?).map(|[policy]| policy).map_err(|policies| {
        let cause = format!("this command takes one policy, but found {}", policies.len());
        Error::new(&path.display().to_string(), None, cause)
    })
}

/// Reads the documents in a file without checking that they are policies. There is at least one.
pub fn load_unchecked(file: &Path) -> Result<Vec<serde_json::Value>, Error> {
    let source = file.display().to_string();
    documents(&read(file).map_err(|cause| Error::new(&source, None, cause))?, &source)
}

/// Parses the text of one file. Each YAML document is one policy.
pub fn parse(text: &str, source: &str) -> Result<Vec<Policy>, Error> {
    parse_without_profiles(text, source)?.into_iter().map(Policy::with_profiles).collect()
}

fn parse_without_profiles(text: &str, source: &str) -> Result<Vec<Policy>, Error> {
    if text.contains("apiVersion")
        && documents::<Heading>(text, source)?.iter().any(|it| it.api_version.is_some())
    {
        return documents::<Manifest>(text, source)?.iter().map(|manifest| manifest.policy(source)).collect();
    }
    parse_documents(text, source)
}

pub(super) fn parse_documents(text: &str, source: &str) -> Result<Vec<Policy>, Error> {
    documents::<Document>(text, source)?.into_iter().map(|document| check::policy(document, source)).collect()
}

/// Parses the YAML documents in `text`. It fails if there is none.
fn documents<T: DeserializeOwned>(text: &str, source: &str) -> Result<Vec<T>, Error> {
    let cause = "there is no policy here; one needs at least `version` and `name`";
    let documents = documents_in(text, source)?;
    if documents.is_empty() { Err(Error::new(source, None, cause)) } else { Ok(documents) }
}

pub(super) fn documents_in<T: DeserializeOwned>(text: &str, source: &str) -> Result<Vec<T>, Error> {
    let options = serde_saphyr::options! {
        // Another tool's `!include` or `!env` tag must not be ignored, leaving the text after it as the value.
        reject_unsupported_tags: true,
        // Many rules may alias one list of ports. The cap on total alias expansion still stops a YAML bomb.
        budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false },
    };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| {
        let error = error.without_snippet();
        let position = error.location().map(|at| Position { line: at.line(), column: at.column() });
        // Quoting the line shows what an editor hides, such as a tab or a no-break space.
        let line = position.and_then(|at| text.lines().nth(at.line.checked_sub(1)? as usize));
        let quote = line.map(|line| format!(", in {:?}", format!("{line:.80}"))).unwrap_or_default();
        let hint = spelling_hint(error);
        Error::new(
            source,
            position,
            format_args!("{}{quote}{hint}", UserMessageFormatter.format_message(error)),
        )
    })
}

fn spelling_hint(error: &serde_saphyr::Error) -> String {
    use serde_saphyr::Error::{SerdeUnknownField, SerdeUnknownVariant};
    match error {
        SerdeUnknownField { field: written, expected, .. }
        | SerdeUnknownVariant { variant: written, expected, .. } => did_you_mean(written, expected),
        _ => String::new(),
    }
}

/// A "did you mean" suffix for a message, or nothing if no expected word is similar enough.
pub(super) fn did_you_mean(written: &str, expected: &[&str]) -> String {
    const MIN_SIMILARITY: f64 = 0.8;
    let plain = |word: &str| word.to_lowercase().replace(['-', '_'], "");
    let scored = expected.iter().map(|&known| (strsim::jaro_winkler(&plain(written), &plain(known)), known));
    let best = scored.filter(|(score, _)| *score >= MIN_SIMILARITY).max_by(|a, b| a.0.total_cmp(&b.0));
    best.map(|(_, word)| format!("; did you mean `{word}`?")).unwrap_or_default()
}

/// The policy files that a path stands for: the file itself, or those in the directory.
pub fn files_at(path: &Path) -> Result<Vec<PathBuf>, Error> {
    let fail = |cause: &dyn std::fmt::Display| Error::new(&path.display().to_string(), None, cause);
    let Listing { files, skipped } = Listing::of(path).map_err(|error| fail(&error))?;
    for (other, cause) in skipped {
        tracing::warn!("skipping {other:?}: {cause}");
    }
    if files.is_empty() {
        return Err(fail(&"this directory has no .yaml, .yml or .json file"));
    }
    Ok(files)
}

pub(super) fn read(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let limit = limits::POLICY_FILE_BYTES;
    File::open(path)
        .and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read it: {error}"))?;
    if bytes.len() > limit {
        return Err("a policy file may be at most 1 MiB".to_owned());
    }
    decode(&bytes)
}

/// Decodes UTF-8, or UTF-16 with a byte order mark, which Windows tools write.
fn decode(bytes: &[u8]) -> Result<String, String> {
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(bytes);
    let line_of = |mark: char| text.split(mark).next().unwrap_or_default().matches('\n').count() + 1;
    if is_damaged {
        let line = line_of('\u{fffd}');
        return Err(format!("line {line} is not valid {}; save the file as UTF-8", encoding.name()));
    }
    if text.contains('\0') {
        let line = line_of('\0');
        return Err(format!(
            "line {line} has a zero byte, as in UTF-16 without a byte order mark; save the file as UTF-8"
        ));
    }
    Ok(text.into_owned())
}
