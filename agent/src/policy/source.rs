//! Reads policies from files and folders.

use std::{
    collections::HashMap,
    fs::{self, File},
    io::Read,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use agent_common::limits;
use serde_saphyr::{MessageFormatter, UserMessageFormatter};

use super::{Error, Policy, Position, check, schema::Document};

/// Changes whenever a policy file does, or a link on the way to one.
#[derive(Debug, Default, PartialEq)]
pub struct Stamp(Vec<(PathBuf, Option<[u64; 5]>)>);

impl Stamp {
    pub fn of(paths: &[PathBuf]) -> Self {
        let files = paths.iter().flat_map(|path| listing(path).map(|(files, _)| files).unwrap_or_default());
        let facts = |file: fs::Metadata| {
            [file.dev(), file.ino(), file.size(), file.ctime() as u64, file.ctime_nsec() as u64]
        };
        Self(files.map(|file| (file.clone(), file.metadata().ok().map(facts))).collect())
    }
}

/// All policies in `paths`, or the first fault.
pub fn load(paths: &[PathBuf]) -> Result<Vec<Policy>, Error> {
    let mut policies: Vec<Policy> = Vec::new();
    let mut sources = HashMap::new();
    for path in paths {
        for file in files_at(path)? {
            let source = file.display().to_string();
            for policy in parse(&read(&file).map_err(|cause| Error::new(&source, None, cause))?, &source)? {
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
    <[Policy; 1]>::try_from(load(&[path.to_owned()])?).map(|[policy]| policy).map_err(|policies| {
        let cause = format!("this command takes one policy, and here are {}", policies.len());
        Error::new(&path.display().to_string(), None, cause)
    })
}

/// The policies in one file's text: a YAML document each.
pub fn parse(text: &str, source: &str) -> Result<Vec<Policy>, Error> {
    let documents: Vec<Document> = serde_saphyr::from_multiple(text).map_err(|error| {
        let error = error.without_snippet();
        let position = error.location().map(|at| Position { line: at.line(), column: at.column() });
        // Quoting the line shows what an editor hides, such as a tab or a no-break space.
        let line = position.and_then(|at| text.lines().nth(at.line.checked_sub(1)? as usize));
        let quote = line.map(|line| format!(", in {:?}", format!("{line:.80}"))).unwrap_or_default();
        let hint = likely_word(error).map(|word| format!("; did you mean `{word}`?")).unwrap_or_default();
        Error::new(
            source,
            position,
            format_args!("{}{quote}{hint}", UserMessageFormatter.format_message(error)),
        )
    })?;
    if documents.is_empty() {
        return Err(Error::new(
            source,
            None,
            "there is no policy here; one needs at least `version` and `name`",
        ));
    }
    documents.into_iter().map(|document| check::policy(document, source)).collect()
}

fn likely_word(error: &serde_saphyr::Error) -> Option<&'static str> {
    use serde_saphyr::Error::{SerdeUnknownField, SerdeUnknownVariant};
    const ALIKE: f64 = 0.8;
    let (SerdeUnknownField { field: written, expected, .. }
    | SerdeUnknownVariant { variant: written, expected, .. }) = error
    else {
        return None;
    };
    let plain = |word: &str| word.to_lowercase().replace(['-', '_'], "");
    let scored = expected.iter().map(|&known| (strsim::jaro_winkler(&plain(written), &plain(known)), known));
    scored.filter(|(score, _)| *score >= ALIKE).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, known)| known)
}

/// The policy files at a path, and the other files there.
fn listing(path: &Path) -> std::io::Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    if !path.is_dir() {
        return Ok((vec![path.to_owned()], Vec::new()));
    }
    let mut files =
        fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    // Hidden names are editors' lock files and the inner workings of a ConfigMap.
    files.retain(|file| file.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b".")));
    files.sort();
    Ok(files.into_iter().partition(|file| {
        file.extension()
            .is_some_and(|end| ["yaml", "yml", "json"].iter().any(|known| end.eq_ignore_ascii_case(known)))
    }))
}

fn files_at(path: &Path) -> Result<Vec<PathBuf>, Error> {
    let fail = |cause: &dyn std::fmt::Display| Error::new(&path.display().to_string(), None, cause);
    let (files, others) = listing(path).map_err(|error| fail(&error))?;
    for other in others {
        tracing::warn!("skipping {other:?}: a policy's name ends in .yaml, .yml or .json");
    }
    if files.is_empty() {
        return Err(fail(&"this folder has no .yaml, .yml or .json file"));
    }
    Ok(files)
}

fn read(path: &Path) -> Result<String, String> {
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

/// UTF-8, or UTF-16 as Windows tools save it.
fn decode(bytes: &[u8]) -> Result<String, String> {
    let unmarked = match bytes {
        [0, ..] => encoding_rs::UTF_16BE,
        [_, 0, ..] => encoding_rs::UTF_16LE,
        _ => encoding_rs::UTF_8,
    };
    let (text, encoding, is_damaged) = unmarked.decode(bytes);
    if is_damaged {
        let line = text.split('\u{fffd}').next().unwrap_or_default().matches('\n').count() + 1;
        return Err(format!("line {line} is not valid {}; save the file as UTF-8", encoding.name()));
    }
    Ok(text.into_owned())
}
