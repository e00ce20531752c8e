//! The built-in profiles, and how profiles compose with a policy.

use agent_common::{files::Access, violation::Kind};

use super::{HEAD, compile, try_compile};
use crate::{Compiled, Credential, Mount, Preset, Profile, ProfileFile, Question, RegistryUrl, source};

/// Compiles a policy on a host that has a secret for each of these variables.
fn with_keys(body: &str, variables: &[&str]) -> Compiled {
    let mut policy = source::parse_documents(&format!("{HEAD}{body}"), "p.yaml").unwrap().remove(0);
    let mut find = |it: &Credential| variables.contains(&it.variable.as_deref()?).then(|| it.source.clone());
    policy.merge_profiles(&policy.load_profiles().unwrap(), &mut find).unwrap();
    Compiled::new(policy).unwrap()
}

fn request(policy: &Compiled, line: &str) -> Option<Kind> {
    let [method, host, path] = Vec::from_iter(line.split(' ').map(str::to_owned)).try_into().unwrap();
    policy.explain(&Question::Request { host, port: 443, method, path }, &[]).refusal
}

fn write(policy: &Compiled, path: &str) -> Option<Kind> {
    policy.explain(&Question::File(path.into(), Access::Write), &[]).refusal
}

#[test]
fn every_built_in_profile_is_valid_alone_and_with_all_the_others() {
    let names = Vec::from_iter(ProfileFile::built_in().map(|file| file.name));
    let files = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/profiles")).unwrap();
    assert_eq!(files.count(), names.len());
    for list in names.iter().cloned().chain([names.join(", ")]) {
        for keys in [&[][..], &["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"]] {
            let policy = with_keys(&format!("profiles: [{list}]\nfiles: {{ write: [/ws] }}"), keys).policy;
            assert_eq!(serde_json::from_value::<crate::Policy>(serde_json::json!(policy)).unwrap(), policy);
        }
    }
}

#[test]
fn a_languages_profile_has_its_presets_caches_and_no_host() {
    for preset in Preset::LANGUAGES {
        let policy = compile(&format!("profiles: [{}]", preset.name()));
        assert!(policy.policy.hosts.is_empty() && !preset.caches().is_empty());
        assert!(preset.caches().iter().all(|cache| write(&policy, &format!("/home/a/{cache}")).is_none()));
    }
    let policy = compile(
        "profiles: [node]\nnetwork: { registries: { node: [https://npm.test/a/, https://files.test] } }",
    );
    let requests = ["GET npm.test /@a%2Fb", "HEAD files.test /a", "PUT npm.test /a", "GET other.test /"];
    assert_eq!(requests.map(|it| request(&policy, it).is_none()), [true, true, false, false]);
    assert_eq!(policy.policy.profiles[0].variables["npm_config_registry"], "https://npm.test/a/");
}

#[test]
fn the_first_key_that_is_found_replaces_the_login() {
    let refresh = "POST platform.claude.com /v1/oauth/token";
    for (keys, header, placeholder) in [
        (&["CLAUDE_CODE_OAUTH_TOKEN", "ANTHROPIC_API_KEY"][..], "x-api-key", "ANTHROPIC_API_KEY"),
        (&["CLAUDE_CODE_OAUTH_TOKEN"], "authorization", "CLAUDE_CODE_OAUTH_TOKEN"),
    ] {
        let policy = with_keys("profiles: [claude-code]", keys);
        assert_eq!(
            Vec::from_iter(policy.credentials_at("api.anthropic.com", 443).map(|it| &it.header)),
            [header]
        );
        let variables =
            policy.policy.profiles[0].variables.iter().filter(|it| it.1 == agent_api::PLACEHOLDER);
        assert_eq!(Vec::from_iter(variables.map(|it| it.0)), [placeholder]);
        assert_eq!(request(&policy, refresh), Some(Kind::Unlisted));
    }
    assert_eq!(request(&with_keys("profiles: [claude-code]", &[]), refresh), None);
    let aider = with_keys("profiles: [aider]", &["OPENAI_API_KEY"]);
    let requests = ["POST api.openai.com /v1/responses", "POST api.anthropic.com /v1/messages"];
    assert_eq!(requests.map(|it| request(&aider, it)), [None, Some(Kind::Unlisted)]);
}

