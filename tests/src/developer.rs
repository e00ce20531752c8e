//! A developer with an account, sudo and a repository, who types `sudo paddock run`.

use crate::{HOST, Run};

/// A home in an unusual place, which only `/etc/passwd` reveals.
pub const HOME: &str = "/srv/users/dana";

/// Recreates the account, with a repository in `~/app`.
pub fn add_dana() {
    HOST.sh(&format!(
        "grep -q ^dana: /etc/passwd || {{ echo dana:x:1800:1800::{HOME}:/bin/sh >>/etc/passwd; echo 'dana:*:::::::' >>/etc/shadow; }}
        mkdir -p /etc/sudoers.d; printf 'Defaults !fqdn\\ndana ALL=(ALL) NOPASSWD: ALL\\n' >/etc/sudoers.d/dana
        grep -q $(hostname) /etc/hosts || echo 127.0.0.1 $(hostname) >>/etc/hosts
        rm -rf {HOME}; mkdir -p /srv/users; install -d -m 700 -o 1800 -g 1800 {HOME}"
    ));
    as_dana(
        "git config --global user.name Dana; git config --global user.email dana@example.org
        git init -qb main app; cd app; mkdir src; echo a >src/a; git add .; git commit -qm first",
    )
    .expect(0, &[]);
}

/// Runs a script as that user. In the script, `run` is `sudo paddock run`.
pub fn as_dana(script: &str) -> Run {
    std::fs::write("/outside/script", format!("set -e; cd; run() {{ sudo paddock run \"$@\"; }}\n{script}"))
        .expect("a file");
    HOST.run(&format!(
        "exec setpriv --reuid 1800 --regid 1800 --clear-groups env -i HOME={HOME} PATH=/usr/local/bin:/usr/bin sh /outside/script"
    ))
}

/// Returns the output of a script that must succeed with nothing on standard error.
#[track_caller]
pub fn quietly(script: &str) -> String {
    let run = as_dana(script);
    assert_eq!((run.code, run.stderr.as_str()), (Some(0), ""), "{run:#?}");
    run.stdout
}
