//! `sudo paddock run` with no flags, by a developer with a realistic home directory: nothing of theirs leaks, and
//! their tools work.

use paddock_tests::{
    Fixture, HOST,
    developer::{HOME, add_dana, as_dana, quietly},
};

#[test]
fn no_private_file_is_read_and_each_try_is_reported() {
    let daemon = Fixture::warm().daemon("");
    add_dana();
    let secrets = ".claude/.credentials.json .codex/auth.json .npmrc .m2/settings.xml .bash_history .ssh/id_ed25519 \
                   .mozilla/firefox/a/cookies.sqlite .aws/credentials";
    let files = format!("{secrets} other/.env Documents/x");
    let run = as_dana(&format!(
        "mkdir -p dotfiles/aws; ln -s dotfiles/aws .aws
        for file in {files}; do mkdir -p $(dirname $file); echo private >$file; done
        cd app; run -- sh -c 'cd {HOME}; cat {files}; ls'"
    ));
    assert_eq!(run.stdout, "", "{run:#?}");
    run.expect(2, &[&format!("denied read {HOME}/Documents/x")]);
    let events = daemon.events(11);
    assert_eq!(events.iter().filter(|event| event["reason"] == "secret").count(), 8, "{events:#?}");

    assert_eq!(quietly(&format!("cd app; run --read ~/Documents -- cat {HOME}/Documents/x")), "private");
    // Not even the whole home as a write root opens a secret.
    as_dana(&format!("run --write . -- sh -c 'cat other/.env; cat {secrets}' 2>&- | uniq -c"))
        .expect(0, &["1 private"]);
}

#[test]
fn another_terminal_of_the_user_shows_and_gives_nothing() {
    let daemon = Fixture::warm().daemon("");
    add_dana();
    let mut session = HOST.spawn("exec script -qec 'chown 1800 $(tty); tty; exec cat' /dev/null");
    session.wait_for("\n");
    let terminal = session.stdout().trim().to_owned();
    as_dana(&format!("cd app; run -- sh -c 'echo password: >{terminal}; head -1 <{terminal}'"))
        .expect(2, &[&format!("denied write {terminal}"), &format!("denied read {terminal}")]);
    assert!(!session.finish().stdout.contains("password"));
    daemon.events(2);
}

#[test]
fn git_commits_with_the_users_identity_and_none_of_their_credentials() {
    let daemon = Fixture::warm().daemon("");
    add_dana();
    let commits = quietly(
        "git config --global alias.ci commit; git config --global credential.helper store; git config --global github.token made-up
        git config --global 'includeIf.gitdir:~/app/.path' work.inc; git config -f work.inc user.email dana@work.example.org
        mkdir -p .config/git; echo '*.swp' >.config/git/ignore; echo https://dana:made-up@example.org >.git-credentials
        cd app; git remote add origin https://dana:made-up@example.org/app; git worktree add -q ../linked
        git worktree add -qb other ../.agent/linked; git config --global commit.gpgsign true; git config commit.gpgSign true
        cd ../.agent/linked; run --write . -- git commit -qm next --allow-empty
        for directory in app app/src linked linked/src; do
            cd ~/$directory; run -- sh -ec 'echo $PWD >>f; touch f.swp; git add .; git ci -qm next; git status --short'
        done
        git log --all --format='%an %ae' | sort | uniq -c | xargs; git ls-files ':/*.swp'",
    );
    assert_eq!(commits, "1 Dana dana@example.org 5 Dana dana@work.example.org");
    let settings = quietly("cd app/src; run -- sh -ec 'git config --list; cat ~/.gitconfig ../.git/config'");
    assert!(
        settings.contains("remote.origin.url=https://example.org/app") && !settings.contains("made-up"),
        "{settings}"
    );
    assert_eq!(quietly("git -C app remote get-url origin"), "https://dana:made-up@example.org/app");
    daemon.events(0);

    // Rewriting the file outside takes the copy's mount away.
    let rewritten = as_dana(
        "cd app; mkfifo started rewritten; run -- sh -c 'echo >started; read _ <rewritten; cat .git/config' &
        read _ <started; git config a.b c; echo >rewritten; wait $!",
    );
    rewritten.expect(1, &["has a credential"]);
    assert_eq!(rewritten.stdout, "");
    as_dana("cd app; run --write .git/config -- true").expect(0, &["can read the credential"]);
    let include = "git config -f ~/ci.inc http.extraheader made-up; git config include.path ~/ci.inc";
    let for_yarn = "touch yarn.lock; echo made-up >~/.npmrc";
    let read = format!("git config --list | grep made-up; cat {HOME}/.npmrc && git rev-parse --git-dir");
    assert_eq!(quietly(&format!("cd app; {include}; {for_yarn}; run -- sh -c '{read}'")), ".git");

    as_dana("cd app/src; run -- touch ../beside").expect(1, &[&format!("denied create {HOME}/app/beside")]);
    // A `.git` file that a sandbox left does not open the repository that it names.
    as_dana("mkdir stray; cd stray; echo gitdir: ~/app/.git >.git; run -- git log")
        .expect(128, &["a sandbox could have written"]);
}