#[test]
fn telemetry_is_noise_and_an_upload_is_not() {
    let policy = with_keys("profiles: [claude-code, github]", &["ANTHROPIC_API_KEY"]);
    for (line, expected) in [
        ("POST api.anthropic.com /api/event_logging/batch", Some(Kind::NetworkNoise)),
        ("POST http-intake.logs.us5.datadoghq.com /", Some(Kind::NetworkNoise)),
        ("POST api.anthropic.com /v1/files", Some(Kind::Unlisted)),
        ("GET api.anthropic.com /v1/messages/batches", Some(Kind::Unlisted)),
        ("POST github.com /a/b.git/git-upload-pack", None),
        ("POST github.com /a/b.git/git-receive-pack", Some(Kind::Unlisted)),
        ("POST api.github.com /gists", Some(Kind::Unlisted)),
    ] {
        assert_eq!(request(&policy, line), expected, "{line}");
    }
}

#[test]
fn the_policys_own_rules_win_and_are_never_narrowed() {
    let with =
        |network: &str| with_keys(&format!("profiles: [github, codex]\nnetwork: {{ {network} }}"), &[]);
    let (upload, download) = ("PUT api.github.com /a", "GET api.github.com /b");
    for (network, expected) in [
        ("allow: [host: api.github.com]", [true, true]),
        ("allow: [{ host: '*.github.com', ports: [443] }]", [true, true]),
        ("allow: [{ host: '*.github.com', paths: [/a] }]", [true, true]),
        ("allow: [{ host: api.github.com, ports: [22] }]", [false, true]),
        ("deny: [host: '*.github.com']", [false, false]),
    ] {
        assert_eq!([upload, download].map(|it| request(&with(network), it).is_none()), expected, "{network}");
    }
    assert_eq!(request(&with("allow: [host: ab.chatgpt.com]"), "GET ab.chatgpt.com /"), None);
    let mount = |process: &str| with_keys(&format!("profiles: [codex]\n{process}"), &[]).policy.process.mount;
    assert_eq!([mount(""), mount("process: { mount: deny }")], [Mount::Nested, Mount::Deny]);

    let own = "profiles: [codex]\ncredentials: [{ host: api.openai.com, file: /srv/key, scheme: Bearer }]";
    let policy = with_keys(own, &["OPENAI_API_KEY"]).policy;
    assert_eq!(Vec::from_iter(policy.credentials.iter().map(|it| it.value.source.to_string())), ["/srv/key"]);
    assert!(policy.profiles[0].variables.contains_key("CODEX_API_KEY"));
    assert!(policy.is_only_key(&policy.credentials[0].value));
}

#[test]
fn an_agents_state_is_writable_in_place_only_in_containers() {
    let with = |matches: &str| with_keys(&format!("profiles: [claude-code]\nmatch: [{matches}]"), &[]);
    let paths = [".claude/.credentials.json", ".claude.json.tmp.1", ".codex/auth.json"]
        .map(|it| format!("/root/{it}"));
    let writable = |policy: &Compiled| paths.each_ref().map(|path| write(policy, path).is_none());
    assert_eq!(writable(&with("container: { name: a }")), [true, true, false]);
    let on_host = with("cgroup: /jobs/*");
    assert_eq!(writable(&on_host), [false; 3]);
    assert!(
        on_host.policy.warnings(false).iter().any(|it| it.to_string().contains("a HOME inside a write root"))
    );
}

