//! `schema check`.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use flowstore::codec::avro::{AvroSchema, Compatibility};
use json_comments::StripComments;
use walkdir::WalkDir;

use crate::arguments::{Mode, SchemaCommand};
use crate::input::read_text;
use crate::output::print_line;
use crate::{Failure, Outcome};

const INCOMPATIBLE: u8 = 1;

fn in_file<T>(path: &Path, result: Result<T, impl std::fmt::Display>) -> Result<T, Failure> {
    result.map_err(|error| format!("{}: {error}", path.display()).into())
}

fn read(path: &Path) -> Result<String, Failure> {
    let text = in_file(path, read_text(in_file(path, File::open(path))?))?;
    in_file(
        path,
        serde_json::from_reader::<_, serde::de::IgnoredAny>(StripComments::new(text.as_bytes()))
            .map_err(|error| format!("it is not JSON: {error}")),
    )?;
    Ok(text)
}

fn read_includes(paths: &[PathBuf]) -> Result<Vec<String>, Failure> {
    let mut files = Vec::new();
    for path in paths {
        if path.is_dir() {
            let mut listed =
                in_file(path, WalkDir::new(path).follow_links(true).into_iter().collect::<Result<Vec<_>, _>>())?;
            listed.retain(|entry| {
                entry.file_type().is_file() && entry.path().extension().is_some_and(|end| end == "avsc")
            });
            // Where two files define one name, the nearer wins.
            listed.sort_by_key(|entry| (entry.depth(), entry.path().to_owned()));
            files.extend(listed.into_iter().map(walkdir::DirEntry::into_path));
        } else {
            files.push(path.clone());
        }
    }
    files.iter().map(|file| read(file)).collect()
}

pub fn run(SchemaCommand::Check { files, mode, include, include_old }: SchemaCommand) -> Outcome {
    let mode = match mode {
        Mode::Backward => Compatibility::Backward,
        Mode::Forward => Compatibility::Forward,
        Mode::Full => Compatibility::Full,
    };
    let includes = read_includes(&include)?;
    let old_includes = [read_includes(&include_old)?, includes.clone()].concat();
    let parse = |path: &Path, includes: &[String]| in_file(path, AvroSchema::parse_with(&read(path)?, includes));
    let (new_path, old_paths) = files.split_last().ok_or("name an old and a new schema")?;
    let new = parse(new_path, &includes)?;
    let olds = old_paths.iter().map(|path| parse(path, &old_includes)).collect::<Result<Vec<_>, _>>()?;

    let mut compatible = true;
    for (path, old) in old_paths.iter().zip(&olds) {
        if let Err(breaks) = new.check([old], mode) {
            compatible = false;
            // The verdict must stand even if nobody reads this.
            let _ = print_line(format_args!("after {}, {breaks}", path.display()));
        }
    }
    if compatible { print_line("compatible").map(|()| ExitCode::SUCCESS) } else { Ok(ExitCode::from(INCOMPATIBLE)) }
}
