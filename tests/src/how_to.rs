//! Runs the commands in the manual's pages, so that they cannot go stale.

use crate::HOST;

const PAGE: &str = include_str!("../../docs/runtimes.md");

/// One section of the page.
pub struct HowTo(&'static str);

impl HowTo {
    #[track_caller]
    pub fn on(heading: &str) -> Self {
        Self::section(PAGE, heading)
    }

    #[track_caller]
    pub fn on_kubernetes(heading: &str) -> Self {
        Self::section(include_str!("../../docs/kubernetes.md"), heading)
    }

    #[track_caller]
    pub fn section(page: &'static str, heading: &str) -> Self {
        Self(page.split("\n## ").find(|section| section.lines().next() == Some(heading)).expect("a section"))
    }

    pub fn policy() -> String {
        Self(PAGE).block("yaml")
    }

    fn blocks(&self, language: &str) -> Vec<&'static str> {
        self.0.split("```").filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
    }

    #[track_caller]
    pub fn block(&self, language: &str) -> String {
        (*self.blocks(language).first().expect("a block")).to_owned()
    }

    /// Each command must print the lines below it. Gives how many lines that was.
    #[track_caller]
    pub fn follow(&self) -> u64 {
        let session = format!("\n{}", self.blocks("console").concat());
        let mut lines = 0;
        for step in session.split("\n$ ").skip(1) {
            let (command, expected) = step.split_once('\n').unwrap_or((step, ""));
            let run = HOST.run(&format!("{command} 2>&1"));
            assert_eq!(run.stdout, expected.trim_end(), "{command}");
            lines += expected.lines().count() as u64;
        }
        assert!(lines > 0, "the section shows nothing");
        lines
    }
}
