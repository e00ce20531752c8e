//! Checks that the modules of `agent-ebpf` import each other in no cycle.
//!
//! A file depends on the modules that it declares, and on whatever it names by a path that starts with
//! `crate`, `super` or `self`. So a file that imports from its own `mod.rs` is in a cycle.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

/// A module's path below the crate's root.
type Module = Vec<String>;
type Sources = BTreeMap<Module, String>;
type Graph = BTreeMap<Module, BTreeSet<Module>>;

fn module_of(file: &str) -> Module {
    let names = file.trim_end_matches(".rs").split('/');
    names.filter(|name| !matches!(*name, "lib" | "mod")).map(str::to_owned).collect()
}

fn read_sources(root: &Path, directory: &Path) -> Sources {
    let mut sources = Sources::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            sources.extend(read_sources(root, &path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let module = module_of(path.strip_prefix(root).unwrap().to_str().unwrap());
            sources.insert(module, fs::read_to_string(&path).unwrap());
        }
    }
    sources
}

fn bpf_sources() -> Sources {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../agent-ebpf/src");
    read_sources(&root, &root)
}

/// Splits code into words, `::` and single characters, leaving out comments.
fn tokens(source: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    for line in source.lines() {
        let mut rest = line.split_once("//").map_or(line, |(code, _)| code).trim();
        while let Some(first) = rest.chars().next() {
            let length = match rest.find(|c: char| !c.is_alphanumeric() && c != '_') {
                Some(0) if rest.starts_with("::") => 2,
                Some(0) => first.len_utf8(),
                end => end.unwrap_or(rest.len()),
            };
            tokens.push(&rest[..length]);
            rest = rest[length..].trim_start();
        }
    }
    tokens
}

/// Resolves the path or `use` tree at the start of `tokens` against `path`, and returns the tokens after it.
fn resolve<'a>(mut tokens: &'a [&'a str], mut path: Module, found: &mut Vec<Module>) -> &'a [&'a str] {
    match tokens[0] {
        "{" => {
            tokens = &tokens[1..];
            while tokens[0] != "}" {
                tokens = match tokens[0] {
                    "," => &tokens[1..],
                    "as" => &tokens[2..],
                    _ => resolve(tokens, path.clone(), found),
                };
            }
            return &tokens[1..];
        }
        "crate" => path.clear(),
        "super" => drop(path.pop()),
        "self" => {}
        name => path.push(name.to_owned()),
    }
    if tokens.get(1) == Some(&"::") {
        return resolve(&tokens[2..], path, found);
    }
    found.push(path);
    &tokens[1..]
}

/// The other files that a file depends on.
fn imports(module: &Module, sources: &Sources) -> BTreeSet<Module> {
    let tokens = tokens(&sources[module]);
    let (mut rest, mut paths) = (&tokens[..], Vec::new());
    while !rest.is_empty() {
        rest = match rest {
            ["crate" | "super" | "self", "::", ..] => resolve(rest, module.clone(), &mut paths),
            ["mod", _, ";", ..] => resolve(&rest[1..], module.clone(), &mut paths),
            _ => &rest[1..],
        };
    }
    let file_of = |mut path: Module| {
        while !sources.contains_key(&path) && path.pop().is_some() {}
        path
    };
    paths.into_iter().map(file_of).filter(|file| file != module).collect()
}

/// The graph of imports, with each module that is deeper than `depth` counted as part of its directory.
fn graph(sources: &Sources, depth: usize) -> Graph {
    let cut = |module: &Module| Module::from_iter(module.iter().take(depth).cloned());
    let mut graph = Graph::new();
    for module in sources.keys() {
        let from = cut(module);
        let targets = Vec::from_iter(imports(module, sources).iter().map(cut).filter(|to| *to != from));
        graph.entry(from).or_default().extend(targets);
    }
    graph
}

/// A depth-first search from the last module of `trail`. `acyclic` holds those that lead to no cycle.
fn search<'a>(
    graph: &'a Graph,
    trail: &[&'a Module],
    acyclic: &mut BTreeSet<&'a Module>,
) -> Option<Vec<&'a Module>> {
    let (&last, earlier) = trail.split_last()?;
    if let Some(start) = earlier.iter().position(|&module| module == last) {
        return Some(trail[start..].to_vec());
    }
    if acyclic.contains(last) {
        return None;
    }
    let cycle = graph.get(last)?.iter().find_map(|next| search(graph, &[trail, &[next]].concat(), acyclic));
    acyclic.insert(last);
    cycle
}

