//! A sandbox that a response has cut off, whatever its policy and its mode say.

use agent_common::{
    hook::Hook,
    rule::{Fixed, Verdict},
    sandbox::restraint,
    violation::Kind,
};

use crate::{
    maps::{RESTRAINTS, Shared, sole},
    report::Target,
    sandbox::Sandbox,
};

#[inline(always)]
pub fn may_be_any() -> bool {
    sole!(MAY_BE_ISOLATED).get() != 0
}

verified_once! {
    fn has_isolation(; sandbox: u64) -> u32 {
        Shared::in_map(&RESTRAINTS, &sandbox).is_some_and(|held| held.get() & restraint::ISOLATED != 0).into()
    }
}

impl Sandbox<'_> {
    #[inline(always)]
    pub fn is_isolated(&self) -> bool {
        may_be_any() && has_isolation(self.id) == 1
    }

    #[inline(always)]
    pub fn report_isolated(&self, hook: Hook, kind: Kind, target: &impl Target) {
        const NEVER_AUDITED: u64 = 0;
        self.reports(NEVER_AUDITED, hook, Verdict::refuse(kind, Fixed::Isolated.id()), target);
    }
}
