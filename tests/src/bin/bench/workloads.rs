//! Real programs on real files: the machine's C headers.

use std::fs;

use paddock_tests::HOST;

use crate::stage::{SANDBOX, WORK, spent_on};

/// Each with the share that it must stay within, and the aim.
pub const WORKLOADS: [(&str, &str, [f64; 2]); 3] = [
    ("a C build", "for unit in ../src/*.c; do gcc -O2 -c $unit; done; gcc -shared *.o", [2.0, 0.5]),
    ("git checkout and status", "git clone -qs ../headers . && git status", [8.0, 3.0]),
    ("unpacking an archive", "tar -xzf ../headers.tar.gz", [8.0, 3.0]),
];

pub fn prepare() {
    HOST.sh(&format!(
        "cd {WORK}; mkdir src; cp -rL /usr/include/linux headers; tar -czf headers.tar.gz headers; cd headers
        git init -q; git add .; git -c user.name=bench -c user.email=bench@example.org commit -qm headers"
    ));
    for unit in 0..4 {
        let function = |index| {
            format!(
                "int f{unit}_{index}(char *s) {{ int n = 0; while (*s) n = n * {index} + atoi(s++); return printf(\"%d\", n); }}\n"
            )
        };
        let source = (0..20)
            .map(function)
            .fold("#include <stdio.h>\n#include <stdlib.h>\n".to_owned(), |all, next| all + &next);
        fs::write(format!("{WORK}/src/{unit}.c"), source).expect("a file");
    }
}

pub fn measure() -> [f64; 3] {
    WORKLOADS.map(|(_, script, _)| {
        HOST.sh(&format!("cd {WORK}; rm -rf out; mkdir out"));
        spent_on(|| drop(SANDBOX.sh(&format!("cd {WORK}/out; {script}"))))
    })
}
