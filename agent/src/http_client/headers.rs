//! The file of headers, which keeps tokens off the command line.

use std::path::Path;

use hyper::{
    HeaderMap,
    header::{HeaderName, HeaderValue},
};

use super::Error;

const FILE_BYTES: usize = 16 << 10;
/// They say how the body is framed and encoded.
const RESERVED: [&str; 4] = ["content-encoding", "content-length", "content-type", "transfer-encoding"];

pub fn read(file: &Path) -> Result<HeaderMap, Error> {
    let content = agent_proxy::read_private(file, FILE_BYTES)?;
    let content = content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&content);
    let mut headers = HeaderMap::new();
    for (line, text) in (1..).zip(content.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii)) {
        if !text.is_empty() && !text.starts_with(b"#") {
            let (name, value) =
                parse(text).map_err(|flaw| Error::Header { file: file.to_owned(), line, flaw })?;
            headers.append(name, value);
        }
    }
    Ok(headers)
}

fn parse(line: &[u8]) -> Result<(HeaderName, HeaderValue), &'static str> {
    const MALFORMED: &str = "is not a header, as in `Authorization: Bearer TOKEN`";
    let colon = line.iter().position(|&byte| byte == b':').ok_or(MALFORMED)?;
    let name = HeaderName::from_bytes(line[..colon].trim_ascii()).map_err(|_| MALFORMED)?;
    let mut value = HeaderValue::from_bytes(line[colon + 1..].trim_ascii()).map_err(|_| MALFORMED)?;
    value.set_sensitive(true);
    if RESERVED.contains(&name.as_str()) {
        Err("has a header that Paddock sets itself")
    } else {
        Ok((name, value))
    }
}
