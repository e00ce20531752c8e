//! What a release consists of.

use anyhow::Result;
use xshell::cmd;

use crate::{
    artifacts,
    host::{Host, progress},
    image, kubernetes,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn run(host: &Host) -> Result<()> {
    let (sh, binary, folder) = (&host.sh, &artifacts::for_guest(host)?["paddock"], host.target.join("dist"));
    sh.remove_path(&folder)?;
    sh.create_dir(&folder)?;
    image::of_paddock(host, binary, &folder.join(format!("paddock-{VERSION}-image.tar")))?;
    let helm = kubernetes::helm(host)?;
    cmd!(sh, "{helm} package deploy/chart --destination {folder}").quiet().output()?;
    sh.read_dir(folder)?.iter().for_each(|file| progress(file.display()));
    Ok(())
}
