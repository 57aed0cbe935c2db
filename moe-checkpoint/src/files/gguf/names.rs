//! What the names of GGUF files say: which of them are one model, and in which quantization.

use moe_core::{Error, Result};
use std::collections::BTreeSet;
use std::path::Path;

const EXTENSION: &str = ".gguf";
/// Files with one of these in their name go beside a model: vision towers, statistics and drafts.
const COMPANIONS: [&str; 6] = ["mmproj", "imatrix", "mtp-", "eagle3-", "dflash-", "dspark-"];
/// How deep a repository may keep its models. Some have a folder for each quantization.
const MOST_DEPTH: usize = 2;

/// A name of the form `<stem>-00002-of-00005.gguf`.
pub struct SplitName<'a> {
    stem: &'a str,
    /// Counted from 0.
    pub index: usize,
    pub count: usize,
    extension: &'a str,
}

impl<'a> SplitName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let (rest, extension) = name.split_at_checked(name.len().checked_sub(EXTENSION.len())?)?;
        let (rest, count) = rest.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let digits = |text: &str| text.parse::<usize>().ok().filter(|_| text.len() == 5);
        Some(Self {
            stem,
            index: digits(number)?.checked_sub(1)?,
            count: digits(count)?,
            extension,
        })
        .filter(|split| split.index < split.count)
    }

    /// The names of all files of the set, in order.
    pub fn all(&self) -> impl Iterator<Item = String> {
        let Self {
            stem,
            count,
            extension,
            ..
        } = self;
        (1..=*count).map(move |number| format!("{stem}-{number:05}-of-{count:05}{extension}"))
    }
}

pub fn has_extension(name: &str) -> bool {
    name.to_ascii_lowercase().ends_with(EXTENSION)
}

/// The GGUF files in a folder and in its subfolders, relative to it.
pub fn gguf_files_in(folder: &Path) -> Vec<String> {
    fn walk(folder: &Path, start: &str, depth: usize, found: &mut Vec<String>) {
        for entry in folder.read_dir().into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            if name.starts_with('.') {
                continue;
            } else if has_extension(&name) {
                found.push(format!("{start}{name}"));
            } else if depth < MOST_DEPTH {
                walk(&entry.path(), &format!("{start}{name}/"), depth + 1, found);
            }
        }
    }
    let mut found = Vec::new();
    walk(folder, "", 0, &mut found);
    found
}

/// The files of the one GGUF model among `names`, in order, or of the one in this `quantization`. It is
/// `None` if there is no GGUF model at all. Names are paths within a folder or a repository.
pub fn choose_gguf(names: &[String], quantization: Option<&str>) -> Result<Option<Vec<String>>> {
    let models = models(names);
    let all = Vec::from_iter(models.iter().map(String::as_str));
    let mut chosen = all.clone();
    if let Some(tag) = quantization {
        chosen.retain(|name| has_tag(name, tag));
        // Unsloth has both `Q4_K_M` and `UD-Q4_K_M`.
        let is_plain = |name: &&str| !has_tag(name, &format!("UD-{tag}"));
        if chosen.iter().any(is_plain) {
            chosen.retain(is_plain);
        }
    }
    match (&chosen[..], quantization) {
        _ if all.is_empty() => Ok(None),
        ([one], _) => Ok(Some(match SplitName::parse(one) {
            Some(split) => split.all().collect(),
            None => vec![one.to_string()],
        })),
        ([], Some(tag)) => Err(Error::invalid(format_args!(
            "no GGUF model is in {tag}; there are: {}",
            listing(&all)
        ))),
        _ => Err(Error::invalid(format_args!(
            "there are {} GGUF models, so name one by its file, or after a hub id as :QUANT: {}",
            chosen.len(),
            listing(&chosen)
        ))),
    }
}

/// The first file of each model.
fn models(names: &[String]) -> BTreeSet<String> {
    let is_model = |name: &&String| {
        let file = name.rsplit('/').next().unwrap_or(name).to_ascii_lowercase();
        // A hub's names become paths in its cache, so they must not lead out of it.
        let is_inside = name.split('/').all(|part| !matches!(part, "" | "." | ".."));
        has_extension(name) && is_inside && !COMPANIONS.iter().any(|word| file.contains(word))
    };
    let first = |name: &String| {
        let of_split = SplitName::parse(name).and_then(|split| split.all().next());
        of_split.unwrap_or_else(|| name.clone())
    };
    names.iter().filter(is_model).map(first).collect()
}

/// Whether `tag` is whole words of `name`, in any letter case. An underscore may come before it, but
/// one after it would make it another tag.
fn has_tag(name: &str, tag: &str) -> bool {
    let (name, tag) = (name.to_ascii_lowercase(), tag.to_ascii_lowercase());
    name.match_indices(&tag).any(|(start, _)| {
        let starts_word = !name[..start].ends_with(char::is_alphanumeric);
        starts_word && name[start + tag.len()..].starts_with(['.', '-', '/'])
    })
}

/// Many names would not fit a message, so those go without their folders and what they share.
fn listing(names: &[&str]) -> String {
    const MOST_IN_FULL: usize = 6;
    if names.len() <= MOST_IN_FULL {
        return names.join(", ");
    }
    let stems = Vec::from_iter(names.iter().map(|name| {
        let file = name.rsplit('/').next().unwrap_or(name);
        SplitName::parse(file).map_or(&file[..file.len() - EXTENSION.len()], |split| split.stem)
    }));
    let starts = stems[0]
        .match_indices(['-', '.'])
        .map(|(at, _)| &stems[0][..=at]);
    let shared = starts
        .rev()
        .find(|start| stems.iter().all(|stem| stem.starts_with(start)));
    let shared = shared.unwrap_or("");
    let rests = Vec::from_iter(stems.iter().map(|stem| &stem[shared.len()..]));
    format!("{shared}{{{}}}", rests.join(", "))
}
