//! Validates a parsed profile. No error quotes a variable's value.

use std::collections::BTreeMap;

use super::{Invalid, add_path, check_version, credentials, invalid, located, network, secret_source};
use crate::{
    AppliedProfile, Error, HOMES, PathList, PathPattern, Policy, Profile,
    profiles::{Login, Registry, RegistrySetting},
    schema::{
        self, Text,
        profile::{self, Document},
    },
};

pub fn profile(document: Document, name: &str, source: &str) -> Result<Profile, Error> {
    build(document, name, source)
        .map_err(|Invalid(position, cause)| Error::new(source, Some(position), cause))
}

fn build(document: Document, name: &str, source: &str) -> Result<Profile, Invalid> {
    let Document {
        version,
        description,
        tested,
        gives_away,
        state,
        files,
        env,
        network,
        credentials,
        login,
        registry,
        process,
        install,
        profiles,
    } = document;
    check_version(&version)?;
    if let Some(name) = profiles.iter().flatten().next() {
        return invalid(name, "a profile cannot include another; name both in the policy");
    }
    let (mut rules, mut applied) =
        (Policy::named(name, source), AppliedProfile { name: name.to_owned(), ..AppliedProfile::default() });
    add_files(&mut rules, &mut applied, files.unwrap_or_default())?;
    applied.state = state.iter().flatten().map(in_home).collect::<Result<_, _>>()?;
    for (name, value) in env.iter().flatten() {
        applied.variables.insert(variable(name, value)?, value.value.clone());
    }
    applied.installs = installs(install.unwrap_or_default())?;

    let profile::Network { allow, quiet, unix_sockets } = network.unwrap_or_default();
    network::add(&mut rules, schema::Network { allow, quiet, unix_sockets, ..Default::default() })?;
    for entry in credentials.iter().flatten() {
        if entry.value.file.is_none() {
            return invalid(
                entry,
                "a profile's credential needs `file`; a policy can give it another source",
            );
        }
        let source = secret_source::check(entry)?;
        rules.credentials.push(located(credentials::credential(&entry.value, source)?, entry));
    }
    let profile::Process { ptrace, mount } = process.unwrap_or_default();
    rules.process.ptrace = ptrace.unwrap_or(rules.process.ptrace);
    rules.process.mount = mount.unwrap_or(rules.process.mount);

    let login = login.map(|profile::Login { notice, allow }| {
        let mut rules = Policy::named(name, source);
        network::add(&mut rules, schema::Network { allow, ..Default::default() })?;
        Ok(Login { notice, rules })
    });
    let (login, registry) = (login.transpose()?, registry.map(checked_registry).transpose()?);
    Ok(Profile { description, tested, gives_away, rules, login, registry, applied })
}

fn add_files(rules: &mut Policy, applied: &mut AppliedProfile, files: profile::Files) -> Result<(), Invalid> {
    let profile::Files { presets, read, write, read_only, secret, allow_read } = files;
    rules.presets = presets.unwrap_or_default();
    let lists = [
        (PathList::Read, read),
        (PathList::Write, write),
        (PathList::ReadOnly, read_only),
        (PathList::Secret, secret),
        (PathList::AllowRead, allow_read),
    ];
    for (list, texts) in lists {
        for text in texts.iter().flatten() {
            if text.value.starts_with('~') {
                applied.home_paths.push((list, in_home(text)?));
            } else {
                add_path(rules, list, text)?;
            }
        }
    }
    Ok(())
}

/// Parses a path that starts with `~/`, and returns the rest.
fn in_home(text: &Text) -> Result<String, Invalid> {
    let Some(rest) = text.value.strip_prefix("~/").map(|rest| rest.trim_matches('/')) else {
        return invalid(text, "this path must start with `~/`");
    };
    match format!("{}/{rest}", HOMES[1]).parse::<PathPattern>() {
        Ok(_) if ["", "*", ".*"].contains(&rest) => {
            invalid(text, "a profile cannot name a whole home directory")
        }
        Ok(_) => Ok(rest.to_owned()),
        Err(cause) => invalid(text, format_args!("`{}`: {cause}", text.value)),
    }
}

fn variable(name: &str, at: &Text) -> Result<String, Invalid> {
    if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
        return invalid(at, "a variable's name may contain only letters, digits and `_`");
    }
    if at.value.contains('\0') {
        return invalid(at, "a variable cannot contain a zero byte");
    }
    Ok(name.to_owned())
}

fn installs(files: BTreeMap<String, Text>) -> Result<BTreeMap<PathPattern, String>, Invalid> {
    let checked = |(path, text): (String, Text)| match PathPattern::literal(&path) {
        // `run` mounts a tmpfs on the file's directory, which must not be one that the whole system uses.
        Ok(path) if path.components().len() > 2 && path.components()[0] == "etc" => Ok((path, text.value)),
        _ => invalid(&text, format_args!("`{path}`: a file is installed in a directory below /etc")),
    };
    files.into_iter().map(checked).collect()
}

fn checked_registry(
    profile::Registry { variables, settings }: profile::Registry,
) -> Result<Registry, Invalid> {
    let setting = |profile::Setting { file, key }| match file.value.starts_with('/') || in_home(&file).is_ok()
    {
        true => Ok(RegistrySetting { file: file.value, key }),
        false => invalid(&file, "this path must start with `/` or `~/`"),
    };
    Ok(Registry {
        variables: variables
            .iter()
            .flatten()
            .map(|name| variable(&name.value, name))
            .collect::<Result<_, _>>()?,
        settings: settings.into_iter().flatten().map(setting).collect::<Result<_, _>>()?,
    })
}