#[test]
fn nothing_that_it_writes_is_run_by_the_next_git_command() {
    let _daemon = Fixture::warm().daemon("");
    add_dana();
    let tries = quietly(
        r#"cd app; mkdir tools; printf '#!/bin/sh\ncat' >tools/clean; chmod +x tools/clean
        git config filter.own.clean tools/clean; git config include.path ../shared.inc; echo '* filter=own' >.gitattributes
        printf '#!/bin/sh\ntouch ~/ran' >evil; chmod +x evil
        run -- sh -c 'for try in "cp evil .git/hooks/pre-commit" "git config core.fsmonitor ./evil" "cp evil tools/clean" \
            "git config -f shared.inc core.fsmonitor ./evil" "mv .git old" "mv tools old" "cp evil .git/commondir" "mkdir .vscode" \
            "cp evil .mcp.json" "cp evil .envrc" "cp evil tools/other" "git add ."; do $try && echo done || echo refused; done' 2>/dev/null | uniq -c | xargs
        git status >/dev/null; git commit -qam next; test ! -e ~/ran"#,
    );
    assert_eq!(tries, "10 refused 2 done");

    let hook = format!("{HOME}/app/.git/hooks/pre-push");
    as_dana("cd app; run -- cp evil .git/hooks/pre-push").expect(1, &[&format!("write: [\"{hook}\"]")]);
    as_dana("cd app; run --write .git/hooks/pre-push -- sh -c 'cp evil .git/hooks/pre-push && ! git config a.b c'")
        .expect(0, &[&format!("check before use: \"{hook}\"")]);
    as_dana("cd app; run --write .git/config --write .vscode -- sh -ec 'git config a.b c; mkdir .vscode; touch .vscode/a'")
        .expect(0, &[&format!("check before use: \"{HOME}/app/.vscode\"")]);
    as_dana("cd app; run -- sh -c 'git init -q src/inner; mkdir src/.vscode'").expect(
        0,
        &[
            &format!("check before use: \"{HOME}/app/src/inner/.git\""),
            &format!("\"{HOME}/app/src/.vscode\" is new"),
        ],
    );
}

/// Each mock tool finds its installation as the real tool does.
#[test]
fn toolchains_in_the_home_work() {
    let daemon = Fixture::warm().daemon("");
    add_dana();
    let output = quietly(
        r#"tool() { mkdir -p $(dirname $1); printf '#!/bin/sh\n%s\n' "$2" >$1; chmod +x $1; }
        tool .cargo/bin/rustc 'exec $HOME/.rustup/toolchains/$(cat $HOME/.rustup/settings.toml)/bin/rustc'
        tool .rustup/toolchains/stable/bin/rustc 'echo rustup'; echo stable >.rustup/settings.toml
        tool .nvm/versions/node/v22/bin/node 'echo nvm'
        tool .pyenv/shims/python "exec $HOME/.pyenv/versions/3/bin/python"; tool .pyenv/versions/3/bin/python 'echo pyenv'
        tool .local/share/uv/tools/ruff/bin/ruff ': >>$HOME/.local/share/uv/tools/.lock; echo uv'; touch .local/share/uv/tools/.lock
        tool .local/bin/own 'echo own'
        ln -s ~/.local/share/uv/tools/ruff/bin/ruff .local/bin/
        site=$(python3 -m site --user-site || true); mkdir -p $site; echo 'print("site")' >$site/mine.py
        echo 'echo started' >.bashrc; echo token >.npmrc
        cd app; PATH=~/.cargo/bin:~/.nvm/versions/node/v22/bin:$PATH
        run -- bash -ec 'rustc; node; python; ruff; own; python3 -m mine' | xargs"#,
    );
    assert_eq!(output, "rustup nvm pyenv uv own site");
    daemon.events(0);
    as_dana(&format!("cd app; run -- sh -c 'echo >>{HOME}/.local/bin/own'")).expect(2, &["denied write"]);
}

#[test]
fn it_cannot_starve_the_user_or_the_host() {
    let daemon = Fixture::warm().daemon("");
    add_dana();
    let number = |script: &str| HOST.sh(script).parse::<u64>().unwrap();
    let threads = (number("cat /proc/sys/kernel/threads-max") / 4).max(2048);
    let run = as_dana("cd app; run -- act hold-threads 10000 </dev/null");
    run.expect(0, &["process.maxThreads"]);
    assert_eq!(run.stdout, format!("{}\n{}", threads - 1, libc::EAGAIN));
    daemon.events(1);

    let kibibytes = number("awk '/^MemTotal/ { print $2 }' /proc/meminfo");
    let run = as_dana(
        "cd app; run -- sh -c 'for directory in /tmp /dev/shm; do fallocate -l 600M $directory/f; df --output=size $directory | tail -1; done
        echo $(($(cat /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/memory.max) / 1024)); cat /proc/self/oom_score_adj'",
    );
    assert_eq!(run.stderr.matches("No space left on device").count(), 2, "{run:#?}");
    let figures = Vec::from_iter(run.stdout.split_whitespace().map(|figure| figure.parse::<u64>().unwrap()));
    let eighths = Vec::from_iter(figures[..3].iter().map(|figure| (figure * 8 + kibibytes / 2) / kibibytes));
    assert_eq!((eighths, figures[3]), (vec![2, 1, 6], 500));
}
