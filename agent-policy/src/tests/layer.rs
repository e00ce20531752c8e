use agent_common::{
    files::Access::{self, MoveDirectoryTo, Read, Replace, Write},
    sandbox::Settings,
    violation::Kind,
};

use super::{compile, try_compile};
use crate::{Compiled, Policy, Question};

fn writable(more: &str) -> Compiled {
    compile(&format!("match: [container: {{ name: a }}]\nfiles: {{ containerLayer: writable, {more} }}"))
}

/// The refusals in the layer and on a volume.
fn refusals(policy: &Compiled, path: &str, access: Access) -> [Option<Kind>; 2] {
    [Question::LayerFile, Question::File]
        .map(|question| policy.explain(&question(path.into(), access), &[]).refusal)
}

#[test]
fn the_layer_is_a_write_root_in_which_secrets_and_read_only_paths_hold() {
    let policy = writable("write: [/ws], readOnly: [/app/conf], secret: ['**/*.pem'], readDefault: deny");
    let (outside, secret, read_only) = (Some(Kind::OutsideRoots), Some(Kind::Secret), Some(Kind::ReadOnly));
    for (path, access, expected) in [
        ("/usr/bin/new", Write, [None, outside]),
        ("/srv/a/b", Read, [None, outside]),
        ("/ws/a", Write, [None, None]),
        ("/etc/hosts", Write, [outside; 2]),
        ("/proc/sys/a", Write, [Some(Kind::FileOther); 2]),
        ("/app/conf/a", Write, [read_only, outside]),
        ("/app", Replace, [read_only, outside]),
        ("/app", MoveDirectoryTo, [read_only, outside]),
        ("/app/a.pem", Read, [secret; 2]),
        ("/etc/pki", MoveDirectoryTo, [read_only, outside]),
        ("/root/.ssh/id", Write, [secret; 2]),
        ("/root/.config", MoveDirectoryTo, [read_only, outside]),
        ("/etc/shadow", Write, [None, secret]),
        ("/etc/gshadow", Read, [None, secret]),
        ("/etc/ssh", MoveDirectoryTo, [None, outside]),
        ("/etc/ssh", Replace, [read_only, outside]),
        ("/etc/ssh/ssh_host_rsa_key", Read, [secret; 2]),
    ] {
        assert_eq!(refusals(&policy, path, access), expected, "{access:?} {path}");
    }
}

#[test]
fn packages_can_write_the_ca_bundles_unless_a_secret_matches_those() {
    let (apart, matching) = (writable("secret: ['**/.env']"), writable("secret: ['**/*.pem']"));
    for (path, access) in [
        ("/etc/ssl", MoveDirectoryTo),
        ("/etc/ca-certificates", MoveDirectoryTo),
        ("/etc/pki/ca-trust/extracted/openssl/ca-bundle.trust.crt", Write),
    ] {
        assert_eq!([&apart, &matching].map(|it| refusals(it, path, access)[0]), [None, Some(Kind::ReadOnly)]);
    }
    assert_eq!(refusals(&apart, "/var/lib/ca-certificates/.env", Read)[0], Some(Kind::Secret));
    assert_eq!(refusals(&apart, agent_sys::TRUST_DIR, MoveDirectoryTo)[0], Some(Kind::ReadOnly));
    assert_eq!(refusals(&matching, "/etc/ssl/cert.pem", Read)[0], None);
    let warns = |it: &Compiled| it.policy.warnings(false).iter().any(|it| it.to_string().contains("certifi"));
    assert_eq!([&apart, &matching].map(warns), [false, true]);
}

#[test]
fn an_entry_closes_what_the_layer_opens_for_packages() {
    for (entry, path, access, kind) in [
        ("secret: [/etc/shadow]", "/etc/shadow", Read, Kind::Secret),
        ("secret: ['**/shadow']", "/etc/shadow", Read, Kind::Secret),
        ("readOnly: [/etc]", "/etc/shadow", Write, Kind::ReadOnly),
        ("readOnly: [/etc/shadow]", "/etc/shadow", Write, Kind::ReadOnly),
        ("readOnly: [/etc/ssh/ssh_config]", "/etc/ssh", MoveDirectoryTo, Kind::ReadOnly),
        ("readOnly: ['**/ssh/config']", "/etc/ssh", MoveDirectoryTo, Kind::ReadOnly),
    ] {
        assert_eq!(refusals(&writable(entry), path, access)[0], Some(kind), "{entry}");
    }
    let mounted = writable("").explain(&Question::File("/etc/shadow".into(), Read), &[]);
    assert_eq!(mounted.remedy.unwrap(), r#"add files: { allowRead: ["/etc/shadow"] }"#);
}

#[test]
fn the_remedy_is_the_key_only_for_packages_in_the_layer_that_it_would_allow() {
    let policy = compile("files: { readOnly: [/opt/kept] }");
    let remedy = |question: Question| policy.explain(&question, &[]).remedy.unwrap();
    for path in ["/usr/local/lib/a", "/var/lib/dpkg/lock"] {
        assert_eq!(
            remedy(Question::LayerFile(path.into(), Write)),
            "add files: { containerLayer: writable }"
        );
        assert_eq!(remedy(Question::File(path.into(), Write)), format!("add files: {{ write: [{path:?}] }}"));
    }
    for path in ["/tmp/a", "/etc/motd", "/usr/src/app/a", "/opt/kept/a"] {
        assert_eq!(
            remedy(Question::LayerFile(path.into(), Write)),
            format!("add files: {{ write: [{path:?}] }}")
        );
    }
}

#[test]
fn the_key_is_off_by_default_and_under_run_which_warns() {
    let is_on = |policy: &Compiled| policy.settings.has(Settings::CONTAINER_LAYER);
    let of_run = Compiled::new(Policy { is_of_run: true, ..writable("").policy }).unwrap();
    assert_eq!([&writable(""), &compile(""), &of_run].map(is_on), [true, false, false]);
    assert_eq!(compile("files: { containerLayer: listed }").details(), compile("").details());

    let warns = |policy: &Compiled| {
        policy.policy.warnings(false).iter().any(|it| it.to_string().contains("containerLayer"))
    };
    assert_eq!(
        [&writable(""), &of_run, &compile("files: { containerLayer: writable }")].map(warns),
        [false, true, true]
    );
    let error = try_compile("files: { containerLayer: true }").unwrap_err().to_string();
    assert!(error.contains("listed") && error.contains("writable"), "{error}");
}