#[test]
fn a_mistake_is_named_with_its_place() {
    for (body, expected) in [
        ("profiles: [claude_code]", "p.yaml:3:12: `claude_code` is not a profile"),
        ("profiles: [Codex]", "did you mean `codex`?"),
        (
            "profiles: [github]\nnetwork: { default: public }",
            "p.yaml:3:12: profile github: under `default: public`",
        ),
        (
            "network: { registries: { go: [https://a.test] } }",
            "`go`, which is not a language's profile in use",
        ),
        (
            "profiles: [go]\nnetwork: { registries: { go: ['https://a:made-up@a.test'] } }",
            "must not have a password",
        ),
        ("profiles: [go]\nnetwork: { registries: { go: [a.test] } }", "must start with https://"),
    ] {
        let error = try_compile(body).unwrap_err().to_string();
        assert!(error.contains(expected) && !error.contains("made-up"), "{error}");
    }
    for (body, expected) in [
        ("state: [/a]", "4:9: this path must start with `~/`"),
        ("files: { write: [~/] }", "a whole home"),
        ("files: { write: [~/*] }", "a whole home"),
        ("profiles: [node]", "cannot include another"),
        ("credentials: [host: a.test]", "a profile's credential needs `file`"),
        ("files: { write: [~/../a] }", "`..` are not resolved"),
        ("install: { /etc/a: b }", "a directory below /etc"),
        ("credentials: [{ host: a.test, command: [a] }]", "needs `file`"),
        ("env: { A-B: c }", "a variable's name"),
        ("match: []", "unknown field"),
    ] {
        let text = format!("version: 1\ndescription: a\ngivesAway: b\n{body}");
        let error = Profile::parse(&text, "own", "own.yaml").unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_registry_is_found_in_each_tools_settings_as_people_write_them() {
    for (profile, text, expected) in [
        (
            "python",
            "\u{feff}[global]\r\n# index-url = https://old.test\r\nindex-url = https://u:p@w@a.test/simple\r\n",
            "https://a.test/simple",
        ),
        ("python", "[[index]]\nurl = \"http://a.test:8080/\" # not https://b.test\n", "http://a.test:8080/"),
        ("node", "@own:registry=https://b.test\nregistry=https://a.test/npm/", "https://a.test/npm/"),
        ("node", "npmRegistryServer: 'https://a.test'", "https://a.test"),
        ("rust", "[source.mirror]\nregistry = \"sparse+https://a.test/index/\"", "https://a.test/index/"),
        ("go", "GOPROXY=https://a.test,https://b.test|direct", "https://a.test https://b.test"),
        (
            "java",
            "<!-- e.g.\n<url>http://b.test/</url>\n-->\n<mirror>\n  <url>https://a.test/maven</url>\n</mirror>",
            "https://a.test/maven",
        ),
    ] {
        let profile = ProfileFile::built_in().find(|file| file.name == profile).unwrap().load().unwrap();
        let value =
            profile.registry.unwrap().settings.iter().find_map(|setting| setting.value_in(text)).unwrap();
        assert_eq!(
            Vec::from_iter(RegistryUrl::all_in(value).map(|url| url.unwrap().0.to_string())).join(" "),
            expected
        );
    }
}

#[test]
fn a_url_with_a_token_in_its_path_is_recognised() {
    let paths =
        ["/x7Kq2mZp9Lw4Rt8v/org/", "/artifactory/api/npm/npm-virtual-2026/", "/engineeringplatform/simple"];
    let has_token = |path| format!("https://a.test{path}").parse::<RegistryUrl>().unwrap().may_have_token();
    assert_eq!(paths.map(has_token), [true, false, false]);
}

#[test]
fn a_missing_key_or_registry_is_a_warning() {
    let warnings = |keys| {
        let policy = with_keys("profiles: [codex, go]\nmatch: [container: { name: a }]", keys).policy;
        Vec::from_iter(policy.warnings(true).iter().map(ToString::to_string)).join("\n")
    };
    let without_key = warnings(&[]);
    assert!(
        without_key.contains("codex: no API key was found; put it in /etc/paddock/secrets/openai; without")
    );
    assert!(without_key.contains("profile go: downloads are refused"), "{without_key}");
    assert!(!warnings(&["OPENAI_API_KEY"]).contains("codex"));
}

#[test]
fn the_state_that_run_keeps_is_secret_to_other_sandboxes() {
    let login = "/home/a/.local/state/paddock/codex/.codex/auth.json";
    assert_eq!(write(&compile("files: { write: [/home/a] }"), login), Some(Kind::Secret));
}
