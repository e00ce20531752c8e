//! `paddock profiles`. It needs neither root nor BPF.

use std::io::Write;

use agent_api::Printable;
use agent_policy::ProfileFile;
use anyhow::{Result, anyhow};

use super::{BAD_INPUT, output};

pub fn run(name: Option<&str>) -> Result<u8> {
    let (all, out) = (ProfileFile::all()?, &mut output::stdout());
    if let Some(name) = name {
        let file = ProfileFile::named(&all, name).map_err(|cause| anyhow!("{}", Printable(&cause)))?;
        out.write_all(file.text()?.as_bytes())?;
        return Ok(file.load().map(|_| 0)?);
    }
    let mut code = 0;
    for file in &all {
        match file.load() {
            Ok(profile) => {
                let tested =
                    profile.tested.as_deref().unwrap_or("NO, it has not been run against its program");
                writeln!(out, "{} ({})", Printable(&file.name), Printable(&file.source()))?;
                for (label, text) in
                    [("", &*profile.description), ("tested: ", tested), ("gives away: ", &profile.gives_away)]
                {
                    writeln!(out, "  {label}{}", Printable(text.trim()))?;
                }
            }
            Err(error) => {
                code = BAD_INPUT;
                writeln!(output::stderr(), "{error}")?;
            }
        }
    }
    Ok(code)
}
