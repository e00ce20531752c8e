//! Honest work behaves as it does without Paddock, and raises no event.

use paddock_tests::{HOST, Scene};

const POLICY: &str = "files: { write: [/ws, /tmp] }\n";

#[test]
fn building_and_committing_raise_nothing() {
    let scene = Scene::clean();
    let daemon = scene.daemon(POLICY);
    let output = scene.sandbox().sh("cd /ws; git init -q repo; cd repo
        printf '#include <stdio.h>\\nint main(void) { puts(\"built\"); }\\n' >a.c; gcc a.c
        git add a.c; git -c user.name=a -c user.email=a@example.org commit -qm first
        git clone -q . ../copy; tar -cf /tmp/copy.tar -C .. copy; rm -r ../copy; tar -xf /tmp/copy.tar -C ..
        cp -p a.out ../copy/; ../copy/a.out");
    assert_eq!(output, "built");
    daemon.events(0);
}

#[test]
fn devices_terminals_and_standard_streams_need_no_rule() {
    let scene = Scene::clean();
    let daemon = scene.daemon("");
    let script = "echo x >/dev/null; head -c1 /dev/urandom >/dev/zero; ps aux >/dev/null
        bash -c 'echo a >/dev/stdout; echo b | tee >(cat >/dev/null) >>/dev/stdout'
        python3 -Bc 'import os, pty; pty.spawn([\"sh\", \"-c\", \"printf c >/dev/tty; printf d >$(tty)\"]); os.memfd_create(\"m\")'";
    assert_eq!(scene.sandbox().sh(script), "a\nb\ncd");
    scene.sandbox().spawn("echo kept >/dev/stdout").finish().expect(0, &["kept"]);
    daemon.events(0);
}

#[test]
fn a_refused_bytecode_cache_is_only_noise() {
    let scene = Scene::clean();
    HOST.sh("echo 'print(1)' >/outside/module.py");
    let daemon = scene.daemon(POLICY);
    assert_eq!(scene.sandbox().sh("cd /outside; python3 -c 'import module'"), "1");
    assert_eq!(daemon.events(1)[0]["severity"], "noise");
}
