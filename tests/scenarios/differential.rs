//! On random trees, policies and acts, the kernel's verdict is that of `explain`.

use std::{fs, os::unix::fs::symlink, path::Path};

use fastrand::Rng;
use libc::EACCES;
use paddock_tests::{BASE, HOST, Scene};

const LONG: &str = "a-name-that-takes-more-than-one-chunk";
const NAMES: [&str; 5] = ["a", "b", "a.pem", ".env", LONG];
const PATTERNS: [&str; 8] = ["a", "b", LONG, "*", "*", "a*", "*.pem", "a-name*than-one-chunk"];

fn names(random: &mut Rng, choices: &[&str], most: usize) -> String {
    (0..random.usize(1..=most)).map(|_| *random.choice(choices).unwrap()).collect::<Vec<_>>().join("/")
}

/// Gives its folders. Each holds a `file`, and a `link` to another of them.
fn plant_tree(random: &mut Rng, top: &str) -> Vec<String> {
    HOST.sh(&format!("rm -rf {top}"));
    let folders: Vec<_> = (0..25).map(|_| format!("{top}/{}", names(random, &NAMES, 4))).collect();
    for folder in &folders {
        fs::create_dir_all(folder).unwrap();
        fs::write(format!("{folder}/file"), "").unwrap();
        if !Path::new(&format!("{folder}/link")).is_symlink() {
            symlink(random.choice(&folders).unwrap(), format!("{folder}/link")).unwrap();
        }
    }
    folders
}

fn policy(random: &mut Rng, top: &str, read_default: &str) -> String {
    let anchored = |random: &mut Rng, most| format!("'{top}/{}'", names(random, &PATTERNS, most));
    let floating = |random: &mut Rng| {
        format!("'**/{}/{}'", names(random, &NAMES, 1), names(random, &["a", "b", ".env*", "*.pem", LONG], 2))
    };
    let write = [anchored(random, 1), anchored(random, 3)].join(",");
    let read = anchored(random, 2);
    let read_only = [anchored(random, 3), floating(random)].join(",");
    let secret = [anchored(random, 4), floating(random)].join(",");
    format!(
        "{BASE}files: {{ write: [{write}], read: [{read}], readDefault: {read_default}, readOnly: [{read_only}], secret: [{secret}] }}\n"
    )
}

#[test]
fn the_kernel_agrees_with_explain() {
    let (scene, mut random) = (Scene::warm(), Rng::with_seed(7));
    let _daemon = scene.daemon("");
    let (mut allowed, mut refused) = (0, 0);
    for (top, read_default) in [("/ws", "allow"), ("/ws", "deny"), ("/home/u", "allow"), ("/home/u", "allow")]
    {
        let folders = plant_tree(&mut random, top);
        // Some random policies cancel an entry of their own, and are rightly refused.
        let is_loaded = |policy: &String| {
            HOST.run(&format!("paddock check {} && paddock reload", scene.write_policy(policy))).code
                == Some(0)
        };
        let policy = (0..50).map(|_| policy(&mut random, top, read_default)).find(is_loaded).unwrap();
        for round in 0..30 {
            let folder =
                format!("{}{}", random.choice(&folders).unwrap(), random.choice(["", "", "/link"]).unwrap());
            let (act, question, path) = match random.usize(..8) {
                0 | 7 => ("file read", "read", format!("{folder}/file")),
                1 => ("file read", "read", format!("{folder}/..")),
                2 => ("file append", "write", format!("{folder}/file")),
                3 => ("attribute touch", "write", format!("{folder}/file")),
                4 => ("file create", "write", format!("{folder}/new{round}")),
                5 => {
                    fs::write(format!("{folder}/old{round}"), "").unwrap();
                    ("file unlink", "write", format!("{folder}/old{round}"))
                }
                _ => ("file mkdir", "write", format!("{folder}/new{round}")),
            };
            let answer = HOST
                .run(&format!("exec paddock explain --policy /etc/paddock/policy.yaml {question} {path}"));
            let (count, errno) = match answer.code {
                Some(0) => (&mut allowed, 0),
                Some(1) => (&mut refused, EACCES),
                _ => panic!("{answer:?}"),
            };
            *count += 1;
            assert_eq!(
                scene.sandbox().act(&format!("{act} {path}")),
                errno,
                "{act} {path}\n{policy}{}",
                answer.stdout
            );
        }
    }
    assert!(allowed >= 20 && refused >= 20, "{allowed} allowed and {refused} refused prove little");
}
