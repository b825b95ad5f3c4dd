//! The links, commands, flags and settings in the manual are valid. `tests/promises` runs its
//! commands.

mod common;

use std::fs;
use std::path::{Component, Path, PathBuf};

use common::slipway;
use serde_json::Value;

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("")
}

fn files_below(directory: &Path, extension: &str) -> Vec<(PathBuf, String)> {
    let read = |path: PathBuf| match path.extension() {
        _ if path.is_dir()
            && !["target", "dist", "node_modules", ".git"]
                .iter()
                .any(|name| path.ends_with(name)) =>
        {
            files_below(&path, extension)
        }
        Some(found) if found == extension => {
            vec![(path.clone(), fs::read_to_string(path).unwrap())]
        }
        _ => Vec::new(),
    };
    let files: Vec<_> =
        fs::read_dir(directory).unwrap().flat_map(|entry| read(entry.unwrap().path())).collect();
    assert!(directory != root() || files.len() > 10);
    files
}

/// The inline code spans of `text`.
fn spans(text: &str) -> impl Iterator<Item = &str> {
    text.split('`').skip(1).step_by(2)
}

/// The anchor that GitHub generates for a heading.
fn anchor_of(heading: &str) -> String {
    let words =
        heading.replace(|letter: char| !letter.is_alphanumeric() && !" -_".contains(letter), "");
    words.trim().to_lowercase().replace(' ', "-")
}

#[test]
fn each_link_leads_somewhere() {
    for (page, text) in files_below(&root(), "md") {
        for link in text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let is_anchor = |line: &str| line.starts_with('#') && anchor_of(line) == anchor;
            let has_anchor = || fs::read_to_string(&target).unwrap().lines().any(is_anchor);
            assert!(target.exists() && (anchor.is_empty() || has_anchor()), "{page:?}: {link}");
        }
    }
}

#[test]
fn each_command_and_flag_in_the_text_exists() {
    let home = tempfile::tempdir().unwrap();
    for (page, text) in files_below(&root(), "md") {
        for span in spans(&text).filter_map(|span| span.strip_prefix("slipway ")) {
            let words: Vec<&str> =
                span.split_whitespace().take_while(|word| *word != "--").collect();
            let is_name =
                |word: &&&str| word.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-');
            let names: Vec<&str> = words
                .iter()
                .take_while(is_name)
                .take_while(|word| !word.starts_with('-'))
                .copied()
                .collect();
            let (code, help) = slipway(home.path(), format!("{} --help", names.join(" ")).trim());
            let mut flags = words.iter().filter(|word| word.starts_with("--"));
            assert!(
                code == 0 && flags.all(|flag| help.contains(flag.split('=').next().unwrap())),
                "{page:?}: {span}"
            );
        }
    }
}

/// Creates the file or directory that `text` names as the value of `key`, if it is inside `home`.
fn create_named_path(home: &Path, key: &str, text: &str) {
    let without_options = text.split_once(':').map_or(text, |(path, _)| path);
    let path = Path::new(without_options);
    let relative = path.strip_prefix("~").unwrap_or(path);
    if relative.is_absolute() || relative.components().any(|part| part == Component::ParentDir) {
        return;
    }
    let path = home.join(relative);
    let write = |contents: &str| {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
    };
    match key {
        "binaries" | "mounts" => fs::create_dir_all(&path).unwrap(),
        "ca_certificates" => {
            let generated = rcgen::generate_simple_self_signed(vec!["ca.test".to_owned()]).unwrap();
            write(&generated.cert.pem());
        }
        "kind_config" => write("{kind: Cluster, apiVersion: kind.x-k8s.io/v1alpha4}"),
        "load" if text.ends_with(".tar") => write(""),
        _ => {}
    }
}

/// Creates the files and directories that the reader of an example is assumed to have.
fn create_named_paths(home: &Path, key: &str, value: &Value) {
    match value {
        Value::Object(section) => {
            section.iter().for_each(|(key, value)| create_named_paths(home, key, value));
        }
        Value::Array(list) => list.iter().for_each(|entry| create_named_paths(home, key, entry)),
        Value::String(text) => create_named_path(home, key, text),
        _ => {}
    }
}

#[test]
fn each_example_of_settings_is_read() {
    let mut count = 0;
    for (page, text) in files_below(&root(), "md") {
        let is_settings = |block: &&str| {
            let key = block.strip_prefix("    ").and_then(|block| block.split_once(':'));
            key.is_some_and(|(key, _)| {
                key.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_')
            })
        };
        for block in text.split("\n\n").filter(is_settings) {
            let home = tempfile::tempdir().unwrap();
            let settings: Value = serde_yaml::from_str(block).expect(block);
            create_named_paths(home.path(), "", &settings);
            fs::write(home.path().join("slipway.yaml"), block).unwrap();
            let (code, said) = slipway(home.path(), "config check");
            assert_eq!(code, 0, "{page:?}:\n{block}\n{said}");
            count += 1;
        }
    }
    assert!(count > 3);
}