/// A cycle between files or else between directories, as `a -> b -> a`.
fn find_cycle(sources: &Sources) -> Option<String> {
    let name = |module: &&Module| if module.is_empty() { "crate".to_owned() } else { module.join("::") };
    (1..=sources.keys().map(Vec::len).max()?).rev().find_map(|depth| {
        let (graph, mut acyclic) = (&graph(sources, depth), BTreeSet::new());
        let cycle = graph.keys().find_map(|start| search(graph, &[start], &mut acyclic))?;
        Some(Vec::from_iter(cycle.iter().map(name)).join(" -> "))
    })
}

/// The types that a file gives inherent methods without defining them. Callers need no import for such
/// a method, so the graph would lack that edge.
fn extended_types(source: &str) -> Vec<&str> {
    let all = tokens(source);
    let is_defined = |name: &str| {
        all.windows(2).any(|pair| matches!(pair, ["struct" | "enum", found] if *found == name))
            || all.windows(4).any(|four| four == ["object", "!", "(", name])
    };
    let heads =
        source.lines().map(tokens).filter(|line| line.first() == Some(&"impl") && !line.contains(&"for"));
    let names = heads.filter_map(|head| match head[..] {
        [_, "<", ..] => head.iter().skip_while(|&&token| token != ">").nth(1).copied(),
        _ => head.get(1).copied(),
    });
    names.filter(|name| !is_defined(name)).collect()
}

fn cycle_in(files: &[(&str, &str)]) -> Option<String> {
    find_cycle(&files.iter().map(|&(file, source)| (module_of(file), source.to_owned())).collect())
}

#[test]
fn the_bpf_programs_have_no_import_cycle() {
    let sources = bpf_sources();
    assert!(graph(&sources, 1)[&module_of("fs")].contains(&module_of("kernel")), "no imports were found");
    if let Some(cycle) = find_cycle(&sources) {
        panic!("agent-ebpf has an import cycle: {cycle}");
    }
}

#[test]
fn no_method_of_the_bpf_programs_hides_an_import() {
    assert_eq!(extended_types("struct A; \nimpl A {}\nimpl<T> B<T> {}\nimpl Clone for C {}"), ["B"]);
    for (module, source) in bpf_sources() {
        let types = extended_types(&source);
        assert!(types.is_empty(), "{} adds methods to another file's types: {types:?}", module.join("::"));
    }
}

#[test]
fn a_cycle_between_files_is_named() {
    let with_c = |c| {
        cycle_in(&[
            ("a/mod.rs", "mod b; mod c; pub use self::b::*;"),
            ("a/b.rs", "use crate::{a::{c::{self as other, C}}, d};"),
            ("a/c.rs", c),
            ("d.rs", ""),
        ])
    };
    assert_eq!(with_c("use crate::d::D; // as super::b does"), None);
    assert_eq!(with_c("fn f() { super::b::g::<u8>() }").unwrap(), "a::b -> a::c -> a::b");
    assert_eq!(with_c("use super::B;").unwrap(), "a -> a::b -> a::c -> a");
}

#[test]
fn a_cycle_between_directories_is_named_although_their_files_have_none() {
    let files =
        [("a/x.rs", "use crate::b::x;"), ("a/y.rs", ""), ("b/x.rs", ""), ("b/y.rs", "use crate::a::y;")];
    assert_eq!(cycle_in(&files).unwrap(), "a -> b -> a");
}
