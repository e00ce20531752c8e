//! The hooks on running a file: executing it, and mapping it as code, which is how the dynamic loader runs one. They
//! are attached only once a policy has `process.exec` or `programs`.

use agent_common::{
    exec,
    files::Node,
    hook::Hook,
    rule::{NO_RULE, Verdict},
    sandbox::Settings,
    violation::Kind,
};
use aya_ebpf::{EbpfContext, macros::lsm, programs::LsmContext};

use super::executables::{is_writable, look_up, program_id};
use crate::{
    events::{targets::Program, violations},
    kernel::{self, EACCES, Execution, FMODE_NOACCOUNT, File, Mapping, Path, S_IFREG, Task, argument},
    runtime::{gvisor, marks, programs::family_of},
    sandbox::{Origin, Sandbox, tags},
};

const PROT_EXEC: u64 = 4;
const MAP_SHARED: u64 = 1;
const MAP_ANONYMOUS: u64 = 0x20;
/// The kernel ignores this flag, and only glibc's loader sets it. It gives away a library without an executable
/// segment, whose relocations can still take the process over.
const MAP_DENYWRITE: u64 = 0x800;
const VM_EXEC: u64 = 4;
const VM_MAYSHARE: u64 = 0x80;
/// In a file's flags, it means that the kernel has opened the file for an exec. No syscall can set it.
const FMODE_EXEC: u32 = 0x20;
const ANY_RULES: u64 = Settings::EXEC_RULES | Settings::PROGRAMS;

/// Runs for the file that an exec names, and again for the interpreter of a script.
#[lsm(hook = "bprm_check_security")]
fn exec_program(context: LsmContext) -> i32 {
    let Some(sandbox) = Sandbox::current() else { return 0 };
    if !sandbox.policy.has(Settings::PROGRAMS) {
        // An earlier policy may have left tags, and a later one could give them a meaning again.
        tags::drop_tags();
    }
    if !sandbox.policy.has(ANY_RULES) {
        return 0;
    }
    let file = || Execution(argument(context.as_ptr(), 0)).file();
    let (path, at) = (&mut file().path(), &mut Node::plain(Node::FINAL));
    let (verdict, is_writable) = evaluate(&sandbox, path, at);
    // A runtime's last exec starts the workload, so its exemption does not cover that one.
    let is_runtimes_own = || {
        marks::is_runtime(Task::current(), sandbox.id)
            && marks::keeps_mark(file().0, family_of(Task::current().0, file().0)) == 1
    };
    let target = &Program(path);
    if !verdict.allows()
        && !is_runtimes_own()
        && violations::report(&sandbox, Settings::AUDIT_PROCESS, Hook::ExecProgram, verdict, target)
    {
        return EACCES;
    }
    if sandbox.policy.has(Settings::PROGRAMS) && is_writable {
        tags::drop_tags();
    } else if sandbox.policy.has(Settings::PROGRAMS) {
        let program = program_id(sandbox.policy.key, at.program_number().into());
        tags::prepare_tag(program, (at.flags & Node::GIT_HELPER).into());
    }
    0
}

#[lsm(hook = "mmap_file")]
fn exec_map(context: LsmContext) -> i32 {
    let index = kernel::mmap_protection_argument();
    let (protection, flags) = (argument(context.as_ptr(), index), argument(context.as_ptr(), index + 1));
    // An anonymous mapping of huge pages has a file too.
    if flags & MAP_ANONYMOUS != 0 || (protection & PROT_EXEC == 0 && flags & MAP_DENYWRITE == 0) {
        return 0;
    }
    check_mapping(Hook::ExecMap, File(argument(context.as_ptr(), 0)), flags & MAP_SHARED != 0)
}

#[lsm(hook = "file_mprotect")]
fn exec_protect(context: LsmContext) -> i32 {
    let mapping = Mapping(argument(context.as_ptr(), 0));
    if argument(context.as_ptr(), 2) & PROT_EXEC == 0 || mapping.flags() & VM_EXEC != 0 {
        return 0;
    }
    check_mapping(Hook::ExecProtect, mapping.file(), mapping.flags() & VM_MAYSHARE != 0)
}

/// Refuses to open a denied program, as a copy of it would have another path.
#[lsm(hook = "file_open")]
fn exec_read(context: LsmContext) -> i32 {
    const ANY_EXECUTE_BIT: u16 = 0o111;
    let Some(sandbox) = Sandbox::current().filter(|sandbox| sandbox.policy.has(Settings::EXEC_DENY)) else {
        return 0;
    };
    let file = File(argument(context.as_ptr(), 0));
    let is_program = file.inode().kind() == S_IFREG && file.inode().mode() & ANY_EXECUTE_BIT != 0;
    if !is_program || file.flags() & FMODE_EXEC != 0 || file.mode() & FMODE_NOACCOUNT != 0 {
        return 0;
    }
    let (path, at) = (&mut file.path(), &mut Node::plain(Node::FINAL));
    let origin = look_up(&sandbox, path, at);
    // In a directory that is both denied and writable, as with `noexec`, the files are the sandbox's own.
    if origin != Origin::Named || at.exec_denied_by() == NO_RULE || is_writable(&sandbox, path, origin, at) {
        return 0;
    }
    refuse(&sandbox, Hook::ExecRead, Verdict::refuse(Kind::ExecDenied, at.exec_denied_by()), path)
}

#[inline(always)]
fn check_mapping(hook: Hook, file: File, is_shared: bool) -> i32 {
    // Anonymous memory is where a JIT compiler puts its code. To keep each view of it either writable or executable,
    // some map a file without a name twice, which no loader does.
    if file.0 == 0 || file.inode().kind() != S_IFREG || (is_shared && file.inode().links() == 0) {
        return 0;
    }
    let Some(sandbox) = Sandbox::current().filter(|sandbox| sandbox.policy.has(ANY_RULES)) else { return 0 };
    // `exec_program` has checked the process's own program.
    if file == Task::current().program() {
        return 0;
    }
    let (path, at) = (&mut file.opened_path(), &mut Node::plain(Node::FINAL));
    let (verdict, is_writable) = evaluate(&sandbox, path, at);
    let result = refuse(&sandbox, hook, verdict, path);
    if result == 0 && is_writable && sandbox.policy.has(Settings::PROGRAMS) {
        tags::drop_tags();
    }
    result
}

/// Returns the verdict of `process.exec`, and whether the sandbox could have written the file, if that matters.
#[inline(always)]
fn evaluate(sandbox: &Sandbox, path: &mut Path, at: &mut Node) -> (Verdict, bool) {
    let origin = look_up(sandbox, path, at);
    let is_writable = sandbox.policy.has(Settings::NO_EXEC_FROM_WRITABLE | Settings::PROGRAMS)
        && is_writable(sandbox, path, origin, at);
    match sandbox.policy.has(Settings::EXEC_RULES) {
        true => (exec::verdict(sandbox.policy, at, is_writable), is_writable),
        false => (Verdict::allow(NO_RULE), is_writable),
    }
}

#[inline(always)]
fn refuse(sandbox: &Sandbox, hook: Hook, verdict: Verdict, path: &Path) -> i32 {
    let target = &Program(path);
    // gVisor's unmarked helper processes map its workload's files, whose paths mean nothing here.
    let is_refused = !verdict.allows()
        && !gvisor::is_in_its_cgroup(Task::current())
        && violations::report_unless_exempt(sandbox, Settings::AUDIT_PROCESS, hook, verdict, target);
    if is_refused { EACCES } else { 0 }
}
