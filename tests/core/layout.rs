//! The layers of `docs/architecture.md`: imports point down only.

use std::collections::BTreeMap;
use std::fs::read_to_string;
use std::path::{Path, PathBuf};

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src");

/// The first word of each line of the diagram, from the top.
fn layers() -> Vec<&'static str> {
    let diagram = include_str!("../../docs/architecture.md").split("```").nth(1).unwrap();
    diagram
        .lines()
        .skip(1)
        .filter_map(|line| line.split_whitespace().next())
        .filter(|word| !word.starts_with('-'))
        .collect()
}

fn files(path: &Path) -> Vec<PathBuf> {
    match path.read_dir() {
        Ok(folder) => folder.flat_map(|entry| files(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.to_owned()],
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|char: char| !char.is_alphanumeric() && char != '_').filter(|word| !word.is_empty())
}

/// The names that follow each `crate::`, outside comments.
fn imports(file: &Path) -> Vec<String> {
    let text = read_to_string(file).unwrap();
    let code: String = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
    let names = code.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => words(list.split_once('}').unwrap().0).collect(),
        None => Vec::from_iter(words(rest).next()),
    });
    names.map(str::to_owned).collect()
}

#[test]
fn every_module_is_a_layer_and_imports_only_those_below() {
    let (layers, root) = (layers(), read_to_string(Path::new(SOURCE).join("lib.rs")).unwrap());
    // The root's names stand for the layers that they come from.
    let exports = root.split("pub use ").skip(1).map(|export| Vec::from_iter(words(export.split_once(';').unwrap().0)));
    let homes: BTreeMap<&str, &str> =
        exports.flat_map(|path| Vec::from_iter(path.iter().map(|name| (*name, path[0])))).collect();
    let depth = |name: &str| layers.iter().position(|layer| *layer == *homes.get(name).unwrap_or(&name));
    for module in Path::new(SOURCE).read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let name = module.file_stem().unwrap().to_str().unwrap();
        if ["lib", "bin", "doc_examples"].contains(&name) {
            continue;
        }
        let own = depth(name).unwrap_or_else(|| panic!("{name} is not in the diagram"));
        // Tests may use whatever they need.
        let is_product = |file: &PathBuf| {
            file.extension().unwrap() == "rs" && !file.to_str().unwrap()[SOURCE.len()..].contains("races")
        };
        for file in files(&module).into_iter().filter(is_product) {
            for import in imports(&file) {
                assert!(depth(&import) >= Some(own), "{} imports {import}", file.display());
            }
        }
    }
}

#[test]
fn the_rustdoc_leads_to_pages_that_exist() {
    let links = include_str!("../../src/lib.rs").lines().filter_map(|line| line.split_once("/latest/source/"));
    let pages = Vec::from_iter(links.map(|(_, page)| Path::new(SOURCE).join("..").join(page)));
    assert!(!pages.is_empty() && pages.iter().all(|page| page.is_file()), "{pages:?}");
}
