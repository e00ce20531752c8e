//! The fields that every record of a violation or an activity has.

use agent_common::{
    files::Access,
    record::{Header, Tag, Violation},
    rule::Verdict,
};

use crate::{kernel, sandbox::Sandbox};

/// Fills the common fields of a record. The action, the process and the target are left to the caller.
#[inline(always)]
pub fn fill_header(sandbox: &Sandbox, record: &mut Violation, tag: Tag, hook: u8, verdict: Verdict) {
    record.header = Header::new(tag, kernel::now());
    record.sandbox = sandbox.id;
    record.policy = sandbox.policy.key;
    record.policy_name = sandbox.policy.name;
    (record.verdict, record.hook, record.access) = (verdict, hook, Access::Write as u8);
    (record.refused_text, record.number) = (0, 0);
    for text in &mut record.texts {
        (text.length, text.partial, text.served) = (0, 0, 0);
    }
}
