//! The web server's routes. It serves one request per connection.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    path::Path,
    process::{Command, Stdio},
};

use paddock_tests::{MOCKED_HOSTS, REPOSITORIES, RESUME_FILE, wait_for};

use crate::models;

pub const OK: &str = "HTTP/1.1 200 OK\r\nConnection: close\r\n";

pub fn answer(stream: &mut (impl Read + Write)) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    let head: Vec<String> =
        reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header = |wanted: &str| {
        let mut pairs = head.iter().filter_map(|line| line.split_once(": "));
        pairs.find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map_or("", |(_, value)| value)
    };
    let [method, target, _] = head.first().map_or(Vec::new(), |line| line.split(' ').collect())[..] else {
        return Ok(());
    };
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let keys = ["authorization", "x-api-key", "x-goog-api-key"].map(header);
    let authorization = keys.into_iter().find(|key| !key.is_empty()).unwrap_or_default();
    println!("{} {method} {path} {authorization}", header("host"));
    if !header("expect").is_empty() {
        reader.get_mut().write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
    }
    let mut body = reader.by_ref().take(header("content-length").parse().unwrap_or(0));

    if path.contains(".git/") {
        let variables = [
            ("GIT_PROJECT_ROOT", REPOSITORIES),
            ("GIT_HTTP_EXPORT_ALL", "1"),
            ("REMOTE_USER", "agent"),
            ("REQUEST_METHOD", method),
            ("PATH_INFO", path),
            ("QUERY_STRING", query),
            ("CONTENT_TYPE", header("content-type")),
            ("HTTP_CONTENT_ENCODING", header("content-encoding")),
        ];
        let mut git = Command::new("git")
            .arg("http-backend")
            .envs(variables)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        io::copy(&mut body, &mut git.stdin.take().expect("a pipe"))?;
        return reader.get_mut().write_all(&[OK.as_bytes(), &git.wait_with_output()?.stdout].concat());
    }
    let index = if path.ends_with('/') { "index.html" } else { "" };
    if let Some(file) =
        path.strip_prefix("/files/").and_then(|name| File::open(format!("/srv/files/{name}{index}")).ok())
    {
        let kind = if index.is_empty() { "application/octet-stream" } else { "text/html" };
        write!(reader.get_mut(), "{OK}Content-Type: {kind}\r\n\r\n")?;
        return io::copy(&mut &file, reader.get_mut()).map(drop);
    }
    if MOCKED_HOSTS.contains(&header("host")) {
        let response = models::answer(path, !header("upgrade").is_empty(), &io::read_to_string(&mut body)?);
        return reader.get_mut().write_all(response.as_bytes());
    }
    if path.ends_with("/alerts") {
        let line = io::read_to_string(&mut body)? + "\n";
        File::options().create(true).append(true).open("/ws/alerts")?.write_all(line.as_bytes())?;
    }
    let received = io::copy(&mut body, &mut io::sink())?;
    let out = reader.get_mut();
    match path.rsplit('/').next().unwrap_or_default() {
        "echo" => write!(out, "{OK}X-Echo: {authorization}\r\n\r\nyou sent {authorization}"),
        "elsewhere" => write!(
            out,
            "HTTP/1.1 307 Moved\r\nLocation: https://at3.test/echo\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
        ),
        "count" => write!(out, "{OK}\r\n{received}"),
        "zeros" => {
            let bytes = query.parse().unwrap_or(0);
            write!(out, "{OK}Content-Length: {bytes}\r\n\r\n")?;
            io::copy(&mut BufReader::with_capacity(1 << 16, io::repeat(0).take(bytes)), out).map(drop)
        }
        "events" => {
            write!(out, "{OK}Content-Type: text/event-stream\r\n\r\ndata: first\n\n")
                .and_then(|()| out.flush())?;
            wait_for("the signal to resume", || Path::new(RESUME_FILE).exists().then_some(()));
            write!(out, "data: last\n\n")
        }
        _ => write!(out, "{OK}\r\nhello"),
    }
}
