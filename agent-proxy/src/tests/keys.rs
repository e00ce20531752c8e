//! The key file, what is published of it, and secret files.

use std::{
    env,
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
    process::Command,
};

use hyper::HeaderMap;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use serde_json::Value;
use tempfile::TempDir;

use super::fixture::{HOUR, SECRET, bearer, sandbox, write_private};
use crate::{Credential, Keys, SecretText, secret::Secret};

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[test]
fn keys_are_private_and_outlast_a_restart() {
    let parent = TempDir::new().unwrap();
    let directory = parent.path().join("proxy");
    let (first, second) = (Keys::open(&directory).unwrap(), Keys::open(&directory).unwrap());
    assert_eq!((mode(&directory), mode(&directory.join("keys.json"))), (0o700, 0o600));
    assert_eq!(first.authority.certificate, second.authority.certificate);
    assert!(second.signer.verify(&first.token("/sandboxes/1", HOUR), &sandbox(1)).is_some());
}

#[test]
fn a_damaged_key_file_is_an_error_and_stays_as_it_is() {
    let [(directory, good), (_, other)] = [(); 2].map(|()| {
        let directory = TempDir::new().unwrap();
        Keys::open(directory.path()).unwrap();
        let json: Value =
            serde_json::from_slice(&fs::read(directory.path().join("keys.json")).unwrap()).unwrap();
        (directory, json)
    });
    let with = |key: &str, value: Value| {
        let mut json = good.clone();
        json[key] = value;
        json.to_string()
    };
    for (content, cause) in [
        (String::new(), "damaged"),
        (with("ca_key", other["ca_key"].clone()), "damaged"),
        (with("token_key", "".into()), "damaged"),
        (with("version", 2.into()), "format version 2"),
    ] {
        let file = directory.path().join("keys.json");
        write_private(&file, &content);
        let error = Keys::open(directory.path()).err().unwrap().to_string();
        assert!(error.contains(cause) && error.contains("keys.json"), "{error}");
        assert_eq!(fs::read_to_string(file).unwrap(), content);
    }
}

#[test]
fn what_is_published_is_readable_by_all_and_holds_no_key() {
    let (keys, parent) = (Keys::ephemeral().unwrap(), TempDir::new().unwrap());
    let directory = parent.path().join("trust/solo-1");
    let close = |directory| fs::set_permissions(directory, Permissions::from_mode(0o700)).unwrap();
    close(parent.path());
    keys.publish(&directory).unwrap();
    assert_eq!([parent.path(), &parent.path().join("trust"), &directory].map(mode), [0o700, 0o755, 0o755]);
    close(&directory);
    keys.publish(&directory).unwrap();
    assert_eq!((mode(&directory), fs::read_dir(&directory).unwrap().count()), (0o755, 3));
    assert_eq!(mode(&directory.join("bundle.jks")), 0o644);
    for file in ["ca.pem", "bundle.pem"].map(|name| directory.join(name)) {
        assert_eq!(mode(&file), 0o644);
        assert_eq!(
            CertificateDer::pem_file_iter(&file).unwrap().last().unwrap().unwrap(),
            keys.authority.certificate
        );
        assert!(!fs::read_to_string(file).unwrap().contains("PRIVATE KEY"));
    }
}

/// Threads share a umask, so this test needs a child process.
#[test]
fn published_files_are_readable_under_any_umask() {
    for umask in ["027", "077"] {
        let script = format!("umask {umask} && exec \"$0\" what_is_published_is_readable_by_all");
        let output =
            Command::new("sh").args(["-c", &script]).arg(env::current_exe().unwrap()).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
    }
}

#[test]
fn a_secret_is_read_through_a_link_and_without_an_editors_additions() {
    let directory = TempDir::new().unwrap();
    let [file, link] = ["secret", "link"].map(|name| directory.path().join(name));
    write_private(&file, format!("\u{feff}{SECRET}\r\n"));
    symlink(file, &link).unwrap();
    let read = || Secret::new(&bearer(&link), &SecretText::read(&link).unwrap()).unwrap();
    let (secret, mut headers) = (read(), HeaderMap::new());
    secret.inject(&mut headers);
    assert_eq!(headers["authorization"], format!("Bearer {SECRET}"));
    assert!(!format!("{secret:?} {headers:?}").contains(SECRET));

    let as_powershell_saves_it = format!("\u{feff}{SECRET}\r\n");
    fs::write(&link, Vec::from_iter(as_powershell_saves_it.encode_utf16().flat_map(u16::to_le_bytes)))
        .unwrap();
    read().inject(&mut headers);
    assert_eq!(headers["authorization"], format!("Bearer {SECRET}"));
}

#[test]
fn an_unusable_secret_file_is_named_and_never_quoted() {
    let directory = TempDir::new().unwrap();
    let file = directory.path().join("secret");
    let error_of = |file| SecretText::read(file).unwrap_err().to_string();
    for (content, mode, cause) in [
        (SECRET.to_owned(), 0o640, "mode is 0640"),
        ("sk-Test".to_owned(), 0o600, "shorter than 8"),
        (SECRET.repeat(1000), 0o600, "longer than 8192"),
        (format!("{SECRET}\r\nX-More: 1"), 0o600, "one line"),
    ] {
        write_private(&file, content);
        fs::set_permissions(&file, Permissions::from_mode(mode)).unwrap();
        let error = error_of(&file);
        assert!(
            error.contains(cause) && error.contains(file.to_str().unwrap()) && !error.contains("sk-Test"),
            "{error}"
        );
    }
    let pipe = directory.path().join("pipe");
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RUSR).unwrap();
    assert!(error_of(&pipe).contains("not a regular file"));
    for header in ["Host", "Connection", "two words"] {
        let credential = Credential { header: header.to_owned(), ..bearer(&file) };
        let error = Secret::new(&credential, &SecretText::parse(SECRET.as_bytes()).unwrap()).unwrap_err();
        assert!(error.to_string().contains("cannot carry"));
    }
}
