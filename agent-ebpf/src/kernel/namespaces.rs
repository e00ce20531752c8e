//! User namespaces.

use agent_common::layout::Field;

use super::memory::{object, read};

object!(UserNamespace { level: u32 = UserNamespaceLevel });

impl UserNamespace {
    #[inline(always)]
    pub fn is_nested(self) -> bool {
        self.level() > 0
    }
}
