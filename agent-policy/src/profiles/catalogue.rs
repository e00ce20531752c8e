//! Finds profiles by name: the administrator's files, and those that are built in.

use std::{borrow::Cow, collections::BTreeMap, env, path::PathBuf};

use super::Profile;
use crate::{Error, check, directory::Listing, source};

macro_rules! built_in {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../../profiles/", $name, ".yaml")))),*] };
}

const BUILT_IN: &[(&str, &str)] = built_in![
    "aider",
    "claude-code",
    "codex",
    "gemini-cli",
    "github",
    "go",
    "java",
    "node",
    "opencode",
    "protect-workspace",
    "python",
    "rust"
];

/// The directory of the administrator's profiles.
pub fn profile_directory() -> PathBuf {
    env::var_os("PADDOCK_PROFILES").map_or_else(|| "/etc/paddock/profiles".into(), PathBuf::from)
}

pub struct ProfileFile {
    pub name: String,
    origin: Origin,
}

enum Origin {
    BuiltIn(&'static str),
    File(PathBuf),
}

impl ProfileFile {
    pub(crate) fn built_in() -> impl Iterator<Item = Self> {
        BUILT_IN.iter().map(|&(name, text)| Self { name: name.to_owned(), origin: Origin::BuiltIn(text) })
    }

    /// Every profile, in order of name. A file replaces the built-in profile of the same name.
    pub fn all() -> Result<Vec<Self>, Error> {
        let mut all = BTreeMap::from_iter(Self::built_in().map(|it| (it.name.clone(), it)));
        let directory = profile_directory();
        if directory.is_dir() {
            let listing = Listing::of(&directory)
                .map_err(|cause| Error::new(&directory.display().to_string(), None, cause))?;
            for (file, cause) in listing.skipped {
                tracing::warn!("skipping {file:?}: {cause}");
            }
            for file in listing.files {
                let name = file.file_stem().unwrap_or_default().to_string_lossy().into_owned();
                let found = Self { name: name.clone(), origin: Origin::File(file) };
                let source = found.source();
                if let Some(Self { origin: Origin::File(first), .. }) = all.insert(name, found) {
                    return Err(Error::new(
                        &source,
                        None,
                        format_args!("{first:?} is a profile of the same name"),
                    ));
                }
            }
        }
        Ok(all.into_values().collect())
    }

    /// The one of `all` that has this name. The error lists the names.
    pub fn named<'a>(all: &'a [Self], name: &str) -> Result<&'a Self, String> {
        all.iter().find(|it| it.name == name).ok_or_else(|| {
            let names = Vec::from_iter(all.iter().map(|it| it.name.as_str()));
            format!(
                "`{name}` is not a profile; there are {}, and your own go in {}{}",
                names.join(", "),
                profile_directory().display(),
                source::did_you_mean(name, &names)
            )
        })
    }

    /// The file's path, or "built-in".
    pub fn source(&self) -> String {
        match &self.origin {
            Origin::BuiltIn(_) => "built-in".to_owned(),
            Origin::File(file) => file.display().to_string(),
        }
    }

    pub fn text(&self) -> Result<Cow<'static, str>, Error> {
        match &self.origin {
            Origin::BuiltIn(text) => Ok((*text).into()),
            Origin::File(file) => {
                source::read(file).map(Cow::Owned).map_err(|cause| Error::new(&self.source(), None, cause))
            }
        }
    }

    pub fn load(&self) -> Result<Profile, Error> {
        Profile::parse(&self.text()?, &self.name, &self.source())
    }
}

impl Profile {
    pub(crate) fn parse(text: &str, name: &str, source: &str) -> Result<Self, Error> {
        match <[_; 1]>::try_from(source::documents_in(text, source)?) {
            Ok([document]) => check::profile(document, name, source),
            Err(_) => Err(Error::new(source, None, "a profile's file must hold exactly one YAML document")),
        }
    }
}
